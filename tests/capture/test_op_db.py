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
MOST_OPERANDS = 5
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


def operands_of(sample):
    return tensors((sample.input, sample.args, sample.kwargs))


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


def other_values(tensor):
    """Other values that the op would have accepted too, such as indices that are in range."""
    if tensor.is_floating_point():
        return tensor.detach() * torch.rand(tensor.shape).add(0.5)
    if tensor.dtype is torch.bool:
        return ~tensor
    return tensor.flatten().roll(1).reshape(tensor.shape)


def silent_program(function, sample, differentiated, written):
    """Both of those are positions among the tensors that the op is given."""

    def run():
        given = (sample.input, sample.args, sample.kwargs)
        first, args, kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), given)
        inputs = tensors((first, args, kwargs))
        leaves = [inputs[position].requires_grad_() for position in differentiated]
        outputs = [dense(out) for out in tensors(function(first, *args, **kwargs))]
        losses = [(out * torch.rand(out.shape)).sum().real for out in outputs if out.requires_grad]
        if not losses:
            return []
        if written is not None:
            inputs[written].data.copy_(other_values(inputs[written]))
        gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True)
        return [dense(each) for each in gradients if each is not None]

    return run


def are_identical(first, second):
    try:
        assert_identical(first, second)
    except AssertionError:
        return False
    return True


def choices_among(positions):
    for count in range(1, len(positions) + 1):
        yield from itertools.combinations(positions, count)


@pytest.mark.parametrize("op", _OPS, ids=lambda op: op.formatted_name)
def test_a_silent_write_is_reported_exactly_when_the_gradient_changes(op, request):
    if op.name == "nn.functional.poisson_nll_loss":
        reason = "each node is measured alone, and in x * log(x) the errors of two cancel"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=False))
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        every = op.sample_inputs("cpu", torch.float32, requires_grad=True)
        # The first samples are often empty or have a single element.
        sample = max(
            itertools.islice(every, 8),
            key=lambda each: sum(min(x.numel(), 9) for x in operands_of(each)),
        )
        operands = operands_of(sample)[:MOST_OPERANDS]
        for differentiated in choices_among([i for i, x in enumerate(operands) if x.requires_grad]):
            healthy = silent_program(op, sample, differentiated, None)
            true = outcome(healthy)
            if isinstance(true, str):  # this op has no gradient for that choice
                continue
            for written, operand in enumerate(operands):
                if operand.layout is not torch.strided:
                    continue
                result, report = checked(silent_program(op, sample, differentiated, written))
                if isinstance(result, str):  # backward refuses the new values
                    continue
                if bool(report.errors) == are_identical(result, true):
                    assert not is_repeatable(healthy, true), (differentiated, written, str(report))
