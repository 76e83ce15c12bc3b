"""Each row of the table, against the gradients that real torch computes."""

import pytest
import torch
from torch.nn import functional

from inplace_magic.capture.torch_api import gradient_use, nodes, slots
from tests.capture.torch_api.samples import Product, leaf


def batch_norm(batch, weight, bias):
    return functional.batch_norm(batch, None, None, weight, bias, training=True)


NORM_SHAPES = [(4, 4, 4), (4,), (4,)]
CALLS = {
    "Mul": (torch.mul, [(3,), (3,)]),
    "Div": (torch.div, [(3,), (3,)]),
    "Mm": (torch.mm, [(2, 3), (3, 2)]),
    "Bmm": (torch.bmm, [(2, 2, 3), (2, 3, 2)]),
    "Mv": (torch.mv, [(2, 3), (3,)]),
    "Dot": (torch.dot, [(3,), (3,)]),
    "Addmm": (torch.addmm, [(2, 2), (2, 3), (3, 2)]),
    "Baddbmm": (torch.baddbmm, [(2, 2, 2), (2, 2, 3), (2, 3, 2)]),
    "Convolution": (functional.conv1d, [(2, 2, 5), (2, 2, 3), (2,)]),
    "NativeLayerNorm": (lambda x, *affine: functional.layer_norm(x, (4,), *affine), NORM_SHAPES),
    "NativeGroupNorm": (lambda x, *affine: functional.group_norm(x, 2, *affine), NORM_SHAPES),
    "NativeBatchNorm": (batch_norm, NORM_SHAPES),
    "CudnnBatchNorm": (batch_norm, NORM_SHAPES),
}
ROWS = [(op, slot) for op, uses in gradient_use._USES.items() for slot in uses]


def backward_through(op, slot_name, wanted, spoil):
    """The gradient of one input, and what `is_used` said as the slot was unpacked."""
    function, shapes = CALLS[op]
    device = "cuda" if op.startswith("Cudnn") else "cpu"
    torch.manual_seed(0)
    inputs = [(torch.rand(shape, device=device) + 1).requires_grad_() for shape in shapes]
    result = function(*inputs)
    assert nodes.op_name(result.grad_fn) == op
    upstream = torch.randn_like(result)
    matching = [slot for slot in slots.slots_of(result.grad_fn) if slot.name == slot_name]
    if not matching:
        assert slot_name == "bias"  # of the norms, only LayerNorm saves it
        return upstream, False
    given = matching[0].content.detach().clone()
    if spoil:
        given += torch.rand_like(given)
    packed, answers = object(), []

    def unpack(_packed):
        if slots.peeking.on:
            raise slots.Peeked(packed)
        answers.append(gradient_use.is_used(packed))
        return given

    matching[0].put_hooks(packed, unpack)
    (gradient,) = torch.autograd.grad(result, inputs[wanted], upstream)
    return gradient, any(answers)


@pytest.mark.parametrize(("op", "slot"), ROWS)
def test_a_saved_tensor_is_used_just_if_the_wanted_gradient_depends_on_it(op, slot):
    if op.startswith("Cudnn") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    for wanted in range(len(CALLS[op][1])):
        true, _ = backward_through(op, slot, wanted, spoil=False)
        spoiled, used = backward_through(op, slot, wanted, spoil=True)
        assert used == (not torch.equal(true, spoiled)), f"for input {wanted}"


@pytest.mark.parametrize("function", [torch.atan2, Product.apply])
def test_what_the_table_does_not_know_counts_as_used(function):
    answers = [gradient_use.is_used(None)]
    result = function(leaf(), leaf())
    result.grad_fn.register_prehook(lambda _: answers.append(gradient_use.is_used(None)))
    result.sum().backward()
    assert answers == [True, True]
