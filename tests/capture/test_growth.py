"""Work and memory stay in proportion to the run. They are counted, and not timed."""

import copy
import gc
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inplace_magic
from inplace_magic.capture.intercept import full_path
from inplace_magic.capture.saved import records, values
from inplace_magic.diagnose import frames
from tests.capture.helpers import checked, labelled


def calls_of(owner, name, program):
    """A mock would keep the arguments, and so change the use counts of the tensors."""
    calls, original = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *given: calls.append(None) or original(*given)):
        checked(program)
    return len(calls)


def assert_linear(owner, name, program):
    small, large = (calls_of(owner, name, lambda size=size: program(size)) for size in (50, 200))
    assert 0 < large <= 5 * small


def keep_every_loss(steps, width=4):
    model, given, losses = (
        nn.Sequential(nn.Linear(4, width), nn.Linear(width, width)),
        torch.ones(4),
        [],
    )
    for _ in range(steps):
        model.zero_grad()
        model(given).square().mean().backward()
        for weight in model.parameters():
            weight.data -= 1e-3 * weight.grad
        losses.append(model(given).square().mean())
    return losses


def test_kept_graphs_are_not_compared_with_every_later_update():
    assert_linear(values, "differ", keep_every_loss)


def test_our_copies_of_a_weight_are_bounded_and_a_fault_beyond_them_is_still_found():
    with inplace_magic.check() as watcher:
        losses = keep_every_loss(30, width=211)
        alive = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (211, 211)]
        storages = {tensor.untyped_storage().data_ptr() for tensor in alive}
        assert len(storages) <= records.COPIES + 3  # the newest copy, the weight and its gradient
        losses[15].backward()
    assert labelled(watcher.report, "write") == ["weight.data -= 1e-3 * weight.grad"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([torch.float16, torch.float32, torch.float64]), st.data())
def test_a_digest_changes_with_any_element_and_with_a_swap_of_rows(dtype, data):
    tensor = torch.arange(1200).view(30, 40).to(dtype).t()
    before = values.digest_of(tensor)
    assert not values.differ(before, values.digest_of(tensor.clone()))
    row, other = data.draw(st.lists(st.integers(0, 39), min_size=2, max_size=2, unique=True))
    if data.draw(st.booleans()):
        tensor[[row, other]] = tensor[[other, row]]
    else:
        tensor[row, other % 30] += 8
    assert values.differ(before, values.digest_of(tensor))


WRITES = {
    "index_copy_": lambda table, row: table.index_copy_(0, torch.tensor([row]), torch.rand(1, 3)),
    "scatter_": lambda table, row: table.scatter_(0, torch.full((1, 3), row), torch.rand(1, 3)),
    "index_put_": lambda table, row: table.index_put_((torch.tensor([row]),), torch.rand(1, 3)),
}


def fill(rows, write, last=None):
    table, weight, loss = torch.zeros(rows, 3), torch.ones(3, requires_grad=True), 0
    for row in range(rows):
        write(table.data, row)
        loss = loss + (table[row] * weight).sum()
    if last is not None:
        write(table.data, last)
    loss.backward()


@pytest.mark.parametrize("name", WRITES)
def test_an_indexed_write_is_compared_only_with_rows_that_it_can_reach(name):
    assert_linear(values, "may_overlap", lambda rows: fill(rows, WRITES[name]))
    assert not checked(lambda: fill(60, WRITES[name]))[1].errors
    assert checked(lambda: fill(60, WRITES[name], last=7))[1].errors


def test_the_search_for_an_edit_grows_with_the_graph():
    def early_step(length):
        cell, state = nn.Linear(4, 4), torch.randn(2, 4)
        optimizer = torch.optim.SGD(cell.parameters(), 0.01)
        for _ in range(length):
            state = state + cell(state).tanh()
        first = state.sum()
        second = state.square().sum()
        first.backward(retain_graph=True)
        optimizer.step()
        second.backward()

    assert_linear(frames, "statement_at", early_step)


ALIASES = {"data": lambda tensor: tensor.data, "detach": torch.Tensor.detach}


@pytest.mark.parametrize("name", ALIASES)
def test_an_average_that_no_graph_holds_is_not_watched(name):
    def average():
        model = nn.Linear(3, 3)
        slow_model = copy.deepcopy(model)
        for _ in range(50):
            model(torch.ones(3)).sum().backward()
            for slow, fast in zip(slow_model.parameters(), model.parameters(), strict=True):
                ALIASES[name](slow).mul_(0.9).add_(fast.data)

    assert calls_of(full_path, "Writing", average) < 50


def test_an_alias_from_before_the_forward_is_still_watched():
    def program():
        for _ in range(20):  # until nothing is new
            torch.ones(1, requires_grad=True).sum().backward()
        weight = nn.Parameter(torch.ones(3))
        alias = weight.data
        loss = (weight * weight).sum()
        alias.mul_(2)
        loss.backward()

    assert labelled(checked(program)[1], "write") == ["alias.mul_(2)"]
