"""The table of ops that can give their input back, against every op that torch tests itself."""

import ast
import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

from inplace_magic.source import handling

pytestmark = pytest.mark.slow

SAMPLES = 10


def storages(tree):
    tensors = [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]
    dense = [each for each in tensors if each.layout is torch.strided and each.numel()]
    return {each.untyped_storage().data_ptr() for each in dense}


def returns_an_input(op, dtype):
    for sample in itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES):
        given = storages((sample.input, sample.args, sample.kwargs))
        if sample.kwargs.get("inplace"):
            continue
        if given & storages(op(sample.input, *sample.args, **sample.kwargs)):
            return True
    return False


def test_no_op_that_returns_its_input_is_taken_to_make_a_new_tensor():
    from torch.testing._internal.common_methods_invocations import op_db  # slow to import

    call = ast.parse("f(x)", mode="eval").body
    passing = set()
    for op in op_db:
        if op.name.startswith("masked."):
            continue  # `torch.masked` is taken for unknown code
        dtypes = [each for each in (torch.float32, torch.cfloat) if op.supports_dtype(each, "cpu")]
        with warnings.catch_warnings(action="ignore"):
            if dtypes and op.supports_autograd and returns_an_input(op, dtypes[0]):
                passing.update(each.name for each in (op, *op.aliases))
    # `x.T` and `x[i]` are no calls.
    names = {name.rpartition(".")[2] for name in passing} - {"T", "H", "mT", "mH", "__getitem__"}
    missed = [n for n in names if not handling.of_torch(n, call, is_method=False).returns_argument]
    assert {"dropout", "reshape"} <= names
    assert not missed
