"""Every differentiable operator that torch tests itself with, plain and checked."""

import itertools
import warnings

import pytest
import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.capture.helpers import assert_identical, checked, labelled, outcome, start_hooks

pytestmark = pytest.mark.slow

SAMPLES = 2
# Private, or each check would search all of these for the holders of the tensor that it writes to.
_OPS = [
    op
    for op in common_methods_invocations.op_db
    if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
]
PLANT = "target.detach().mul_(1)"


def fresh(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def dense(tensor):
    return tensor if tensor is None or tensor.layout is torch.strided else tensor.to_dense()


def program(function, sample, plant, hooked, in_place):
    def run():
        if hooked:
            start_hooks()
        given = (sample.input, sample.args, sample.kwargs)
        first, args, kwargs = tree_map_only(torch.Tensor, fresh, given)
        inputs = tensors((first, args, kwargs))
        outputs = tensors(function(first.clone() if in_place else first, *args, **kwargs))
        losses = [dense(out).sum().real for out in outputs if out.requires_grad]
        results = [dense(out.detach()).clone() for out in outputs]
        for target in {"inputs": inputs, "outputs": outputs, None: []}[plant]:
            if target.layout is torch.strided and target.dtype is not torch.bool:
                target.detach().mul_(1)
        leaves = [each for each in inputs if each.requires_grad]
        if not (losses and leaves):
            return results
        gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True)
        return results + [dense(each) for each in gradients if each is not None]

    return run


def is_repeatable(run, plain):
    try:
        for _ in range(5):
            assert_identical(outcome(run), plain)
    except AssertionError:
        return False
    return True


def compare(function, sample, plant, in_place):
    run = program(function, sample, plant, False, in_place)
    plain = outcome(run)
    for hooked, options in [(False, {}), (True, {}), (False, {"deep": True})]:
        result, report = checked(program(function, sample, plant, hooked, in_place), **options)
        spoiled = isinstance(plain, str) and "modified by an inplace operation" in plain
        guarded_view = isinstance(plain, str) and "is a view and its base" in plain
        if guarded_view:  # the one accepted difference: which of two errors is raised
            assert result.startswith("RuntimeError")
            continue
        try:
            assert_identical(result, plain)
        except AssertionError:
            if isinstance(plain, str) or is_repeatable(run, plain):
                raise
        if spoiled and plant:
            assert PLANT in labelled(report, "write")
            assert in_place or set(labelled(report, "write")) == {PLANT}
        elif spoiled:  # the op wrote over what it had saved itself
            assert labelled(report, "write")
        elif not isinstance(plain, str):
            assert not report.errors, str(report)


def test_the_sweep_covers_hundreds_of_operators():
    assert len(_OPS) > 500


@pytest.mark.parametrize("op", _OPS, ids=lambda op: op.formatted_name)
def test_a_check_changes_no_bit_and_names_a_planted_write(op):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        every = op.sample_inputs("cpu", torch.float32, requires_grad=True)
        for index, sample in enumerate(itertools.islice(every, SAMPLES)):
            for plant in (None, "inputs", "outputs"):
                compare(op, sample, plant, in_place=False)
                if index == 0 and op.inplace_variant and op.supports_inplace_autograd:
                    compare(op.inplace_variant, sample, plant, in_place=True)
