"""Torch's frames, on real call stacks."""

import linecache
import sys
import traceback
import typing

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import outward_from
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.torch_api import frames
from inplace_magic.trace import TorchPart
from tests.capture.torch_api.samples import leaf


def running_frames():
    """Those of the caller and its callers, innermost first."""
    return list(outward_from(sys._getframe(1)))


class Calling(nn.Module):
    def __init__(self, look):
        super().__init__()
        self.look = look
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, batch):
        self.look()
        return batch * self.weight


def in_a_step(look, _folder):
    torch.optim.SGD([leaf()], 0.1).step(look)


def in_a_checkpoint(look, _folder):
    checkpoint(Calling(look).forward, leaf(), use_reentrant=False)


def in_distributed_data_parallel(look, folder):
    store = torch.distributed.FileStore(str(folder / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(Calling(look))(leaf())
    finally:
        torch.distributed.destroy_process_group()


def in_a_compiled_graph(look, _folder):
    def backend(graph, _inputs):
        def run(*inputs):
            look()
            return graph(*inputs)

        return run

    torch.compiler.reset()
    torch.compile(lambda tensor: tensor.sin(), backend=backend)(leaf())


def in_a_forward(look, _folder):
    Calling(look)(leaf())


def in_a_modules_hook(look, _folder):
    module = nn.Identity()
    module.register_forward_hook(lambda *_: look())
    module(leaf())


PARTS = {
    in_a_step: {"optimizer"},
    in_a_checkpoint: {"checkpoint", "compiler"},  # torch wraps it to keep the compiler out
    in_distributed_data_parallel: {"distributed-data-parallel", "module-call"},
    in_a_compiled_graph: {"compiler"},
    in_a_forward: {"module-call"},
    in_a_modules_hook: {"module-call", "module-hooks"},
}


@pytest.mark.parametrize("run", PARTS)
def test_each_part_of_torch_is_recognised_on_a_stack(run, tmp_path):
    found = set()
    run(lambda: found.update(frames.part_of(each.f_code) for each in running_frames()), tmp_path)
    assert found - {None} == PARTS[run]


def test_tracing_is_the_part_of_frames_that_were_read_and_never_ran():
    calls = CallRecorder(boundary=None)
    traced = calls.imagine("mul", [(Calling.forward.__code__, 0)])
    assert lines.locate(traced).runs_inside("tracing")
    assert not lines.locate(calls.glimpse("mul")).runs_inside("tracing")


def test_no_part_is_left_untested():
    assert {"tracing"}.union(*PARTS.values()) == set(typing.get_args(TorchPart))


def test_calling_a_module_runs_one_frame_that_holds_it():
    def look():
        for frame in running_frames():
            if frame.f_code is frames.MODULE_CALL:
                called.append(frame.f_locals["self"])

    called = []
    inner = Calling(look)
    outer = nn.Sequential(inner)
    outer(leaf())
    assert called == [inner, outer]


def test_a_python_function_reaches_a_mode_through_frames_that_pass_the_call_on():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            codes.extend(frame.f_code for frame in running_frames()[:3])

    codes, tensor = [], leaf()
    with Spy():
        nn.functional.relu(tensor)
    assert codes[1:] == [frames.DISPATCH, nn.functional.relu.__code__]
    assert list(map(frames.passes_call_on, codes)) == [True, True, False]


def test_a_modules_members_are_read_by_their_role():
    norm = nn.BatchNorm1d(2)
    norm.child = nn.ReLU()
    members = frames.members_of(norm)
    assert members.modules == dict(norm.named_children())
    assert members.parameters == dict(norm.named_parameters())
    assert members.buffers == dict(norm.named_buffers())


def test_a_module_that_is_not_built_yet_has_no_members():
    assert frames.members_of(nn.Linear.__new__(nn.Linear)) == frames.Members({}, {}, {})


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda module, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda module, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_a_module_has_hooks_while_any_is_registered(register):
    module = nn.Tanh()
    with register(module, lambda *given: None):
        assert frames.has_hooks(module)
    assert not frames.has_hooks(module)


def test_torchs_operations_are_told_from_other_callables():
    functional = nn.functional
    operations = [torch.sin, torch.einsum, functional.relu, functional.linear, torch.linalg.norm]
    assert all(map(frames.is_torch_function, operations))
    assert not any(map(frames.is_torch_function, [print, checkpoint, nn.Tanh(), torch.save]))


def test_a_sequential_keeps_no_input_of_a_layer_that_has_returned():
    held = []

    def look():
        frame = next(each for each in running_frames() if frames.drops_its_input(each.f_code))
        held.extend(value for value in frame.f_locals.values() if torch.is_tensor(value))

    batch = torch.ones(3)
    nn.Sequential(nn.Tanh(), Calling(look))(batch)
    assert len(held) == 1 and held[0] is not batch


def test_a_custom_backward_is_called_from_the_engine_with_its_gradients():
    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())

        @staticmethod
        def backward(ctx, gradient):
            caller = sys._getframe(1)
            seen.extend([caller.f_code, caller.f_locals["args"][0] is gradient])
            seen.append(frames.starts_the_engine(caller.f_back.f_code))
            return gradient

    seen = []
    Looking.apply(torch.ones(1, requires_grad=True)).backward()
    assert seen == [frames.CUSTOM_BACKWARD, True, True]


def test_only_wrappers_of_torchs_run_around_a_users_own_step():
    class Own(torch.optim.Optimizer):
        def step(self, closure):
            return closure()

    def optimizer_frames():
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        return [code for code in codes if frames.part_of(code) == "optimizer"]

    weights = [torch.ones(1, requires_grad=True)]
    own, torchs = Own(weights, {"lr": 1}), torch.optim.SGD(weights)
    torch.optim.lr_scheduler.StepLR(own, 1)
    assert set(map(frames.wraps_any_step, own.step(optimizer_frames))) == {True}
    assert not frames.wraps_any_step(torchs.step(optimizer_frames)[0])


pytestmark = pytest.mark.slow


def gated(x):
    gate = x.sigmoid() + x
    gate *= x
    return gate


def test_each_traced_call_has_its_tensors_and_its_frames():
    def backend(module, inputs):
        calls = frames.traced_calls()
        seen.extend((call, frames.frames_of(call)) for call in calls)
        return module

    seen = []
    assert frames.traced_calls() == []
    torch.compile(gated, backend=backend)(leaf())
    (first, _), (second, _), (write, ((code, offset),)) = seen
    assert isinstance(write, frames.TracedCall)
    assert (first.op, first.written, len(second.arguments)) == ("sigmoid", [], 2)
    assert write.written[0] is second.results[0]
    line = list(code.co_positions())[offset // 2][0]
    assert linecache.getline(code.co_filename, line).strip() == "gate *= x"
    assert "gate *= x" in write.traceback


def test_a_node_keeps_its_traceback_under_anomaly_mode_which_the_compiler_turns_on():
    with torch.autograd.set_detect_anomaly(True):
        assert "gate *= x" in frames.traceback_of(gated(leaf()).grad_fn)
    assert frames.traceback_of(gated(leaf()).grad_fn) == ""
