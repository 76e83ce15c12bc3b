"""What the dispatcher declares about an operator."""

import torch

from inplace_magic.capture.torch_api import schemas

aten = torch.ops.aten


def test_schemas_declare_the_written_arguments():
    assert schemas.written_arguments(torch.Tensor.add_, "add_") == {(0, "self")}
    assert not schemas.written_arguments(torch.add, "add")


def test_an_operator_is_asked_for_its_own_schemas():
    assert schemas.written_arguments(aten.add_.Tensor, "") == {(0, "self")}
    assert schemas.written_arguments(aten._foreach_add_, "") == {(0, "self")}
    assert not schemas.written_arguments(aten.add.out, "")  # a keyword, which the table reads
    statistics = {(3, "running_mean"), (4, "running_var")}
    assert schemas.written_arguments(aten._native_batch_norm_legit.default, "") == statistics


def test_torchscripts_sorting_of_a_list_is_no_write_to_a_tensor():
    assert not schemas.written_arguments(torch.sort, "sort")
    assert not schemas.written_arguments(aten.sort, "sort")


def test_operators_are_told_from_functions():
    assert schemas.is_operator(aten.add)
    assert schemas.is_operator(aten.add.Tensor)
    assert not schemas.is_operator(torch.add)
    assert schemas.is_higher_order(torch.ops.higher_order.cond)
    assert not schemas.is_higher_order(aten.add)
