"""The places in which a node keeps its saved tensors."""

import pytest
import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.torch_api import messages, slots
from tests.capture.torch_api.samples import Product, error_of, inside_grad, leaf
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
    assert slots.failure_of(slot.unpack) == slot.failure()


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
    assert slot.content is None and messages.FREED_ERROR in slot.failure()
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


def test_only_the_pair_on_top_is_used_and_it_stays_with_the_tensor():
    below = (lambda tensor: 1 / 0, lambda packed: 1 / 0)
    ours = (lambda tensor: "packed", lambda packed: torch.zeros(3))
    angle = leaf()
    assert slots.top_hooks() is None
    with saved_tensors_hooks(*below):
        slots.push_hooks(*ours)
        try:
            assert slots.top_hooks() == ours
            result = angle.sin()
        finally:
            slots.pop_hooks()
        assert slots.top_hooks() == below
    result.sum().backward()
    assert angle.grad.tolist() == [1, 1, 1]


def test_a_hook_switches_off_the_version_check():
    with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        result = leaf().exp()
    result.detach().add_(1)
    result.sum().backward()


def test_hooks_are_not_allowed_where_torch_has_disabled_them():
    assert slots.hooks_allowed()
    assert not inside_grad(lambda _: slots.hooks_allowed())
    with disable_saved_tensors_hooks("not here"):
        assert not slots.hooks_allowed()


def test_a_checkpoints_hooks_are_told_from_others():
    def look(tensor):
        seen.append(slots.is_checkpoint(slots.top_hooks()))
        return tensor

    seen = []
    checkpoint(look, leaf(), use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        look(None)
    assert seen == [True, False]


MAKERS = {
    "no node": lambda: torch.ones(3),
    "first overload": lambda: leaf().exp(),
    "second overload": lambda: leaf(2, 3).sum(0),
    "second result": lambda: torch.var_mean(leaf(2, 3), 0)[1],
    "custom function": lambda: Product.apply(leaf(), leaf()),
    "no dimensions": lambda: torch.tensor(1.0),
    "two dimensions": lambda: torch.ones(2, 3),
    "double": lambda: torch.ones(3, dtype=torch.float64),
    "integer": lambda: torch.ones(3, dtype=torch.int64),
    "bool": lambda: torch.ones(3, dtype=torch.bool),
    "bfloat16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "complex": lambda: torch.ones(3, dtype=torch.complex64),
    "sparse": lambda: torch.ones(3).to_sparse(),
    "compressed": lambda: torch.ones(2, 3).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.qint8),
    "mkldnn": lambda: torch.ones(3).to_mkldnn(),
    "expanded": lambda: torch.ones(1).expand(3),
    "meta": lambda: torch.ones(3, device="meta"),
}


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, tensors):
        ctx.save_for_backward(*tensors)
        return weight.clone()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("anomaly_mode", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_the_text_is_pytorchs_own(name, anomaly_mode):
    tensor = MAKERS[name]()
    saved_at = tensor._version
    result = Saves.apply(leaf(), [tensor])
    torch.autograd.graph.increment_version(tensor)
    node = tensor.grad_fn and tensor.grad_fn.name()
    with torch.autograd.set_detect_anomaly(anomaly_mode):
        real = error_of(lambda: result.grad_fn.saved_tensors)
        ours = slots.version_error(tensor, saved_at, node, 0)
    assert type(ours) is RuntimeError
    assert str(ours) == real


def test_only_an_ops_own_saved_result_has_its_number_in_the_text():
    values, vectors = torch.linalg.eigh(torch.eye(2, requires_grad=True))
    node = values.grad_fn
    vectors.detach().add_(1)
    ours = slots.version_error(vectors, 0, node.name(), vectors.output_nr)
    assert "output 1 of" in str(ours)
    assert str(ours) == error_of(lambda: node._saved_eigenvectors)
