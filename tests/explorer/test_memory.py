"""The memory view's total is what `saved_tensors_hooks` sees, inside a check and outside."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inplace_magic
from inplace_magic.render.graph.memory import Memory
from inplace_magic.run.watcher import report_of

WIDTH = 8
STEPS = {
    "layer": lambda h, parts: parts["layer"](h),
    "frozen layer": lambda h, parts: parts["frozen"](h),
    "tanh": lambda h, parts: h.tanh(),
    "square": lambda h, parts: h * h,
    "cell": lambda h, parts: parts["cell"](h, (h, h))[0],
    "gate": lambda h, parts: h.repeat(1, 2).chunk(2, dim=1)[1].sin(),
    "broadcast": lambda h, parts: h * h[:1].expand_as(h),
}


def seen_by_hooks(forward, data, parameters):
    """All of each storage that the forward made, and those elements of the data that it keeps."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        forward()
    left_out = {parameter.data_ptr() for parameter in parameters}
    storages, elements = {}, set()
    for tensor in kept:
        storage = tensor.untyped_storage()
        if storage.data_ptr() == data.data_ptr():
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            elements.update(torch.arange(data.numel()).as_strided(*place).flatten().tolist())
        elif storage.data_ptr() not in left_out:
            storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values()) + len(elements) * data.element_size()


def shown(forward, checked):
    with inplace_magic.check() if checked else contextlib.nullcontext():
        loss = forward()
        return Memory(report_of(loss).graph.boxes).total


@pytest.mark.parametrize("checked", [False, True], ids=["outside", "inside"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(sorted(STEPS))), min_size=1, max_size=8),
    st.sampled_from(["rows", "windows", "columns"]),
)
def test_the_total_is_what_the_hooks_see(checked, program, batching):
    data = torch.randn(12, 12, WIDTH)
    parts = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in ("first", "layer", "frozen")})
    parts["cell"] = nn.LSTMCell(WIDTH, WIDTH)
    parts["frozen"].requires_grad_(False)

    def forward():
        h = 0
        for at, step in program:
            batch = {"rows": data[at], "windows": data[0, at : at + 3], "columns": data[:, at]}
            h = STEPS[step](parts["first"](batch[batching]) + h, parts)
        return h.sum()

    assert shown(forward, checked) == seen_by_hooks(forward, data, parts.parameters())
