"""What the compiler's graph shows while a backend runs."""

import linecache

import pytest
import torch

from inplace_magic.capture.torch_api import compiling
from tests.capture.torch_api.samples import leaf

pytestmark = pytest.mark.slow


def gated(x):
    gate = x.sigmoid() + x
    gate *= x
    return gate


def test_each_traced_call_has_its_tensors_and_its_frames():
    def backend(module, inputs):
        calls = compiling.traced_calls()
        seen.extend((call, compiling.frames_of(call)) for call in calls)
        return module

    seen = []
    assert compiling.traced_calls() == []
    torch.compile(gated, backend=backend)(leaf())
    (first, _), (second, _), (write, ((code, offset),)) = seen
    assert isinstance(write, compiling.TracedCall)
    assert (first.op, first.written, len(second.arguments)) == ("sigmoid", [], 2)
    assert write.written[0] is second.results[0]
    line = list(code.co_positions())[offset // 2][0]
    assert linecache.getline(code.co_filename, line).strip() == "gate *= x"
    assert "gate *= x" in write.traceback


def test_a_node_keeps_its_traceback_under_anomaly_mode_which_the_compiler_turns_on():
    with torch.autograd.set_detect_anomaly(True):
        assert "gate *= x" in compiling.traceback_of(gated(leaf()).grad_fn)
    assert compiling.traceback_of(gated(leaf()).grad_fn) == ""
