"""A check leaves nothing behind, keeps nothing alive, and survives its own faults."""

import asyncio
import contextlib
import gc
import random
import subprocess
import sys
import tracemalloc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import inplace_magic
from inplace_magic.capture.calls.recorder import Tracker
from inplace_magic.capture.intercept.replacements import PATCHES
from inplace_magic.capture.saved import write_log
from inplace_magic.capture.torch_api.modes import mode_stack
from inplace_magic.capture.torch_api.slots import top_hooks
from tests.capture.helpers import checked, labelled, start_hooks


def state_of_torch():
    replaced = [vars(target.owner()).get(target.name) for target in PATCHES.wraps if target.owner()]
    return mode_stack(), top_hooks(), replaced, sys.gettrace()


def begins_a_with(event, function):
    """Python 3.14 shows this moment to a profiler, and no `with` can recover from it."""
    return event == "c_return" and function.__name__ == "__enter__"


def faulty():
    gate = torch.ones(2, requires_grad=True).sigmoid()
    gate *= 2
    gate.sum().backward()


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_nothing_is_left_after_an_interrupt_at_any_point():
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(True), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def train(interrupt_at):
        events = 0

        def profile(frame, event, argument):
            nonlocal events
            # Python delivers a signal as a function begins, and after a call into C.
            if event not in ("call", "c_return") or begins_a_with(event, argument):
                return
            events += 1
            if events == interrupt_at:
                raise KeyboardInterrupt

        with inplace_magic.check(deep=interrupt_at % 2):
            try:
                sys.setprofile(profile)
                start_hooks()
                Twice.apply(net(torch.ones(2))).sum().backward()
                optimizer.step()
            finally:
                sys.setprofile(None)
        return events

    train(-2), train(-1)
    before, interrupted = state_of_torch(), 0
    for point in random.Random(0).sample(range(1, train(-2) - 50), 200):
        try:
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                train(point)
        except KeyboardInterrupt:
            interrupted += 1
        assert state_of_torch() == before, point
        assert torch._C._is_torch_function_enabled() and not torch.is_inference_mode_enabled()
        assert labelled(checked(faulty)[1], "write") == ["gate *= 2"], point
    assert interrupted > 180  # Python drops one that lands in a finalizer


def test_a_mode_that_torch_had_set_aside_does_not_come_back():
    with inplace_magic.check():
        interrupted = torch.overrides._pop_mode_temporarily()
        interrupted.__enter__()
    del interrupted
    assert mode_stack() == []


def test_the_mode_is_removed_from_under_another():
    with inplace_magic.check():
        theirs = torch.overrides.BaseTorchFunctionMode().__enter__()
    assert mode_stack() == [theirs]
    theirs.__exit__(None, None, None)


@pytest.fixture
def no_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"deep": True}, {"keep_going": True}], ids=str)
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.exp(),
        lambda x: (x * 1).relu_(),
        lambda x: (x * 1)[:2].exp_(),
        lambda x: x.exp().mul_(2),
        lambda x: Twice.apply(x * 1).tanh(),
        lambda x: checkpoint(torch.exp, x, use_reentrant=False),
    ],
)
def test_an_abandoned_activation_is_freed_at_once(no_gc, make, hooked, options):
    x = torch.ones(4, requires_grad=True)
    make(x)  # lazy imports hold frames
    with inplace_magic.check(**options):
        if hooked:
            start_hooks()
        activation = make(x)
        activation.sin()
        storage = weakref.ref(activation.untyped_storage())
        del activation
        assert storage() is None


def test_a_kept_report_holds_no_tensor(no_gc):
    storages = []

    def program():
        gate = torch.ones(2, requires_grad=True).sigmoid()
        storages.append(weakref.ref(gate.untyped_storage()))
        gate *= 2
        gate.sum().backward()

    report = checked(program)[1]
    assert report.errors and report.graph and storages[0]() is None


@pytest.mark.slow
def test_a_long_run_stays_small_and_its_last_fault_is_located():
    weight, sizes = torch.ones(2, requires_grad=True), []

    def program():
        for step in range(3001):
            gate = weight.sigmoid()
            gate.data.mul_(0.5)
            if step == 3000:
                gate *= 2
            gate.sum().backward()
            with torch.no_grad():
                weight[0] -= 1e-6
            if step in (1500, 2999):
                sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        report = checked(program)[1]
    finally:
        tracemalloc.stop()
    assert labelled(report, "write") == ["gate.data.mul_(0.5)", "gate *= 2"]
    assert [finding.count for finding in report.findings] == [3000, 1]
    assert sizes[1] - sizes[0] < 200_000


def test_a_report_that_met_the_bound_on_the_log_says_so(monkeypatch):
    monkeypatch.setattr(write_log, "MAX_WRITERS", 2)

    def program():
        gate = torch.ones(2, requires_grad=True).sigmoid()
        gate += 1
        gate += 2
        gate += 3
        gate += 4
        gate.sum().backward()

    report = checked(program)[1]
    assert labelled(report, "write") == ["gate += 1", "gate += 3", "gate += 4"]
    assert "may be missing" in " ".join(report.errors[0].notes)


def test_many_writes_through_data_do_not_push_others_out_of_the_log():
    def program():
        gate = torch.ones(2, requires_grad=True).sigmoid()
        gate += 1
        gate += 2
        for _ in range(2 * write_log.MAX_WRITERS):
            gate.data.mul_(1)
        gate.sum().backward()

    report = checked(program)[1]
    assert labelled(report, "write") == ["gate += 1", "gate += 2"]
    assert "may be missing" not in " ".join(report.errors[0].notes)


def test_a_silent_fault_with_more_writers_than_are_kept_says_so(check_cell):
    writes = "y.data += 1\n" * 20
    report = check_cell(f"y = torch.ones(1, requires_grad=True).exp()\n{writes}y.backward()")
    assert len(labelled(report, "write")) == 16
    assert any("than the log keeps" in note for note in report.errors[0].notes)


def test_a_fault_of_our_own_is_a_note_for_users_and_an_exception_here(monkeypatch):
    def program():
        x = torch.ones(2, requires_grad=True)
        (x * 3).relu_().sum().backward()
        return x.grad.tolist()

    monkeypatch.setattr(Tracker, "advance", lambda *_: 1 / 0)
    assert checked(program)[0] == "ZeroDivisionError: division by zero"
    monkeypatch.delenv("INPLACE_MAGIC_STRICT")
    result, report = checked(program)
    assert result == [3, 3]
    assert "a fault of its own (ZeroDivisionError" in report.notes[0]


def test_nested_checks_each_report_their_own_stretch():
    before = state_of_torch()
    with inplace_magic.check() as outer:
        quiet = checked(lambda: torch.ones(1, requires_grad=True).exp(), deep=True)[1]
        inner = checked(faulty)[1]
    assert (len(quiet.findings), len(inner.errors), len(outer.report.errors)) == (0, 1, 1)
    assert inplace_magic.last_report() is outer.report
    assert state_of_torch() == before


def test_as_a_decorator_it_checks_each_call_and_notes_the_diagnosis():
    watcher = inplace_magic.check()
    with pytest.raises(RuntimeError, match="modified by an inplace") as caught:
        watcher(faulty)()
    assert "gate *= 2" in caught.value.__notes__[-1]
    assert labelled(watcher.report, "write") == ["gate *= 2"]

    @watcher
    async def later():
        await asyncio.sleep(0)
        return torch.ones(1, requires_grad=True).exp().numel()

    assert asyncio.run(later()) == 1
    assert (watcher.report.findings, watcher.report.operations) == ((), 1)


def test_misuse_gets_a_clear_error():
    with pytest.raises(TypeError, match=r"@check\(\)"):
        inplace_magic.check(faulty)
    with pytest.raises(TypeError, match="generator"):
        inplace_magic.check()(lambda: (yield))
    with inplace_magic.check() as watcher:
        with pytest.raises(RuntimeError, match="once the check has ended"):
            _ = watcher.report
        with pytest.raises(RuntimeError, match="already running"), watcher:
            pass


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_the_package_does_not_import_torch():
    code = "import sys, inplace_magic; inplace_magic.check; print('torch' in sys.modules)"
    assert run_python(code).stdout == "False\n"


@pytest.mark.slow
def test_a_torch_whose_private_api_has_moved_gets_one_clear_message():
    printed = run_python(
        "import torch, inplace_magic\n"
        "del torch._C._autograd._top_saved_tensors_default_hooks\n"
        "try:\n    inplace_magic.check().__enter__()\n"
        "except inplace_magic.UnsupportedTorch as error:\n    print(error)"
    ).stdout
    assert printed.count("\n") == 1
    assert f"cannot check torch {torch.__version__}" in printed


@pytest.mark.slow
def test_freeing_a_very_long_graph_does_not_overflow_the_stack():
    code = """
import sys, threading, torch, inplace_magic
from inplace_magic.run.watcher import report_of

def build():
    weight, state = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    for _ in range(8000):
        state = (state @ weight).tanh()
    return state

def work():
    for deep in (False, True):
        with inplace_magic.check(deep=deep):
            build()
    print(len(report_of(build()).graph.boxes))

# Python 3.13 frees containers 10,000 levels deep, which takes much of a megabyte by itself.
threading.stack_size(2 << 20 if sys.version_info[:2] == (3, 13) else 1 << 20)
threading.Thread(target=work).start()
"""
    assert run_python(code).stdout == "16001\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("entry", ["with", "%%autograd_check", "%autograd_check on"])
def test_an_interrupt_as_a_check_ends_does_not_leave_it_running(entry, shell, run_cell):
    def interrupting(at):
        events = 0

        def profile(frame, event, argument):
            nonlocal events
            if begins_a_with(event, argument):
                return
            if "inplace_magic" in frame.f_code.co_filename and event in ("call", "c_return"):
                events += 1
                if events == at:
                    raise KeyboardInterrupt

        sys.setprofile(profile)

    def trigger(event, *args):  # as IPython does, which prints an interrupt and goes on
        for callback in shell.events.callbacks[event][:]:
            with contextlib.suppress(KeyboardInterrupt):
                callback(*args)

    shell.events.trigger, shell.user_ns["interrupting"] = trigger, interrupting
    before = state_of_torch()
    for point in (*range(1, 40), *range(40, 400, 15)):
        try:
            if entry == "with":
                with contextlib.suppress(KeyboardInterrupt), inplace_magic.check():
                    interrupting(point)
            else:
                run_cell(f"{entry}\ninterrupting({point})")
        finally:
            sys.setprofile(None)
        assert state_of_torch() == before, point


def test_an_interrupt_on_the_way_out_of_no_grad_leaves_grad_mode_on():
    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "run_switch":
            raise KeyboardInterrupt

    with torch.enable_grad(), inplace_magic.check():
        with pytest.raises(KeyboardInterrupt), torch.no_grad():
            sys.setprofile(profile)
        assert torch.is_grad_enabled()


def test_a_step_that_an_interrupt_has_cut_short_leaves_grad_mode_on():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])

    def profile(frame, event, argument):
        if (
            event == "call"
            and frame.f_locals.get("func") is torch._C._set_grad_enabled
            and frame.f_locals["args"][0]
        ):
            raise KeyboardInterrupt

    with torch.enable_grad():
        with pytest.raises(KeyboardInterrupt), inplace_magic.check():
            sys.setprofile(profile)
            optimizer.step()
        assert torch.is_grad_enabled()


def test_the_line_tracer_outlives_its_own_stop():
    with inplace_magic.check(deep=True):
        gate = torch.ones(2, requires_grad=True).sigmoid()
        gate.detach().numpy()
        tracer = weakref.ref(sys.gettrace())
        del gate
        assert sys.gettrace() is None and tracer() is not None
