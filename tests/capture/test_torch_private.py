"""What we rely on in torch's private API. A release that changes it should fail here first."""

import pytest
import torch

from inplace_magic.capture import torch_private
from inplace_magic.capture.error_texts import FREED, STALE


def leaf(*shape):
    return torch.ones(shape or 3, requires_grad=True)


def test_a_write_moves_the_version_and_an_inference_tensor_has_none():
    with torch.inference_mode():
        frozen = torch.ones(1)
    assert torch_private.version(torch.ones(1).add_(1)) == 1
    assert torch_private.version_or_none(frozen) is None


def test_nodes_are_numbered_in_order():
    before = torch_private.next_node_number()
    node = leaf().exp().grad_fn
    assert torch_private.node_number(node) == before == torch_private.next_node_number() - 1


def test_views_share_a_counter_and_data_does_not():
    whole = torch.ones(3)
    assert torch_private.shares_counter(whole, whole[1:].detach())
    assert not torch_private.shares_counter(whole, whole.data)
    assert torch_private.version(whole) == 0


def test_a_counters_handle_follows_it_and_keeps_no_memory():
    tensor = torch.ones(100)
    handle = torch_private.counter_handle(tensor)
    tensor += 1
    assert (torch_private.version(handle), handle.untyped_storage().nbytes()) == (1, 0)


@pytest.mark.parametrize(
    ("make", "hold"),
    [
        (lambda: torch.ones(3), lambda tensor: leaf() * tensor),
        (lambda: torch.ones(3), lambda tensor: leaf() * tensor.detach()),
        (lambda: torch.ones(3), lambda tensor: leaf() * tensor[0]),
        (lambda: torch.ones(2, 3)[0], lambda tensor: leaf() * tensor._base),
    ],
)
def test_a_tensor_is_shared_just_while_a_graph_holds_its_memory(make, hold):
    tensor = make()
    graph = hold(tensor)
    assert not torch_private.is_unshared(tensor, torch_private.storage_of(tensor))
    del graph
    assert torch_private.is_unshared(tensor, torch_private.storage_of(tensor))


def test_a_slot_shows_its_tensor_and_what_pytorch_would_raise():
    result = leaf().exp()
    (slot,) = torch_private.slots_of(result.grad_fn)
    assert (slot.name, slot.hooked, slot.failure()) == ("result", False, None)
    assert torch_private.saved_result_number(slot) == 0 and torch.equal(slot.content, result)
    result.detach().add_(1)
    assert STALE in slot.failure()


def test_a_freed_slot_says_so():
    result = leaf().exp()
    result.sum().backward()
    (slot,) = torch_private.slots_of(result.grad_fn)
    assert slot.content is None and FREED in slot.failure()


def test_a_python_number_is_told_from_a_tensor_of_no_dimensions():
    def saved(product):
        return next(s.content for s in torch_private.slots_of(product.grad_fn) if s.name == "other")

    assert torch_private.is_number(saved(leaf() * 2.0))
    assert not torch_private.is_number(saved(leaf() * torch.tensor(2.0)))


def test_schemas_declare_the_written_arguments():
    assert torch_private.written_arguments(torch.Tensor.add_, "add_") == {(0, "self")}
    assert not torch_private.written_arguments(torch.add, "add")


def test_a_checkpoints_hooks_are_told_from_others():
    def look(tensor):
        seen.append(torch_private.is_checkpoint(torch_private.top_hooks(False)))
        return tensor

    seen = []
    torch.utils.checkpoint.checkpoint(look, leaf(), use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        look(None)
    assert seen == [True, False]
