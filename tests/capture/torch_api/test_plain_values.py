"""A tensor of any layout gives its numbers as a dense one, or None."""

import pytest
import torch

from inplace_magic.capture.torch_api import plain_values
from tests.capture.torch_api.samples import inside_grad, leaf


def test_a_dense_tensor_is_not_copied_and_has_no_graph():
    weight = leaf()
    found = plain_values.plain_values(weight)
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
    assert torch.equal(plain_values.plain_values(make(dense)), dense)


def test_a_tensor_inside_a_transform_is_unwrapped():
    assert inside_grad(plain_values.plain_values).tolist() == [1, 1, 1]


def test_a_tensor_without_values_gives_none():
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    assert plain_values.plain_values(freed) is None
    assert plain_values.plain_values(torch.ones(3, device="meta")) is None
