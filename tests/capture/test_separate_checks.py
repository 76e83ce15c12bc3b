"""What one check saw does not decide another's report, unless they share a graph."""

import contextlib
import functools

import pytest
import torch

import inplace_magic
from inplace_magic.capture import safety
from inplace_magic.capture.intercept import backward, custom_functions, full_path, mode
from inplace_magic.capture.intercept.replacements import PATCHES
from inplace_magic.capture.torch_api import patches
from tests.capture.helpers import checked, compiled, labelled

DAMPING = [
    "def damp(logits):",
    "    share = logits.softmax(0)",
    "    share *= 0.5",
    "    share.sum().backward()",
]


class Remembering(torch.overrides.TorchFunctionMode):
    """Holds each result, which no reading of the source could show."""

    def __init__(self, history):
        self.history = history

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.history.append(func(*args, **(kwargs or {})))
        return self.history[-1]


def new_damp():
    """The same lines in a code object that no check has seen."""
    namespace = {"__name__": "damping"}
    exec(compiled(DAMPING), namespace)
    return namespace["damp"]


def edits_of(report):
    return [edit.text.strip() for fix in report.errors[0].fixes for edit in fix.edits]


def edits_for(damp, history):
    with contextlib.nullcontext() if history is None else Remembering(history):
        return edits_of(checked(lambda: damp(torch.ones(3, requires_grad=True)))[1])


@pytest.mark.parametrize("outer", [contextlib.nullcontext, inplace_magic.check])
@pytest.mark.parametrize("held_at_last", [False, True])
def test_earlier_checks_of_a_line_do_not_decide_its_fix(held_at_last, outer):
    damp = new_damp()
    with outer():
        for held in [not held_at_last] * 10 + [held_at_last]:
            edits = edits_for(damp, [] if held else None)
    assert edits == edits_for(new_damp(), [] if held_at_last else None)
    # Out of place, the write would no longer reach the tensor in `history`.
    assert ("share = share * 0.5" in edits) == (not held_at_last)


def test_a_write_in_one_cell_gets_its_edit_when_a_later_cell_runs_the_backward(check_cell):
    first = check_cell("""
        gate = torch.ones(3, requires_grad=True).sigmoid()
        gate *= 2
    """)
    assert not first.errors
    report = check_cell("gate.sum().backward()")
    assert labelled(report, "write") == ["gate *= 2"]
    assert edits_of(report)[0] == "gate = gate * 2"


def carried_state():
    weight, state = torch.ones(2, requires_grad=True), torch.ones(2)
    for _ in range(3):
        state = (state * weight).tanh()
        state.sum().backward()


def two_losses():
    shared = torch.ones(2, requires_grad=True).exp()
    first, second = shared.sin().sum(), shared.cos().sum()
    first.backward()
    second.backward()


def among_other_backwards():
    weight = torch.ones(2, requires_grad=True)
    shared = weight.exp()
    shared.sin().sum().backward()
    weight.cos().sum().backward()
    shared.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("program", [carried_state, two_losses, among_other_backwards])
def test_a_freed_graph_gets_the_same_report_each_time(program):
    reports = [checked(program)[1] for _ in range(5)]
    assert [finding.kind for finding in reports[0].errors] == ["freed-graph"]
    assert [report.to_dict() for report in reports[1:]] == [reports[0].to_dict()] * 4


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, level, factor):
        ctx.save_for_backward(factor)
        return level * factor

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0], None


def overwritten_in_a_loop():
    level = torch.ones(2, requires_grad=True)
    for _ in range(6):
        level = level.sigmoid()
    level *= 2
    level.sum().backward()


def saved_by_a_function():
    factor = torch.ones(2)
    result = Scale.apply(torch.ones(2, requires_grad=True), factor)
    factor.data.add_(1)
    result.sum().backward()


def refused():
    weight = torch.ones(2, requires_grad=True)
    weight += 1


def behind_our_frames(function):
    """The function, three frames deeper in code that counts as capture's."""
    source = "lambda inner: lambda *args, **kwargs: inner(*args, **kwargs)"
    wrap = eval(compile(source, safety.__file__, "eval"))
    return functools.wraps(function)(wrap(wrap(wrap(function))))


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize(
    "program", [overwritten_in_a_loop, saved_by_a_function, refused, two_losses]
)
def test_more_frames_around_our_entry_points_change_no_blamed_line(program, deep, monkeypatch):
    def blame():
        (finding,) = checked(program, deep=deep)[1].errors
        return finding.message, finding.labels, finding.fixes

    def watched(engine):
        return behind_our_frames(backward.watched(engine))

    expected = blame()
    for owner, name in [
        (mode.Mode, "__torch_function__"),
        (full_path, "run"),
        (custom_functions, "apply"),
    ]:
        monkeypatch.setattr(owner, name, behind_our_frames(getattr(owner, name)))
    monkeypatch.setitem(PATCHES.wraps, patches.ENGINE, watched)
    assert blame() == expected
