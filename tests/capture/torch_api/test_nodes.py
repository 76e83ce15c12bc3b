"""Autograd's nodes and its engine."""

import threading
from unittest import mock

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.torch_api import messages, nodes
from tests.capture.torch_api.samples import Product, Same, error_of, leaf


def test_nodes_are_numbered_in_order():
    before = nodes.next_node_number()
    node = leaf().exp().grad_fn
    assert nodes.node_number(node) == before == nodes.next_node_number() - 1


def test_another_threads_nodes_do_not_move_our_numbers():
    before = nodes.next_node_number()
    thread = threading.Thread(target=leaf().exp)
    thread.start()
    thread.join()
    assert nodes.next_node_number() == before


@pytest.mark.parametrize("retain", [False, True])
def test_the_engine_tells_its_running_node_and_whether_it_keeps_the_graph(retain):
    seen, result = [], leaf().exp()
    result.grad_fn.register_prehook(
        lambda _: seen.append((nodes.running_node(), nodes.backward_keeps_graph()))
    )
    result.sum().backward(retain_graph=retain)
    assert seen == [(result.grad_fn, retain)]
    assert nodes.running_node() is None


def request_of(backward):
    engine = torch.autograd._engine_run_backward
    with mock.patch.object(torch.autograd, "_engine_run_backward", wraps=engine) as spy:
        backward()
    return nodes.EngineRequest.of(spy.call_args.args, spy.call_args.kwargs)


def test_the_engines_arguments_come_in_the_order_that_we_read():
    weight, upstream = leaf(), torch.ones(3)
    result = weight.exp()
    request = request_of(lambda: result.backward(upstream, retain_graph=True))
    assert request.outputs[0] is result
    assert request.gradients[0] is upstream
    assert (request.keeps_graph, request.makes_graph, request.inputs) == (True, False, ())
    assert request.accumulates
    request = request_of(lambda: torch.autograd.grad(result, weight, upstream, False, True))
    assert (request.keeps_graph, request.makes_graph) == (False, True)
    assert request.inputs[0] is weight
    assert not request.accumulates


def test_a_tensor_or_an_edge_gives_its_node():
    result = leaf().exp()
    assert nodes.node_of(result) is nodes.node_of(get_gradient_edge(result)) is result.grad_fn
    assert nodes.node_of(leaf()) is None


def test_the_children_are_the_nodes_of_the_inputs_that_require_grad():
    weight = leaf()
    (child,) = nodes.children((weight * torch.ones(3)).grad_fn)
    assert nodes.is_leaf_node(child)
    assert child.variable is weight
    assert child is nodes.leaf_node(weight) is nodes.leaf_node(weight[1:])
    assert not nodes.is_leaf_node(weight.exp().grad_fn)


def test_a_leafs_node_is_found_under_no_grad():
    weight = leaf()
    with torch.no_grad():
        assert nodes.leaf_node(weight).variable is weight


def test_a_stale_view_is_anchored_without_rebuilding_its_node():
    whole = leaf() + 1
    part = whole[1:]
    whole.mul_(2)
    before = nodes.next_node_number()
    assert nodes.anchor(part) is whole.grad_fn
    assert nodes.next_node_number() == before
    assert nodes.node_number(part.grad_fn) >= before


def test_a_view_gives_its_own_node_until_it_is_stale():
    whole = leaf() + 1
    part = whole[1:]
    assert nodes.node_or_anchor(part) is part.grad_fn
    whole.mul_(2)
    before = nodes.next_node_number()
    assert nodes.node_or_anchor(part) is whole.grad_fn
    assert nodes.next_node_number() == before


def written_through_a_view(operand):
    whole = leaf() + 1
    whole[1:].mul_(operand)
    return whole


def test_a_write_to_a_view_hides_what_it_saves():
    node = written_through_a_view(torch.ones(2)).grad_fn
    assert nodes.hides_what_it_saves(node)
    assert not [name for name in dir(node) if "saved" in name]
    assert not nodes.hides_what_it_saves(leaf().exp().grad_fn)


def test_a_node_that_is_run_by_hand_checks_versions_and_frees_nothing():
    operand = torch.ones(2)
    whole = written_through_a_view(operand)
    nodes.run_by_hand(whole.grad_fn)
    whole.sum().backward(retain_graph=True)
    operand.add_(1)
    assert messages.VERSION_ERROR in error_of(lambda: nodes.run_by_hand(whole.grad_fn))


VIEWS = {
    "split": lambda whole: whole.split(1)[0],
    "split by sizes": lambda whole: whole.split([1, 2])[0],
    "chunk": lambda whole: whole.chunk(3)[0],
    "unbind": lambda whole: whole.unbind()[0],
    "custom": Same.apply,
    "slice": lambda whole: whole[1:],
    "view": lambda whole: whole.view(1, 3),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_node_guards_its_views_just_if_a_write_to_one_is_refused(name):
    view = VIEWS[name](leaf() + 1)
    if nodes.guards_its_views(view.grad_fn):
        assert messages.refusal_in(error_of(lambda: view.add_(1)))
    else:
        view.add_(1)


def test_a_node_is_named_for_its_op():
    node = torch.nn.BatchNorm1d(3)(leaf(2, 3)).grad_fn
    assert nodes.short_name(node) == "NativeBatchNormBackward0"
    assert nodes.op_name(node) == "NativeBatchNorm"
    assert nodes.short_name(written_through_a_view(2).grad_fn) == "CopySlices"


def test_a_node_describes_each_result_of_its_op():
    first, second = nodes.results_of(leaf().double().split([1, 2])[0].grad_fn)
    assert isinstance(first, nodes.Result)
    assert (list(first.shape), list(second.shape)) == ([1], [2])
    assert (first.dtype, first.device) == (torch.float64, torch.device("cpu"))


@pytest.mark.parametrize(
    "backward", [torch.autograd.grad, lambda loss, wanted: loss.backward(inputs=wanted)]
)
def test_only_a_wanted_leaf_gets_a_gradient(backward):
    wanted, other, answers = leaf(), leaf(), []
    product = wanted * other
    receivers = nodes.children(product.grad_fn)
    product.grad_fn.register_prehook(lambda _: answers.extend(map(nodes.gets_gradient, receivers)))
    backward(product.sum(), [wanted])
    assert answers == [True, False]


def test_a_brake_holds_the_children_in_metadata_that_outlives_the_python_object():
    inner = leaf().exp()
    outer = inner.sin()
    nodes.add_brake(outer.grad_fn)
    held = tuple(outer.grad_fn.metadata.values())
    while len(held) == 1:
        (held,) = held
    assert held == (inner.grad_fn, 0)


def test_a_custom_function_is_applied_past_any_replacement():
    with mock.patch.object(Product, "apply", side_effect=AssertionError):
        result = nodes.apply_function(Product, (leaf(), leaf()), {})
    assert nodes.is_custom_node(result.grad_fn)
    assert nodes.custom_function_of(result.grad_fn) is Product
    assert not nodes.is_custom_node(leaf().exp().grad_fn)


def test_a_reentrant_checkpoints_function_is_recognised():
    node = checkpoint(torch.sin, leaf(), use_reentrant=True).grad_fn
    assert nodes.is_checkpoint_function(nodes.custom_function_of(node))
    assert not nodes.is_checkpoint_function(Product)


def test_a_compiled_graphs_function_is_recognised():
    torch.compiler.reset()
    node = torch.compile(lambda tensor: tensor.sin(), backend="aot_eager")(leaf()).grad_fn
    assert nodes.is_compiled_function(nodes.custom_function_of(node))
    assert not nodes.is_compiled_function(Product)


def test_a_built_in_node_is_told_from_a_custom_one():
    assert nodes.is_built_in(leaf().exp().grad_fn)
    assert not nodes.is_built_in(Same.apply(leaf()).grad_fn)


def test_a_node_that_is_called_in_a_backward_gives_only_the_gradients_that_it_asks_for():
    first, second = leaf(), leaf()
    product, seen = first * second, []
    node = product.grad_fn
    node.register_hook(lambda _, incoming: seen.extend(nodes.wanted_gradients(node, incoming)))
    product.sum().backward(inputs=[second])
    assert seen[0] is None and torch.equal(seen[1], first)


def cast_in(product):
    return product.grad_fn.next_functions[0][0]


def test_a_cast_is_kept_until_the_outermost_region_ends():
    weight, other = leaf(2, 2), torch.ones(2, 2)
    assert not nodes.is_in_autocast_region()
    with torch.autocast("cpu", enabled=False):
        assert nodes.is_in_autocast_region()
        with torch.autocast("cpu"):
            first = weight @ other
        with torch.autocast("cpu"):
            second = weight @ other
    with torch.autocast("cpu"):
        third = weight @ other
    assert cast_in(first) is cast_in(second) is not cast_in(third)
    assert nodes.weight_cast_by(cast_in(first)) is weight
    assert nodes.weight_cast_by(first.grad_fn) is None
    assert not nodes.is_in_autocast_region()


def test_the_users_casts_make_the_same_node():
    weight = leaf()
    assert nodes.weight_cast_by(weight.bfloat16().grad_fn) is weight
    assert nodes.weight_cast_by(weight.exp().bfloat16().grad_fn) is None
    assert all(hasattr(weight, name) for name in nodes.CASTS)


def test_a_hook_after_any_node_gets_one_gradient_for_each_edge():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, number, fixed, value):
            return value * number

        @staticmethod
        def backward(ctx, given):
            returned = None, None, given * 2
            nodes.after_custom_node(ctx, returned, (given,))
            return returned

    value, seen = torch.ones(1, requires_grad=True), []
    for result in (Pair.apply(2, torch.ones(1), value), torch.full((1,), 2.0) * value):
        remove = nodes.after_node(result.grad_fn, lambda sent, given: seen.append(list(sent)))
        result.backward(retain_graph=True)
        remove()
        result.backward()
    assert seen == [[None, 2]] * 2
