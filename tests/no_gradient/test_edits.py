"""An edit gives every parameter its gradient and keeps the loss. Otherwise there is only advice."""

import pytest
import torch

from tests.no_gradient.helpers import edited
from tests.no_gradient.programs import RAISING, SETUP, STARVING

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EDITS = {
    "detach": "hidden = body(x)  # cut",
    "data": "return F.mse_loss(head(body(x)) * scale, y)  # cut",
    "item": "weight = scale  # cut",
    "float": "return F.mse_loss(head(body(x)), y) + (scale**2)  # cut",
    "math": "spread = (scale + 1).sqrt()  # cut",
    "tensor of a list": "extra = torch.stack([scale * 2, scale**2]).sum()  # cut",
    "tensor of a tensor": "hidden = body(x).clone()  # cut",
    "Variable": "hidden = body(x)  # cut",
    "checkpoint": "hidden = checkpoint(body, x, use_reentrant=False)  # cut",
}


@pytest.mark.parametrize("name", EDITS)
def test_the_edit_keeps_the_loss_and_lets_the_gradient_through(
    check, check_loss, run_cell, shell, name
):
    report = check_loss(STARVING[name][1])
    repaired = edited(report, *report.warnings)
    assert EDITS[name] in [line.strip() for line in repaired.split("\n")]
    run_cell(SETUP)
    before = shell.ev("loss_of()")
    after = check(repaired)
    assert not (after.findings or after.warnings)
    assert all(each.grad is not None for each in shell.ev("opt.param_groups[0]['params']"))
    run_cell(SETUP)
    torch.testing.assert_close(shell.ev("loss_of()"), before)


def test_the_forcing_goes_with_the_cut_since_it_would_raise(check, shell):
    report = check("""
        loss = F.mse_loss(head(body(x)).detach(), y)
        loss.requires_grad = True
        loss.backward()
    """)
    repaired = edited(report, *report.warnings)
    assert repaired.split("\n")[:2] == ["loss = F.mse_loss(head(body(x)), y)", "loss.backward()"]
    assert not check(repaired).warnings
    assert shell.ev("body.weight.grad") is not None


def test_plain_numbers_in_the_list_become_tensors(check, shell):
    report = check("loss = torch.tensor([body(x).sum(), 1]).sum()\nloss.backward()")
    before = shell.ev("loss")
    assert not check(edited(report, *report.errors)).findings
    torch.testing.assert_close(shell.ev("loss"), before)
    assert shell.ev("all(each.grad is not None for each in body.parameters())")


def test_a_line_that_would_only_assign_a_name_to_itself_is_deleted(check):
    report = check("side = body(x).sum()\nside = side.item()\n(torch.ones(()) * side).backward()")
    repaired = edited(report, *report.errors)
    assert "side = side" not in repaired and not check(repaired).findings


@pytest.mark.parametrize("form", ["float({})", "({}).item()", "torch.tensor({})", "Variable({})"])
def test_an_operand_that_spans_lines_keeps_its_brackets(check, shell, form):
    side = form.format("\n    body(x)\n    .sum()\n")
    report = check(f"side = {side}\n(torch.ones(()) * side).backward()")
    assert not check(edited(report, *report.errors)).findings
    assert shell.ev("body.weight.grad") is not None


def test_a_scale_that_is_a_number_is_not_blamed_beside_the_detached_value(check):
    report = check("z = body(x)\ntop = z.max().item()\n(z.detach() / top).sum().backward()")
    assert "(z / top)" in edited(report, *report.errors)


def test_logging_the_loss_does_not_stand_in_the_way_of_the_edit(check):
    report = check("""
        total, history = 0, []
        for step in range(3):
            loss = F.mse_loss(head(body(x)).detach(), y)
            loss.backward()
            total += loss.item()
            history.append(loss.detach().numpy())
    """)
    assert not check(edited(report, *report.errors)).findings


def test_a_helper_gets_a_block_of_its_own(check, run_cell, shell):
    try:
        report = check("""
            def preview():
                torch.set_grad_enabled(False)
                return body(x)
            shown = preview()
            head(body(x)).sum().backward()
        """)
    finally:
        run_cell("torch.set_grad_enabled(True)")
    assert not check(edited(report, *report.errors)).findings
    assert not shell.ev("shown.requires_grad")
    assert shell.ev("body.weight.grad") is not None


ONLY_ADVICE = {
    "the value goes to NumPy too": """
        out = head(body(x)).detach()
        F.mse_loss(out, y).backward()
        picture = out.numpy()
    """,
    "the value is kept in a list": """
        history = []
        out = head(body(x)).detach()
        history.append(out)
        F.mse_loss(out, y).backward()
    """,
    "the value is written to": """
        weight = body.weight.data
        weight.clamp_(-1, 1)
        (x @ weight.T).sum().backward()
    """,
    "the value is a state that the next iteration reads": """
        state = torch.zeros(6, 4)
        for step in range(3):
            state = (body(x) + state).tanh().detach()
            state.sum().backward()
    """,
    "the value is kept in an attribute": """
        head.last = body(x).detach()
        head.last.sum().backward()
    """,
    "the value is computed once for many backwards": """
        hidden = body(x).tanh().detach()
        for step in range(3):
            hidden.sum().backward()
    """,
    "the value is computed once in the loop's header": """
        for hidden in [body(x).tanh().detach()] * 3:
            hidden.sum().backward()
    """,
    "the value is added to a running total": """
        total = 0
        for step in range(3):
            loss = body(x).sum().detach()
            loss.backward()
            total += loss
    """,
    "the number is scaled in place": """
        def loss_of():
            weight = scale.item()
            weight *= 2
            return head(body(x)).sum() * weight
        train(loss_of)
    """,
    "the detach truncates a recurrence too": """
        for epoch in range(3):
            state = scale.expand(6, 4)
            for window in range(2):
                opt.zero_grad()
                state = (body(x) + state.detach()).tanh()
                head(state).sum().backward()
                opt.step()
    """,
    "a second cut follows": """
        hidden = body(x).detach()
        guess = hidden.argmax(1)
        guess.float().sum().backward()
    """,
    "the detach shields a layer that learns otherwise": """
        def loss_of():
            hidden = body(x)
            return hidden.sum() + head((hidden * scale).detach()).sum()
        train(loss_of)
    """,
    "the tensor changes its dtype": """
        torch.tensor([scale, scale], dtype=torch.float64).sum().backward()
    """,
    "the number goes on to math": """
        def loss_of():
            width = scale.item()
            return head(body(x)).sum() * math.erf(width)
        train(loss_of)
    """,
    "the clone is read later": """
        loss = body(x).sum()
        before = body.weight.clone()
        torch.autograd.grad(loss, before)
        print(before)
    """,
    "the training function itself switches grad mode off": """
        def run():
            torch.set_grad_enabled(False)
            body(x).sum().backward()
        with torch.enable_grad():
            run()
    """,
}


@pytest.mark.parametrize("name", ONLY_ADVICE)
def test_no_edit_where_something_relies_on_the_cut(check, name):
    report = check(ONLY_ADVICE[name])
    (finding,) = report.errors + report.warnings
    assert "cut" in [label.role for label in finding.labels]
    assert finding.advice
    assert not finding.fixes


@pytest.mark.parametrize("name", RAISING)
def test_no_advice_only_silences_the_error(check_loss, name):
    help_text = str(check_loss(RAISING[name])).partition("help:")[2]
    assert help_text
    for silencer in (
        "requires_grad=True",
        "requires_grad = True",
        "requires_grad_(",
        "allow_unused",
    ):
        assert silencer not in help_text


def test_verifying_says_what_the_edit_does_and_claims_no_more(check):
    report = check("F.mse_loss(head(body(x)).detach(), y).backward()", "--verify")
    fix = report.errors[0].fixes[0]
    assert fix.verdict == "not-run"
    assert fix.verdict_reason.endswith("runs clean")
