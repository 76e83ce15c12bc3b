"""Each warning and error about learning names its line, and its advice makes the model learn."""

import textwrap
from typing import NamedTuple

import pytest

from tests.no_gradient.helpers import lines_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Slip(NamedTuple):
    """A cell whose line to blame ends in `# here`, and what its advice tells a user to do."""

    finding: str
    advice: str
    cell: str
    repair: tuple[str, str]


def loop(*lines, before=""):
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{textwrap.dedent(before).strip()}\nfor step in range(5):\n{body}"


BACKWARD = "F.mse_loss(head(body(x)) * scale, y).backward()"
BY_HAND = ("(x @ w).square().sum().backward()", "with torch.no_grad():")
LEAF = "w = torch.ones(3, requires_grad=True)"
STACK = """
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.last = list([nn.Linear(3, 3)]), nn.Linear(3, 1)
        def forward(self, rows):
            hidden = self.layers[0](rows)  # here
            return self.last(hidden)
    net = Stack()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
"""
SLIPS = {
    "cleared too late": Slip(
        "warning[no-gradient]",
        "Clear the gradients before the backward",
        loop(BACKWARD, "opt.zero_grad()  # here", "opt.step()"),
        (f"{BACKWARD}\n    opt.zero_grad()", f"opt.zero_grad()\n    {BACKWARD}"),
    ),
    "never cleared": Slip(
        "warning[wrong-step]",
        "Call `opt.zero_grad()` before the backward",
        loop(BACKWARD, "opt.step()  # here"),
        (BACKWARD, f"opt.zero_grad(); {BACKWARD}"),
    ),
    "never cleared by hand": Slip(
        "warning[wrong-step]",
        "Set each `.grad` to `None`",
        loop(*BY_HAND, "    w -= 0.01 * w.grad  # here", before=LEAF),
        ("  # here", "; w.grad = None"),
    ),
    "a plain list": Slip(
        "warning[wrong-step]",
        "`nn.ModuleList`",
        loop("opt.zero_grad()", "net(x).sum().backward()", "opt.step()", before=STACK),
        ("list([", "nn.ModuleList(["),
    ),
    "a constant term": Slip(
        "warning[no-gradient]",
        "Compute the loss from the tensor itself",
        loop(
            "opt.zero_grad()",
            "penalty = body.weight.abs().sum().item()  # here",
            "(F.mse_loss(head(body(x)) * scale, y) + 0.1 * penalty).backward()",
            "opt.step()",
        ),
        (".item()", ""),
    ),
    "the gradient of a result": Slip(
        "warning[no-gradient]",
        "`.retain_grad()`",
        "hidden = body(x)  # here\nhead(hidden).sum().backward()\nprint(hidden.grad)",
        ("  # here", "; hidden.retain_grad()"),
    ),
    "a result in an optimizer": Slip(
        "error[no-gradient]",
        "`.detach().requires_grad_()`",
        loop(
            "opt.zero_grad()",
            BY_HAND[0],
            "opt.step()",
            before=f"{LEAF} * 0.1  # here\nopt = torch.optim.SGD([w], lr=0.01)",
        ),
        (f"{LEAF} * 0.1", "w = (torch.ones(3) * 0.1).detach().requires_grad_()"),
    ),
    "NumPy": Slip(
        "error[no-gradient]",
        "compute it with torch's functions",
        "hidden = torch.tensor(np.tanh(body(x).numpy()))  # here\nhidden.sum().backward()",
        ("torch.tensor(np.tanh(body(x).numpy()))", "body(x).tanh()"),
    ),
    "an inference tensor": Slip(
        "error[no-gradient]",
        "Use `torch.no_grad()` in place of inference mode",
        "with torch.inference_mode():  # here\n    rows = x * 2\nbody(rows).sum().backward()",
        ("inference_mode", "no_grad"),
    ),
    "a gradient that is read too early": Slip(
        "error[no-gradient]",
        "Read the gradient after the backward",
        "loss = body(x).sum()\nsize = body.weight.grad.norm()  # here\nloss.backward()",
        ("size =", "loss.backward(retain_graph=True); size ="),
    ),
    "a rebound weight": Slip(
        "error[no-gradient]",
        "Update the leaf in place",
        loop(*BY_HAND, "    w = w - 0.01 * w.grad  # here", before=LEAF),
        ("w = w - 0.01 * w.grad", "w -= 0.01 * w.grad; w.grad = None"),
    ),
    "a constant on one branch": Slip(
        "error[no-gradient]",
        "Skip the backward and the step",
        loop(
            "opt.zero_grad()",
            "loss = F.mse_loss(head(body(x)) * scale, y)",
            "if step == 3:",
            "    loss = torch.tensor(0.0)  # here",
            "loss.backward()",
            "opt.step()",
        ),
        ("loss = torch.tensor(0.0)", "continue"),
    ),
}


@pytest.mark.parametrize("name", SLIPS)
def test_the_line_is_named_and_the_advice_repairs_it(check, shell, name):
    slip = SLIPS[name]
    report = check(slip.cell)
    (finding,) = report.errors + report.warnings
    assert f"{finding.severity}[{finding.kind}]" == slip.finding
    blamed = lines_of(report, finding, "cut") + lines_of(report, finding, "step")
    assert blamed == [line.strip() for line in slip.cell.split("\n") if line.endswith("# here")]
    assert slip.advice in finding.advice

    shell.ex("opt.zero_grad()")
    report = check(slip.cell.replace(*slip.repair))
    assert shell.last_execution_succeeded
    assert not (report.errors or report.warnings)
    assert {row.state for row in report.learning} == {"learns"}


def test_an_optimizer_of_a_model_that_was_built_again_is_told_where_the_gradients_go(check):
    report = check("""
        body = nn.Linear(3, 4)
        opt = torch.optim.SGD(head.parameters(), lr=0.1)
        train(lambda: body(x).sum())
    """)
    (warning,) = report.warnings
    assert warning.message.startswith("the optimizer of `head` had no new gradient in 4 steps")
    assert "meant to train `body`" in warning.advice


def test_an_error_that_the_program_catches_is_no_finding(check):
    report = check("""
        try:
            body(x).numpy()
        except RuntimeError:
            body(x).sum().backward()
    """)
    assert not (report.findings or report.warnings or report.inconclusive)


def test_a_step_that_is_meant_to_reuse_gradients_can_be_accepted(check):
    report = check(loop(BACKWARD, "opt.step()  # autograd-check: ignore"))
    assert [finding.kind for finding in report.accepted] == ["wrong-step"]
    assert not report.warnings
