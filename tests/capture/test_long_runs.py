"""Familiar calls are only written down. Their lines must still be the right ones."""

import sys
import threading

import pytest
import torch

import inplace_magic
from inplace_magic.capture.calls import graph
from inplace_magic.capture.intercept import adopt
from inplace_magic.capture.torch_api.slots import slots_of
from inplace_magic.run.watcher import report_of
from tests.capture.helpers import checked, labelled, start_hooks


@pytest.fixture(params=[graph.MAX_CALLS, 10], ids=["one journal", "many journals"])
def any_journal(request, monkeypatch):
    for limit in ("MAX_CALLS", "MAX_CALLS_IN_ONE_FORWARD"):
        monkeypatch.setattr(graph, limit, request.param)


def unroll(weight, steps):
    state = torch.ones(2, 3, 2)
    for _ in range(steps):
        state = torch.nn.functional.linear(state, weight)
        state = state.tanh().transpose(0, 1)
    return state


@pytest.mark.usefixtures("any_journal")
@pytest.mark.parametrize("afterwards", ["nothing", "hooks begin", "a deep check"])
def test_every_box_of_a_long_graph_keeps_its_line_and_its_pass(afterwards):
    weight = torch.rand(2, 2, requires_grad=True)
    with inplace_magic.check():
        state = unroll(weight, 300)
        if afterwards == "hooks begin":
            kept = weight.exp()
            kept.detach().add_(1)
            state = state[:]
        elif afterwards == "a deep check":
            with inplace_magic.check(deep=True):
                state = state[:]
    boxes = [box for box in report_of(state).graph.boxes if box.kind == "op"][:900]
    expected = [(op, (n,)) for n in range(1, 301) for op in ("linear", "tanh", "transpose")]
    assert [(box.op, box.iteration) for box in boxes] == expected


@pytest.mark.usefixtures("any_journal")
def test_the_same_loop_under_two_callers_is_told_apart():
    def program():
        weight = torch.rand(2, 2, requires_grad=True)
        for turn in range(6):
            first = unroll(weight, 50)
            second = unroll(weight, 50)
            if turn == 5:
                second.detach().mul_(2)
            (first + second).sum().backward()

    (error,) = checked(program)[1].errors
    assert "second = unroll(weight, 50)" in [entry.code for entry in error.labels[0].stack]


def test_a_generator_that_is_resumed_from_another_line_gets_that_line():
    def gates(weight):
        while True:
            yield weight.sigmoid()

    def program():
        stream = gates(torch.ones(2, requires_grad=True))
        for _ in range(9):
            next(stream)
        last = next(stream)
        last += 1
        last.sum().backward()

    (error,) = checked(program)[1].errors
    assert "last = next(stream)" in [entry.code for entry in error.labels[0].stack]


def test_another_threads_node_is_not_taken_for_one_with_the_same_number():
    weight, made = torch.ones(2, requires_grad=True), []

    def elsewhere():
        made.extend(weight.exp() for _ in range(20))

    def checking():
        with inplace_magic.check() as watcher:
            for _ in range(20):
                weight.sin()
            run(elsewhere)
            made[10] += 1
            made.append(outcome_of(made[10]))
        made.append(watcher.report)

    def outcome_of(result):
        with pytest.raises(RuntimeError) as raised:
            result.sum().backward()
        return raised

    def run(work):  # a new thread numbers its nodes from 0
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    run(checking)
    assert labelled(made[-1], "write") == ["made[10] += 1"]
    assert labelled(made[-1], "saved") == ["made.extend(weight.exp() for _ in range(20))"]


def test_a_weight_that_was_frozen_for_the_forward_is_still_watched():
    def program():
        weight, batch = torch.ones(2), torch.ones(2, requires_grad=True)
        loss = (batch * weight).sum()
        weight.requires_grad_()
        with torch.no_grad():
            weight.add_(1)
        loss.backward()

    assert labelled(checked(program)[1], "write") == ["weight.add_(1)"]


def is_hooked(result):
    return all(slot.hooked for slot in slots_of(result.grad_fn))


@pytest.mark.parametrize("options", [{}, {"deep": True}, {"keep_going": True}], ids=str)
def test_one_early_write_does_not_leave_the_hooks_on_unless_a_flag_needs_them(options):
    weight, hooked = torch.ones(2, requires_grad=True), []
    with inplace_magic.check(**options):
        start_hooks()
        for _ in range(adopt.RELAX_EVERY + 1):
            gate = weight.exp()
            hooked.append(is_hooked(gate))
            gate.sum().backward()
    assert hooked == [True] * adopt.RELAX_EVERY + [bool(options)]


@pytest.mark.parametrize("saved_on", [-1, 0, 1], ids=["before", "at", "after"])
def test_a_silent_write_is_found_around_the_step_where_hooks_go_off(saved_on):
    def program():
        weight, kept = torch.ones(2, requires_grad=True), []
        start_hooks()
        for _ in range(adopt.RELAX_EVERY + 2):
            kept.append(weight.sigmoid())
            weight.sum().backward()
        gate = kept[adopt.RELAX_EVERY + saved_on]
        gate.data.mul_(2)
        gate.sum().backward()

    report = checked(program)[1]
    assert labelled(report, "saved") == ["kept.append(weight.sigmoid())"]
    assert labelled(report, "write") == ["gate.data.mul_(2)"]


def test_no_mark_stays_on_a_frame():
    def train():
        watcher.start()
        for _ in range(9):
            weight.exp()
        during = sys._getframe().f_trace
        watcher.stop()
        return during, sys._getframe().f_trace

    weight, watcher = torch.ones(2, requires_grad=True), inplace_magic.check()
    before = sys._getframe().f_trace
    during, after = train()
    assert during is not None and bool(after) == bool(before) == (after is not None)


@pytest.mark.parametrize("options", [{}, {"deep": True}], ids=str)
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_refused_write_has_its_iteration_when_it_is_the_loops_only_op(is_saved, options):
    weight = torch.ones(2, requires_grad=True)
    tensors = [weight + 1, weight + 2, weight]
    if is_saved:
        tensors.append(weight.sin())
    with inplace_magic.check(**options) as watcher, pytest.raises(RuntimeError, match="leaf"):
        for tensor in tensors:
            tensor.add_(1)
    (write,) = [box for box in watcher.report.graph.boxes if box.kind == "write"]
    assert write.iteration == (3,)
