"""An optimizer runs outside the mode only when that cannot hide a fault."""

import traceback
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import inplace_magic
from inplace_magic.capture.intercept import harmless, mode
from inplace_magic.capture.torch_api.modes import mode_stack
from tests.capture.helpers import assert_identical, checked, labelled, outcome

NAMES = "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD"
OPTIMIZERS = [
    *((name, {"foreach": foreach}) for name in NAMES.split() for foreach in (False, True)),
    ("Adam", {"fused": True}),
    ("Adam", {"amsgrad": True, "lr": torch.tensor(0.01)}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
]
every_optimizer = pytest.mark.parametrize(("name", "keywords"), OPTIMIZERS, ids=str)


def trained(name="Adam", **keywords):
    """A layer that has taken one step, and still has that step's gradients."""
    layer = nn.Linear(3, 3)
    optimizer = getattr(optim, name)(layer.parameters(), **keywords)
    layer(torch.ones(3)).square().sum().backward()
    optimizer.step()
    return layer, optimizer


@pytest.fixture
def calls_seen(monkeypatch):
    seen, look_up = [], mode._known_op
    monkeypatch.setattr(mode, "_known_op", lambda f: seen.append(f.__name__) or look_up(f))
    return seen


@every_optimizer
@pytest.mark.parametrize("deep", [False, True])
def test_a_healthy_step_gives_the_same_bits_outside_the_mode(name, keywords, deep, calls_seen):
    def program():
        layer, optimizer = trained(name, **keywords)
        calls_seen.clear()
        for _ in range(3):
            optimizer.zero_grad()
            loss = layer(torch.randn(3)).square().sum()
            loss.backward()
            clip_grad_norm_(layer.parameters(), 0.1)
            optimizer.step()
        return list(layer.parameters())

    plain = outcome(program)
    result, report = checked(program, deep=deep)
    assert_identical(result, plain)
    assert not report.findings
    assert calls_seen.count("linear") == 3
    assert [each for each in calls_seen if each.endswith("_") and not each.endswith("__")] == []


@pytest.mark.slow
@every_optimizer
def test_a_step_before_the_backward_is_blamed(name, keywords):
    def program():
        layer, optimizer = trained(name, **keywords)
        loss = layer(torch.ones(3, requires_grad=True)).sum()
        optimizer.step()  # too early
        loss.backward()

    assert labelled(checked(program)[1], "write") == ["optimizer.step()  # too early"]


@pytest.mark.parametrize("keywords", [{}, {"fused": True}], ids=str)
def test_a_late_step_on_a_weight_that_was_saved_while_frozen_is_blamed(keywords):
    def program():
        layer, optimizer = trained(**keywords)
        optimizer.step()
        layer.requires_grad_(False)
        loss = (torch.ones(3, requires_grad=True) * layer.bias).sum()
        layer.requires_grad_(True)
        optimizer.step()  # too early
        loss.backward()

    assert labelled(checked(program)[1], "write") == ["optimizer.step()  # too early"]


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, level, held):
        ctx.held = held[0]
        return level * ctx.held

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.held, None


HELD = {
    "detached": lambda bias, state: bias.detach(),
    "data": lambda bias, state: bias.data,
    "a view": lambda bias, state: bias.detach()[:],
    "gradient": lambda bias, state: bias.grad,
    "momentum": lambda bias, state: state["momentum_buffer"],
}


@pytest.mark.parametrize("held", HELD)
@pytest.mark.parametrize("use", [torch.mul, lambda x, held: KeepsOnContext.apply(x, [held])])
def test_a_step_over_any_tensor_that_a_graph_holds_is_blamed(held, use):
    def program():
        # Nesterov's foreach path writes to the gradients too.
        layer, optimizer = trained("SGD", lr=0.1, momentum=0.9, nesterov=True, foreach=True)
        level = torch.ones(3, requires_grad=True)
        loss = use(level, HELD[held](layer.bias, optimizer.state[layer.bias])).sum()
        optimizer.step()  # too early
        loss.backward()

    assert labelled(checked(program)[1], "write") == ["optimizer.step()  # too early"]


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_a_gradient_that_a_graph_saved_is_blamed(foreach):
    def program():
        layer, _ = trained()
        penalty = (torch.ones(3, requires_grad=True) * layer.bias.grad).sum()
        clip_grad_norm_(layer.parameters(), 1e-3, foreach=foreach)
        penalty.backward()

    expected = ["clip_grad_norm_(layer.parameters(), 1e-3, foreach=foreach)"]
    assert labelled(checked(program)[1], "write") == expected


def test_a_step_that_pytorch_refuses_is_explained():
    def program():
        weight = nn.Parameter(torch.empty_strided((3,), (0,)).fill_(1))
        weight.grad = torch.ones(3)
        optim.SGD([weight], 0.1).step()

    result, report = checked(program)
    assert result == outcome(program)
    assert [finding.kind for finding in report.errors] == ["view-write"]


def test_a_step_over_state_from_inference_mode_is_explained():
    def program():
        weight = nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        optimizer = optim.SGD([weight], 0.1, momentum=0.9)
        with torch.inference_mode():
            optimizer.step()
        optimizer.step()  # refused

    result, report = checked(program)
    assert result == outcome(program)
    assert labelled(report, "write") == ["optimizer.step()  # refused"]


def test_an_error_in_a_step_keeps_its_traceback_and_the_check_goes_on():
    def frames_of_a_failing_step():
        layer, optimizer = trained()
        optimizer.state[layer.bias]["exp_avg"] = torch.ones(7)
        with pytest.raises(RuntimeError, match="size") as raised:
            optimizer.step()
        return [frame.name for frame in traceback.extract_tb(raised.tb)]

    plain = frames_of_a_failing_step()
    with inplace_magic.check():
        modes = mode_stack()
        assert frames_of_a_failing_step() == plain
        assert mode_stack() == modes != []


def test_a_mode_of_the_users_still_sees_the_step():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    seen, optimizer = [], trained()[1]
    with Spy():
        optimizer.step()
    plain, seen = seen, []
    with Spy(), inplace_magic.check():
        optimizer.step()
    assert "addcdiv_" in plain
    assert seen == plain


def test_a_compiled_step_gives_the_same_bits_from_as_many_graphs():
    # Dynamo notes for good what `torch.overrides.has_torch_function` is at its first compile. If
    # that was in a check, and the replacement does not pass for the builtin, Adam's step gets a
    # graph break and takes another formula. `test_compilers.py` has that order.
    def program():
        torch.compiler.reset()
        layer, optimizer = trained()
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph

        step = torch.compile(optimizer.step, backend=backend)
        step(), step()
        return [torch.tensor(len(graphs)), *layer.parameters()]

    plain = outcome(program)
    assert plain[0] > 0
    assert_identical(checked(program)[0], plain)


def offloaded(layer, batch):
    with torch.autograd.graph.save_on_cpu():
        return layer(batch)


FORWARDS = [
    lambda layer, batch: layer(batch),
    lambda layer, batch: batch * layer.bias.data,
    lambda layer, batch: batch + layer.bias,
    lambda layer, batch: batch * layer.bias,
    lambda layer, batch: checkpoint(layer, batch, use_reentrant=True),
    lambda layer, batch: checkpoint(layer, batch, use_reentrant=False),
    lambda layer, batch: KeepsOnContext.apply(batch, [layer.bias]),
    offloaded,
]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*FORWARDS, *["step", "backward"] * 3, "clip", "zero"]), max_size=9),
    st.sampled_from(OPTIMIZERS),
    st.sampled_from([{}, {"deep": True}, {"keep_going": True}]),
)
def test_the_findings_are_those_of_a_step_inside_the_mode(actions, kind, options):
    def program():
        (layer, optimizer), losses = trained(kind[0], **kind[1]), []
        for action in [*actions, "backward"]:
            if callable(action):
                losses.append(action(layer, torch.randn(3, requires_grad=True)).square().sum())
            elif action == "step":
                optimizer.step()
            elif action == "clip":
                clip_grad_norm_(layer.parameters(), 0.1)
            elif action == "zero":
                optimizer.zero_grad()
            elif losses:
                losses.pop(0).backward()
        return list(layer.parameters())

    def run():
        result, report = checked(program, **options)
        return result, [(f.kind, f.severity, f.count, f.message) for f in report.findings]

    result, findings = run()
    with mock.patch.object(harmless, "can_be_updated", return_value=False):
        expected_result, expected_findings = run()
    assert_identical(result, expected_result)
    assert findings == expected_findings
