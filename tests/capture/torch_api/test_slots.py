"""The places in which a node keeps its saved tensors."""

import pytest
import torch

from inplace_magic.capture.torch_api import messages, slots
from tests.capture.torch_api.samples import Product, inside_grad, leaf
from tests.versions import needs_open_slots


def unpack(packed):
    """An unpack hook that lets itself be peeked at, as ours does."""
    if slots.peeking.on:
        raise slots.Peeked(packed)
    return torch.zeros(3)


def test_a_slot_shows_its_tensor_and_what_pytorch_would_raise():
    result = leaf().exp()
    (slot,) = slots.slots_of(result.grad_fn)
    assert (slot.name, slot.hooked, slot.failure()) == ("result", False, None)
    assert slot.result_number() == 0 and torch.equal(slot.content, result)
    result.detach().add_(1)
    assert messages.VERSION_ERROR in slot.failure()


def test_a_saved_result_is_detached_and_a_saved_input_is_itself():
    angle = leaf() + 1
    (of_input,) = slots.slots_of(angle.sin().grad_fn)
    (of_result,) = slots.slots_of(angle.exp().grad_fn)
    assert of_input.content is of_input.unpack() is angle
    assert of_input.result_number() is None
    assert of_result.content.grad_fn is None
    assert of_result.unpack().grad_fn is of_result.node


def test_a_freed_slot_says_so():
    result = leaf().exp()
    assert not slots.is_freed(result.grad_fn)
    result.sum().backward()
    (slot,) = slots.slots_of(result.grad_fn)
    assert slot.content is None and messages.is_freed_error(slot.failure())
    assert slots.is_freed(result.grad_fn)


def test_a_node_that_saves_nothing_is_never_freed():
    result = leaf() + 1
    result.sum().backward()
    assert slots.slots_of(result.grad_fn) == []
    assert not slots.is_freed(result.grad_fn)


def test_a_custom_function_has_one_slot_for_each_tensor_until_it_is_freed():
    left, right = leaf(), leaf()
    result = Product.apply(left, right)
    first, second = slots.slots_of(result.grad_fn)
    assert first.name == second.name == slots.CUSTOM_FUNCTION_SLOT
    assert (first.position, second.position) == (0, 1)
    assert first.content is left and second.content is right
    result.sum().backward()
    assert slots.slots_of(result.grad_fn) is None
    assert slots.is_freed(result.grad_fn)


def test_a_slot_takes_hooks_once_and_then_shows_what_was_packed():
    angle = leaf()
    result = angle.sin()
    (slot,) = slots.slots_of(result.grad_fn)
    slot.put_hooks("packed", unpack)
    assert (slot.hooked, slot.content, slot.failure()) == (True, "packed", None)
    with pytest.raises(RuntimeError, match="already been set"):
        slot.put_hooks("again", unpack)
    result.sum().backward()
    assert angle.grad.tolist() == [1, 1, 1]


def test_an_open_slot_is_read_without_running_its_hooks():
    def counting(packed):
        unpacked.append(packed)
        return torch.zeros(3)

    unpacked, result = [], leaf().sin()
    (slot,) = slots.slots_of(result.grad_fn)
    slot.put_hooks("packed", counting)
    assert isinstance(slot, slots.Slot) and slot.raw is not None
    assert slot.content is not None
    assert (unpacked == []) == slots.SLOTS_ARE_OPEN


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_are_unused_just_if_changing_them_leaves_the_gradient(training):
    norm, batch = torch.nn.BatchNorm1d(3).train(training), torch.rand(4, 3, requires_grad=True)
    result = norm(batch)
    upstream = torch.rand(4, 3)
    (true,) = torch.autograd.grad(result, batch, upstream, retain_graph=True)
    norm.running_var.data += 1
    norm.running_mean.data += 1
    (later,) = torch.autograd.grad(result, batch, upstream, retain_graph=True)
    unused = {slot.name for slot in slots.slots_of(result.grad_fn) if slot.values_unused}
    assert torch.equal(true, later) == training
    assert unused == ({"running_mean", "running_var"} if training else set())


def test_only_a_real_unhooked_tensor_at_its_version_is_intact():
    def names(result):
        return [slot.name for slot in slots.intact_slots(result.grad_fn)]

    left, right = leaf() + 1, leaf() + 1
    product = left * right
    assert names(product) == ["other", "self"]
    right.add_(1)
    (slot,) = slots.intact_slots(product.grad_fn)
    assert slot.name == "self"
    slot.put_hooks("packed", unpack)
    assert names(product) == []
    assert names(leaf() * 2.0) == []
    assert inside_grad(lambda wrapped: names(wrapped.sin())) == []


@needs_open_slots
def test_what_a_hook_has_packed_can_be_seen():
    result = leaf().sin()
    raw = result.grad_fn._raw_saved_self
    assert slots.packed_in(raw) is None
    raw.register_hooks(lambda _: "packed", lambda _: leaf())
    assert slots.packed_in(raw) == "packed"
