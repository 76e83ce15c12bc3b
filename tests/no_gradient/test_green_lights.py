"""No verdict and no comparison is a green light for a model that does not learn."""

import pytest

import inplace_magic

pytestmark = pytest.mark.slow

LOOP = """
for step in range(4):
    hidden = body(x).tanh()
    hidden += scale
    opt.zero_grad()
    F.mse_loss(head(hidden), y).backward()
    opt.step()
"""
REPAIRED = LOOP.replace("hidden += scale", "hidden = hidden + scale")
TWO_LOSSES = """
own, other = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (body, head))
for step in range(4):
    score = head(body(x))
    other.zero_grad()
    score.square().mean().backward(retain_graph=True)
    other.step()
    own.zero_grad()
    score.mean().backward()
    own.step()
"""


def verdict_of(report):
    fix = report.errors[0].fixes[0]
    assert fix.verdict == "verified", fix.verdict_reason
    return fix.verdict_reason


def test_a_verdict_on_a_model_that_learns_has_no_caveat(check):
    assert "that run" not in verdict_of(check(LOOP, "--verify")).lower()


def test_a_verdict_names_a_module_that_did_not_learn_before_either(check):
    reason = verdict_of(check("opt = torch.optim.SGD(head.parameters())" + LOOP, "--verify"))
    assert "`body` (not stepped)" in reason and reason.endswith("do not learn")


def test_a_verdict_repeats_a_warning_that_only_the_repaired_run_gets(check):
    reason = verdict_of(check(LOOP.replace("opt.zero_grad()", "pass"), "--verify"))
    assert "has a warning: the gradients of" in reason


def test_a_verdict_on_a_loop_says_which_loss_feeds_each_step(check):
    reason = verdict_of(check(TWO_LOSSES, "--verify"))
    assert "the step of `head` uses `score.square().mean().backward(" in reason
    assert "the step of `body` uses `score.mean().backward(" in reason


@pytest.mark.parametrize("steps", [1, 4])
def test_a_model_that_is_built_again_without_its_optimizer_gets_no_green_light(
    check, run_cell, steps
):
    assert check(LOOP).errors
    run_cell("body, head = nn.Linear(3, 4), nn.Linear(4, 2)")
    report = check(REPAIRED.replace("range(4)", f"range({steps})"))
    assert not report.comparison
    assert "nothing trains that in this run" in report.notes[0]


def test_a_repaired_copy_in_another_cell_is_compared(check, shell):
    for cell_id, cell in (("first", LOOP), ("second", REPAIRED)):
        shell.run_cell(f"%%autograd_check{cell}", store_history=True, cell_id=cell_id)
    assert inplace_magic.last_report().comparison == "the same parameters get gradients as before"


def test_the_detach_that_is_offered_for_a_fixed_encoder_gets_no_warning(check):
    cell = """
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        codes = body(x).tanh()
        for step in range(4):
            opt.zero_grad()
            head(codes).sum().backward()
            opt.step()
    """
    assert check(cell).errors[0].fixes[0].title == "detach `codes` before the loop"
    report = check(cell.replace(".tanh()", ".tanh(); codes = codes.detach()"))
    assert not (report.errors or report.warnings)


def test_no_detach_leaves_a_backward_with_nothing_to_train(check):
    report = check("""
        def make():
            return body(x + torch.rand(())).tanh(), 0
        codes, _ = make()
        for step in range(4):
            opt.zero_grad()
            head(body(x)).sum().backward()
            codes.abs().mean().backward()
            opt.step()
    """)
    titles = [fix.title for fix in report.errors[0].fixes]
    assert titles and not any("detach" in title for title in titles)
