"""Random programs of ops, views, writes and backwards, with plain PyTorch as the oracle."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inplace_magic.capture.intercept import adopt
from tests.capture.helpers import assert_identical, checked, compiled, outcome

pytestmark = pytest.mark.slow

OPS = [
    "{a} * {b}",
    "{a} + {b}",
    "{a} @ {b}",
    "{a} * 2",
    "{a}.sigmoid()",
    "{a}.sin()",
    "{a}.relu()",
    "{a}.softmax(0)",
    "{a}.clone()",
    "Square.apply({a})",
]
VIEWS = ["{a}.t()", "{a}[:]", "{a}.view_as({a})", "{a}.detach()", "{a}"]
WRITES = [
    "{a} += {b}",
    "{a} *= {b}.detach().clone()",
    "{a}.mul_(0.5)",
    "{a}.tanh_()",
    "{a}[0] = 1.0",
    "{a}[1] *= {b}[0]",
    "{a}[{b} > 0] = 0.5",
    "torch.relu_({a})",
    "torch.nn.functional.relu({a}, inplace=True)",
    "with torch.no_grad(): {a}.add_(1)",
    "with torch.no_grad(): torch.neg({b}.clone(), out={a})",
    "{a}.detach().zero_()",
]
BACKWARDS = ["({a} + w).sum().backward(retain_graph=True)", "({a} * {b} + w).sum().backward()"]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, level):
        ctx.save_for_backward(level)
        return level * level

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


@st.composite
def programs(draw):
    names, lines = ["v0", "v1"], ["v0 = w.tanh()", "v1 = v0 * u"]
    for _ in range(draw(st.integers(2, 9))):
        kind = draw(st.sampled_from([OPS, OPS, OPS, VIEWS, WRITES, WRITES, BACKWARDS]))
        a, b = draw(st.sampled_from(names)), draw(st.sampled_from([*names, "w"]))
        line = draw(st.sampled_from(kind)).format(a=a, b=b)
        if kind in (OPS, VIEWS):
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    return [*lines, f"({names[-1]} + {draw(st.sampled_from(names))} + w).sum().backward()"]


def start():
    w, u = (torch.randn(2, 2, requires_grad=True) for _ in range(2))
    return {"torch": torch, "Square": Square, "w": w, "u": u}


def runner(lines):
    code = compiled(lines)

    def run():
        scope = start()
        exec(code, scope)
        return [scope["w"].grad, scope["u"].grad, scope["v0"].detach()]

    return run


def memory_written_by_line(lines):
    """On plain PyTorch, the variables whose version each line moves."""
    torch.manual_seed(0)
    scope, moved = start(), {}
    for number, line in enumerate(lines, 1):
        before = {k: (v, v._version) for k, v in scope.items() if isinstance(v, torch.Tensor)}
        if isinstance(outcome(lambda line=line: exec(line, scope)), str):
            return moved, number
        moved[number] = {name for name, (t, version) in before.items() if t._version != version}
    return moved, None


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(programs(), st.booleans(), st.sampled_from([1, adopt.RELAX_EVERY]))
def test_the_outcome_is_plain_pytorchs_and_no_innocent_line_is_blamed(lines, deep, relax_every):
    plain = outcome(runner(lines))
    with mock.patch.object(adopt, "RELAX_EVERY", relax_every):
        result, report = checked(runner(lines), deep=deep)
    assert_identical(result, plain)
    if not isinstance(plain, str):
        assert not report.errors, str(report)
        return
    (finding,) = report.errors
    blamed = {label.line for label in finding.labels if label.role == "write"}
    moved, failing = memory_written_by_line(lines)
    if finding.kind == "saved-mutated":
        (saved,) = [label.line for label in finding.labels if label.role == "saved"]
        assert blamed and saved <= min(blamed) and max(blamed) < failing
        # Just the lines that moved one and the same counter, and all of those.
        culprits = [
            {n for n in range(saved + 1, failing) if name in moved[n]}
            for name in set.intersection(*(moved[n] for n in blamed))
        ]
        assert blamed - {saved} in culprits
    elif finding.kind == "freed-graph":
        assert all(n < failing and lines[n - 1].endswith(".backward()") for n in blamed)
        assert len(blamed) == 1
    else:
        assert blamed == {failing} or all(moved[n] for n in blamed)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(programs())
def test_keep_going_gives_the_gradient_of_a_run_that_clones_what_it_saves(lines):
    def reference():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone):
            return runner(lines)()

    expected = outcome(reference)
    result, _ = checked(runner(lines), keep_going=True)
    assert_identical(result, expected)
