"""Random faulty programs. The reference is plain PyTorch with every saved tensor cloned."""

import contextlib
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import inplace_magic
from inplace_magic.render.diff import apply_edits
from tests.capture.helpers import compiled, outcome
from tests.fixes.bench import keeps_values

pytestmark = pytest.mark.slow

SAVERS = [
    "{a}.sigmoid()",
    "torch.tanh({a} + {b})",
    "{a}.sin()",
    "{a} * {b}",
    "{a} @ {b}",
    "({a} - 1).relu()",
    "F.softmax({a}, dim=0)",
    "F.linear({a}, {b})",
    "{a} / ({b}.abs() + 1)",
    "torch.where({b} > 0, {a}.square(), {a})",
    "square({a})",
]
OTHERS = ["{a} + {b}", "{a}.clone()", "{a}.t()", "{a}[:]", "{a}", "same({a})", "box[-1]"]
WRITES = [
    "{a} += {b}",
    "{a} -= {b} - 1",
    "{a} /= {b}.abs() + 2",
    "{a} *= {b}.detach().clone()",
    "{a}.mul_(0.5).add_(1)",
    "{a}.clamp_(max=0.3)",
    "{a}.masked_fill_({b} > 0, 0.25)",
    "{a}[0] = 1.0",
    "{a}[1] = {a}[1] * {b}[0]",
    "{a}[:, 0] += {b}[1] * 2",
    "{a}[{b} > 0] = 0.5",
    "F.leaky_relu({a}, 0.5, inplace=True)",
    "torch.relu_({a})",
    "halve({a})",
    "{a} = shifted({a})",
    "{a}.data.mul_(2)",
    "{a}.detach().add_(1)",
    "with torch.no_grad():\n    {a} += 1",
]
HELPERS = """\
def same(t):
    return t
def square(t):
    return t * t
def halve(t):
    t /= 2
def shifted(t):
    t += 1
    return t
"""
FRAMES = {
    "{body}": "",
    "def run():\n{body}\nrun()": "    ",
    "for _ in range(2):\n{body}": "    ",
}


@st.composite
def programs(draw):
    names, lines = ["v0", "v1"], ["v0 = w.tanh()", "v1 = v0 * u", "box = [u * 1]"]
    kinds = draw(st.lists(st.sampled_from([SAVERS, SAVERS, OTHERS, WRITES, None]), max_size=5))
    kinds.insert(draw(st.integers(0, len(kinds))), WRITES)
    for kind in kinds:
        a, b = draw(st.sampled_from(names)), draw(st.sampled_from([*names, "w"]))
        line = draw(st.sampled_from(kind or ["box.append({a})"])).format(a=a, b=b)
        if kind in (SAVERS, OTHERS):
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    used = draw(st.lists(st.sampled_from([*names, "box[-1]"]), min_size=1, max_size=3))
    lines += [f"loss = ({' + '.join([names[-1], *used])}).square().sum()", "loss.backward()"]
    frame = draw(st.sampled_from(list(FRAMES)))
    body = textwrap.indent("\n".join([*lines, "losses.append(loss.detach())"]), FRAMES[frame])
    return HELPERS + frame.format(body=body) + "\n"


def run(text, around=None):
    def program():
        w, u = (torch.randn(2, 2, requires_grad=True) for _ in range(2))
        scope = {"torch": torch, "F": torch.nn.functional, "w": w, "u": u, "losses": []}
        with around or contextlib.nullcontext():
            exec(code, scope)
        return [w.grad, u.grad, *scope["losses"]]

    code = compiled(text.splitlines())
    return outcome(program)


def errors_in(text):
    watcher = inplace_magic.check(deep=True)
    run(text, watcher)
    return watcher.report.errors


def test_every_edit_compiles_and_one_that_removes_the_error_gives_the_true_gradient():
    repaired = []

    @settings(
        max_examples=250,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.filter_too_much, HealthCheck.too_slow],
    )
    @given(programs())
    def check(text):
        cloning = torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().clone(), torch.clone
        )
        true, errors = run(text, cloning), errors_in(text)
        assume(errors and not isinstance(true, str))
        for fix in (fix for error in errors for fix in error.fixes if keeps_values(fix)):
            edited = apply_edits(text, fix.edits)
            result = run(edited)
            if isinstance(result, str):
                assert "modified by an inplace operation" in result, edited
            elif not errors_in(edited):
                torch.testing.assert_close(result, true, msg=edited)
                repaired.append(edited)

    check()
    assert len(repaired) > 150  # or offering nothing would pass
