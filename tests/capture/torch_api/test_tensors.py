"""Version counters, storages and reference counts."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from inplace_magic.capture.torch_api import slots, tensors
from tests.capture.torch_api.samples import inference_tensor, inside_grad, leaf


def test_a_write_moves_the_version_and_an_inference_tensor_has_none():
    assert tensors.version(torch.ones(1).add_(1)) == 1
    assert tensors.version_or_none(torch.ones(1).add_(1)) == 1
    assert tensors.version_or_none(inference_tensor()) is None


def test_a_view_of_a_view_has_the_first_tensor_as_its_base():
    whole = torch.ones(3)
    assert tensors.base_of(whole[1:][1:]) is tensors.base_or_self(whole[1:]) is whole
    assert tensors.base_of(whole) is None
    assert tensors.base_or_self(whole) is whole


def test_a_leaf_and_its_views_are_told_from_other_tensors():
    weight = leaf()
    samples = [weight, weight[1:], weight + 1, (weight + 1)[1:], weight.detach()]
    assert list(map(tensors.is_or_views_leaf, samples)) == [True, True, False, False, False]


def test_autograd_accepts_a_tensor_while_its_counter_is_set_back():
    result = leaf().exp()
    result.detach().add_(1)
    (slot,) = slots.slots_of(result.grad_fn)
    assert tensors.at_version(result, 0, slot.failure) is None
    with pytest.raises(ZeroDivisionError):
        tensors.at_version(result, 0, lambda: 1 / 0)
    assert tensors.version(result) == 1


def test_views_share_a_counter_and_data_does_not():
    whole = torch.ones(3)
    assert tensors.shares_counter(whole, whole[1:].detach())
    assert not tensors.shares_counter(whole, whole.data)
    assert tensors.version(whole) == 0


def test_a_counters_handle_follows_it_and_keeps_no_memory():
    tensor = torch.ones(100)
    handle = tensors.counter_handle(tensor)
    tensor += 1
    assert (tensors.version(handle), handle.untyped_storage().nbytes()) == (1, 0)
    assert tensors.counter_handle(inference_tensor()) is None


def test_a_transforms_wrapper_is_seen_through():
    assert inside_grad(tensors.is_wrapped)
    assert not tensors.is_wrapped(leaf())
    assert not inside_grad(tensors.is_real)
    assert inside_grad(tensors.unshared_storage) is None
    assert inside_grad(tensors.storage_of).nbytes() == 12


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "real", "dense"),
    [
        (lambda: torch.ones(3), True, True),
        (lambda: torch.nn.Parameter(torch.ones(3)), True, True),
        (lambda: torch.ones(3).to_sparse(), True, False),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), True, False),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 1.0, 0, torch.qint8), True, False),
        (lambda: torch.ones(3, device="meta"), False, False),
        (lambda: torch._efficientzerotensor(3), False, False),
        (lambda: FakeTensorMode().from_tensor(torch.ones(3)), False, False),
    ],
    ids=["plain", "parameter", "sparse", "nested", "quantized", "meta", "zero", "fake"],
)
def test_tensors_without_readable_values_are_recognised(make, real, dense):
    assert (tensors.is_real(make()), tensors.is_dense(make())) == (real, dense)


def test_a_python_number_is_told_from_a_tensor_of_no_dimensions():
    def saved(product):
        return next(s.content for s in slots.slots_of(product.grad_fn) if s.name == "other")

    assert tensors.is_number(saved(leaf() * 2.0))
    assert not tensors.is_number(saved(leaf() * torch.tensor(2.0)))


def test_one_storage_is_one_python_object():
    whole = torch.ones(3)
    first = id(tensors.storage_of(whole))
    assert id(tensors.storage_of(whole.data[1:])) == first
    assert tensors.storage_of(whole.to_sparse()) is None


@pytest.mark.parametrize(
    ("make", "hold"),
    [
        (lambda: torch.ones(3), lambda tensor: leaf() * tensor),
        (lambda: torch.ones(3), lambda tensor: leaf() * tensor.detach()),
        (lambda: torch.ones(3), lambda tensor: leaf() * tensor[0]),
        (lambda: torch.ones(2, 3)[0], lambda tensor: leaf() * tensor._base),
        (leaf, torch.sin),
    ],
)
def test_a_tensor_is_shared_just_while_a_graph_holds_its_memory(make, hold):
    tensor = make()
    graph = hold(tensor)
    assert tensors.unshared_storage(tensor) is None
    del graph
    assert tensors.unshared_storage(tensor) is tensors.storage_of(tensor)


def test_a_leaf_is_unshared_again_once_backward_has_freed_it():
    weight = leaf()
    loss = weight.sin().sum()
    loss.backward()
    assert tensors.unshared_storage(weight) is tensors.storage_of(weight)
    assert tensors.unshared_storage(weight.grad) is None
    assert tensors.unshared_storage(weight.grad, owners=1) is tensors.storage_of(weight.grad)


def test_a_leaf_that_was_saved_while_frozen_is_shared():
    weight = torch.ones(3)
    product = leaf() * weight
    assert tensors.unshared_storage(weight.requires_grad_()) is None
    assert product.requires_grad


def test_autocast_is_noticed():
    assert not tensors.is_any_autocast_on()
    with torch.autocast("cpu"):
        assert tensors.is_any_autocast_on()


def test_views_nodes_and_grads_are_users_of_a_tensor_and_its_accumulator_is_not():
    data, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    assert tensors.has_only_these_users(data, 0)
    users = [data[1:], weight * data]
    assert not tensors.has_only_these_users(data, 1)
    assert tensors.has_only_these_users(data, len(users))
    assert tensors.has_only_these_users(weight, 0)
    weight.grad = data
    assert not tensors.has_only_these_users(data, len(users))


def test_a_detached_tensor_and_an_array_are_counted_on_the_storage():
    data = torch.ones(3)
    assert tensors.tensors_on_storage(data) == 1
    others = [data.detach(), data.numpy()]
    assert tensors.tensors_on_storage(data) == 1 + len(others)
    assert tensors.tensors_on_storage(data.to_sparse()) == 0


def test_memory_of_numpys_or_of_other_processes_is_not_a_tensors_own():
    assert tensors.owns_its_memory(torch.ones(3))
    assert not tensors.owns_its_memory(torch.from_numpy(torch.ones(3).numpy().copy()))
    assert not tensors.owns_its_memory(torch.ones(3).share_memory_())


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_the_dense_part_of_a_sparse_tensor_is_its_own_memory(layout):
    sparse, dense = torch.eye(2).to_sparse(layout=layout), torch.eye(2)
    tensors.dense_part(sparse).mul_(3)
    assert torch.equal(sparse.to_dense(), 3 * dense)
    assert tensors.dense_part(dense) is dense


def test_under_vmap_the_node_is_on_the_inner_layer():
    def has_nodes(row):
        found.extend(layer.grad_fn is not None for layer in tensors.layers_of(row.sin()))
        return row

    found = []
    torch.vmap(has_nodes)(leaf(2, 3))
    assert found == [False, True]
    batch = torch.ones(2, 3)
    torch.vmap(lambda row: found.append(tensors.unbatched(row.add_(1))) or row)(batch)
    assert (found[-1] is batch, batch._version) == (True, 1)


def test_other_holders_are_counted_for_a_tensor_and_for_a_view():
    tensor = torch.ones(3)
    assert tensors.other_holders(tensor) == 0
    view = torch.ones(3)[1:]
    assert tensors.other_holders(view) == 0
    kept = leaf() * tensor, view[1:]
    assert tensors.other_holders(tensor) == 1
    assert tensors.other_holders(view) > 0
    assert tensors.other_holders(view, kept[1]) == 0


def test_a_view_is_idle_until_a_node_saves_it_or_its_base():
    whole = leaf() + 1
    row = whole[1:]
    assert tensors.has_only_idle_views(whole, [row])
    assert not tensors.has_only_idle_views(whole, [])
    for save in (row.sin, whole.sin, whole.detach, row.exp_):
        kept = save()
        assert not tensors.has_only_idle_views(whole, [row])
        del kept
    guarded = leaf() + 1
    assert not tensors.has_only_idle_views(guarded, guarded.unbind())


def test_a_dense_tensor_is_not_copied_and_has_no_graph():
    weight = leaf()
    found = tensors.plain_values(weight)
    assert found.data_ptr() == weight.data_ptr() and not found.requires_grad


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        lambda dense: torch.nested.nested_tensor([dense[:1], dense[1:]]),
        lambda dense: torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
    ],
)
def test_other_layouts_become_dense(make):
    dense = torch.tensor([1.0, 0.0, 2.0])
    assert torch.equal(tensors.plain_values(make(dense)), dense)


def test_a_tensor_inside_a_transform_is_unwrapped():
    assert inside_grad(tensors.plain_values).tolist() == [1, 1, 1]


def test_a_tensor_without_values_gives_none():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    assert tensors.plain_values(freed) is None
    assert tensors.plain_values(torch.ones(3, device="meta")) is None


def test_only_what_vmap_maps_over_is_batched():
    seen = []
    torch.vmap(lambda row: seen.extend(map(tensors.is_batched, (row, torch.ones(1)))) or row)(
        torch.ones(2)
    )
    assert seen == [True, False]


def test_the_local_part_of_a_dtensor_is_its_memory(process_group):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    whole = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))
    tensors.local_part(whole).zero_()
    assert not whole.to_local().any() and tensors.unshared_storage(whole) is None


def test_an_alias_is_unshared_only_with_its_twin_and_while_no_node_holds_that():
    weight = torch.ones(2, requires_grad=True)
    alias = weight.data
    assert tensors.unshared_storage(alias) is None
    assert tensors.unshared_storage(alias, twin=torch.ones(2)) is None
    assert tensors.unshared_storage(alias, twin=weight) is weight.untyped_storage()
    square = weight * weight
    assert tensors.unshared_storage(alias, twin=weight) is None and square.requires_grad


def test_plain_classes_run_no_python_for_an_op():
    for kind in tensors.PLAIN:
        assert not torch.overrides.has_torch_function_unary(
            torch.Tensor._make_subclass(kind, torch.ones(1))
        )
