"""The calls that cut a graph, as real torch shows them to a mode."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Variable
from torch.overrides import TorchFunctionMode

from inplace_magic.capture.torch_api import cuts, frames, ops
from tests.capture.torch_api.samples import leaf, unreduced_error

pytestmark = pytest.mark.filterwarnings("ignore")


class Listener(TorchFunctionMode):
    def __init__(self):
        self.calls = []
        self.callers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append((ops.classify(func).name, args, kwargs or {}))
        frame = sys._getframe(1)
        while frame is not None:
            self.callers.append(frame.f_code)
            frame = frame.f_back
        return func(*args, **(kwargs or {}))


def heard(attempt):
    with Listener() as listener:
        attempt()
    return listener


WAYS = {
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "number": lambda x: float(x),
    "numpy": lambda x: x.numpy(force=True),
    "tensor": lambda x: torch.tensor([x, x]),
    "copy": copy.deepcopy,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_mode_sees_each_way_under_its_name(way):
    tensor = leaf(1)
    name, _, _ = heard(lambda: WAYS[way](tensor)).calls[0]
    assert cuts.WAYS[name] == way


@pytest.mark.parametrize("switch", [torch.no_grad, torch.enable_grad])
def test_a_mode_sees_grad_mode_being_set(switch):
    names = {name for name, _, _ in heard(switch()(lambda: None)).calls}
    assert names == {cuts.GRAD_SWITCH}


@pytest.mark.parametrize(
    ("target", "make"), [(cuts.NEW_PARAMETER, torch.nn.Parameter), (cuts.NEW_VARIABLE, Variable)]
)
def test_no_mode_sees_a_new_leaf_so_its_maker_is_replaced(target, make):
    result, made = leaf() * 2, []
    assert not heard(lambda: made.append(make(result))).calls
    assert made[0].grad_fn is None
    assert target.owner() in (make, type(make))


def test_a_mode_sees_printing_and_the_ops_of_a_loss_under_their_names():
    one = leaf().sum()
    for attempt in (lambda: repr(one), lambda: f"{one:.1f}"):
        assert heard(attempt).calls[0][0] in cuts.PRINTS
    for attempt in (lambda: one - one, lambda: 1 - one, lambda: one * one):
        assert heard(attempt).calls[0][0] in cuts.COMPARING


def test_an_op_that_takes_only_a_shape_reads_no_values():
    one, other = torch.ones(2), torch.ones(2)
    assert cuts.inputs_of("zeros_like", (one,), {}) == []
    assert list(map(id, cuts.inputs_of("type_as", (one, other), {}))) == [id(one)]
    assert len(cuts.inputs_of("add", (one,), {"other": other})) == 2


def test_the_target_of_a_loss_is_found():
    guess, other, target = torch.ones(2), torch.ones(2), torch.ones(2)
    for attempt in (
        lambda: F.mse_loss(guess, target),
        lambda: F.margin_ranking_loss(guess, other, target),
    ):
        assert cuts.target_of(*heard(attempt).calls[0]) is target
    assert cuts.target_of("add", (guess, target), {}) is None


def test_nodes_that_only_scale_or_copy():
    assert cuts.is_linear((leaf() / 2).grad_fn.name())
    assert not cuts.is_copying((leaf() / 2).grad_fn)
    assert cuts.is_copying(leaf()[0].grad_fn)
    assert not cuts.is_linear(leaf().exp().grad_fn.name())


def test_who_has_switched_grad_mode_off():
    optimizer = torch.optim.SGD([leaf()])
    normal = torch.distributions.Normal(leaf(), 1.0)
    assert any(map(cuts.is_decorator, heard(torch.no_grad()(lambda: None)).callers))
    assert "optimizer" in map(frames.part_of, heard(optimizer.step).callers)
    assert any(map(cuts.is_sampler, heard(normal.sample).callers))
    assert "optimizer" not in map(frames.part_of, heard(normal.sample).callers)


def test_the_error_lists_parameters_by_their_number_among_the_trainable(process_group):
    model, message = unreduced_error()
    (parameter,) = cuts.unreduced_parameters(message, model)
    assert parameter is model.module.spare
    assert cuts.BEFORE_DISTRIBUTED_FORWARD.owner() is type(model)


def test_a_registration_is_heard_while_the_old_member_is_still_there():
    net, old = torch.nn.Sequential(torch.nn.Linear(1, 1)), []
    layer, weight = net[0], net[0].weight

    def hook(module, name, _new):
        old.append(getattr(module, name))

    hooks = [
        torch.nn.modules.module.register_module_parameter_registration_hook(hook),
        torch.nn.modules.module.register_module_module_registration_hook(hook),
    ]
    try:
        layer.weight = torch.nn.Parameter(torch.ones(1, 1))
        net[0] = torch.nn.Identity()
    finally:
        for handle in hooks:
            handle.remove()
    assert list(map(id, old)) == [id(weight), id(layer)]


def test_a_constant_loss_is_written_with_calls_that_a_mode_sees():
    given = torch.ones(1)
    with Listener() as listener:
        torch.tensor(0.0), torch.as_tensor(0.0), torch.zeros(())
        given.new_tensor(0.0), given.new_zeros(())
    assert {name for name, *_ in listener.calls} == cuts.CONSTANTS


def test_sums_and_scalings_are_known_by_their_nodes():
    def node(result):
        return result.grad_fn.name()

    x = leaf()
    assert all(cuts.is_sum(node(y)) for y in (x + 1, x - 1, 1 - x, torch.stack([x])))
    assert all(cuts.is_linear(node(y)) for y in (x * 2, x / 2, -x, x.mean(), x[0]))
    assert not (cuts.is_sum(node(x * 2)) or cuts.is_linear(node(x.exp())))


def test_an_optimizers_error_leads_to_the_tensor_that_it_refuses():
    result = leaf() * 2
    with pytest.raises(ValueError) as raised:
        torch.optim.SGD([leaf(), result])
    assert cuts.refused_by_optimizer(raised.value) is result
