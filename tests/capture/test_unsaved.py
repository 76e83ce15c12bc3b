"""Writes that mislead backward although no op saved the tensor. Plain PyTorch is the judge."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.capture.helpers import (
    assert_identical,
    assert_unchanged_and_quiet,
    checked,
    labelled,
    outcome,
)


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, in_place):
        ctx.in_place = in_place
        return tensor / 2

    @staticmethod
    def backward(ctx, gradient):
        if ctx.in_place and 0 not in gradient.stride():
            gradient.mul_(0.5)
            return gradient, None
        return gradient * 0.5, None


def hooked(tensor, in_place):
    def halve(gradient):
        gradient = gradient.contiguous()
        if in_place and 0 not in gradient.stride():
            gradient.mul_(0.5)
            return gradient
        return gradient * 0.5

    result = tensor.sin()
    result.register_hook(halve)
    return result


STEPS = {
    "add": lambda a, b, _: a + b,
    "sub": lambda a, b, _: a.sub(b, alpha=0.3),  # so that no two errors cancel
    "mul": lambda a, b, _: a * b,
    "broadcast": lambda a, b, _: a + b[0],
    "transpose": lambda a, b, _: a.t(),
    "clone": lambda a, b, _: a.clone(),
    "cat": lambda a, b, _: torch.cat([a[:1], b[1:]]),
    "sin": lambda a, b, _: a.sin(),
    "custom": lambda a, b, in_place: Halving.apply(a, in_place),
    "hook": lambda a, b, in_place: hooked(a, in_place),
}
PLACES = st.integers(1, 3)


def gradients(steps, use_grad, in_place):
    leaves = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    values = list(leaves)
    for name, first, second in steps:
        values.append(STEPS[name](values[-first], values[-second], in_place))
    loss = ((values[-1] + values[-2]) * torch.randn(2, 2)).sum()
    if use_grad:
        return torch.autograd.grad(loss, leaves, materialize_grads=True)
    loss.backward()
    return [each.grad for each in leaves if each.grad is not None]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from([*STEPS, "add", "custom"]), PLACES, PLACES),
        min_size=1,
        max_size=5,
    ),
    st.booleans(),
)
def test_a_write_to_a_gradient_is_reported_exactly_when_it_changes_a_result(steps, use_grad):
    true = outcome(lambda: gradients(steps, use_grad, False))
    plain = outcome(lambda: gradients(steps, use_grad, True))
    result, report = checked(lambda: gradients(steps, use_grad, True))
    assert_identical(result, plain)
    is_wrong = not all(map(torch.allclose, true, plain))
    assert bool(report.errors) == is_wrong, str(report)


def test_a_shared_gradient_gets_its_lines_its_size_and_an_edit_that_works(
    check_cell, run_cell, shell
):
    body = """
        class Triple(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 3

            @staticmethod
            def backward(ctx, dy):
                flat = dy.view(-1)
                flat *= 3
                return dy

        x = torch.ones(2, requires_grad=True)
        h = x * 1
        y = h + Triple.apply(h)
        (y * 1).square().sum().backward()
    """
    report = check_cell(body)
    (finding,) = report.errors
    assert shell.user_ns["x"].grad.tolist() == [48, 48]
    assert labelled(report, "write") == ["flat *= 3"]
    assert labelled(report, "made") == ["y = h + Triple.apply(h)"]
    assert finding.gradient_error == pytest.approx(2)
    assert finding.message.startswith("`dy` was overwritten during backward")
    (edit,) = finding.fixes[0].edits
    lines = report.sources[edit.source].text.split("\n")
    lines[edit.line - 1 : edit.end_line] = [edit.text]
    assert not check_cell("\n".join(lines[1:])).findings
    assert shell.user_ns["x"].grad.tolist() == [32, 32]


def test_a_hook_that_returns_nothing_gets_no_edit():
    def clip(gradient):
        gradient.clamp_(-0.1, 0.1)

    def program():
        weight = torch.ones(2, requires_grad=True)
        main, side = weight.exp(), weight.sin()
        side.register_hook(clip)
        (main + side).square().sum().backward()

    _, report = checked(program)
    assert labelled(report, "write") == ["gradient.clamp_(-0.1, 0.1)"]
    assert not report.errors[0].fixes


def test_hooks_that_clip_each_parameters_gradient_in_place_are_healthy():
    def program():
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3))
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp_(-0.1, 0.1))
        for _ in range(10):
            batch = torch.randn(4, 3)
            (batch + model(batch)).square().sum().backward()
        return [each.grad for each in model.parameters()]

    assert_unchanged_and_quiet(program)


def test_a_gradient_that_is_put_back_has_done_no_harm():
    def borrow(gradient):
        gradient.neg_()
        result = gradient * -1
        gradient.neg_()
        return result

    def program():
        weight = torch.ones(2, requires_grad=True)
        main, side = weight.exp(), weight.sin()
        side.register_hook(borrow)
        (main + side).square().sum().backward()
        return weight.grad

    assert_unchanged_and_quiet(program)


def by_optimizer(model, rate):
    return torch.optim.Adam(model.parameters(), lr=rate).step


def through_data(model, rate):
    def update():
        for parameter in model.parameters():
            parameter.data -= rate * parameter.grad

    return update


def train(updater, *, around_loop, around_step=False, cache=True, rate=0.1):
    model = nn.Linear(3, 2)
    update = updater(model, rate)
    batch = torch.randn(4, 3)

    def step():
        model.zero_grad()
        with torch.autocast("cpu", cache_enabled=cache):
            loss = model(batch).float().square().mean()
        loss.backward()
        update()

    def steps():
        for _ in range(3):
            torch.autocast("cpu", cache_enabled=cache)(step)() if around_step else step()

    torch.autocast("cpu", cache_enabled=cache)(steps)() if around_loop else steps()
    return list(model.parameters())


@pytest.mark.parametrize("updater", [by_optimizer, through_data])
@pytest.mark.parametrize(
    "keywords",
    [
        {"around_loop": True},
        {"around_loop": True, "cache": False},
        {"around_loop": True, "rate": 0},
        {"around_loop": False, "around_step": True},
    ],
)
def test_an_update_under_autocast_is_reported_exactly_when_it_changes_training(updater, keywords):
    true = outcome(lambda: train(updater, around_loop=False, rate=keywords.get("rate", 0.1)))
    plain = outcome(lambda: train(updater, **keywords))
    result, report = checked(lambda: train(updater, **keywords))
    assert_identical(result, plain)
    assert len(report.errors) == (not all(map(torch.equal, true, plain)))
    if report.errors:
        assert labelled(report, "write")[0] in (
            "update()",
            "parameter.data -= rate * parameter.grad",
        )
        assert report.errors[0].message.startswith("`model.")
        assert report.errors[0].count == 2


def test_the_users_own_copy_of_a_weight_is_no_stale_cast():
    def program():
        weight = torch.randn(3, 3, requires_grad=True)
        with torch.autocast("cpu"):
            old = weight.bfloat16()
            with torch.no_grad():
                weight += 1
            (old @ torch.ones(3, 3)).sum().backward()
        return weight.grad

    assert_unchanged_and_quiet(program)


class DoubleFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, marks):
        if marks:
            ctx.mark_dirty(tensor)
        tensor[0] *= 2
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return torch.cat([gradient[:1] * 2, gradient[1:]]), None


@pytest.mark.parametrize("of_a_view", [False, True])
@pytest.mark.parametrize("used", ["input", "result", "unchanged part", "before"])
def test_an_unmarked_write_is_reported_exactly_when_marking_changes_the_gradient(used, of_a_view):
    def program(marks):
        weight = torch.randn(3, requires_grad=True)
        hidden = weight + 1
        loss = hidden.sum()
        result = DoubleFirst.apply(hidden[:2] if of_a_view else hidden, marks)
        parts = {"input": hidden, "result": result, "unchanged part": hidden[1:], "before": loss}
        (loss + parts[used].sum()).backward()
        return weight.grad

    true = outcome(lambda: program(True))
    assert_unchanged_and_quiet(lambda: program(True))
    result, report = checked(lambda: program(False))
    assert_identical(result, outcome(lambda: program(False)))
    assert torch.equal(result, true) == (used != "input")
    assert labelled(report, "write") == ["tensor[0] *= 2"] * (used == "input")


def test_a_change_that_the_other_branch_drops_does_no_harm():
    def program():
        hidden = torch.randn(6, requires_grad=True).relu()
        side = hidden * 2
        side.register_hook(lambda gradient: gradient.masked_fill_(hidden == 0, 0))
        ((hidden + side) * torch.randn(6)).sum().backward()

    assert not checked(program)[1].findings


def test_a_hook_that_works_on_its_own_clone_is_healthy():
    def halve(gradient):
        gradient = gradient.clone()
        flat = gradient.view(-1)
        flat[0].mul_(0.5)
        return gradient

    def program():
        weight = torch.ones(2, 2, requires_grad=True)
        main, side = weight.exp(), weight.sin()
        side.register_hook(halve)
        (main + side).square().sum().backward()
        return weight.grad

    assert_unchanged_and_quiet(program)


def test_a_gradient_that_autograd_grad_will_return_is_another_holder():
    def program():
        weight = torch.ones(4, requires_grad=True)
        hidden = weight.sin()
        hidden.register_hook(lambda gradient: gradient.mul_(2))
        shifted = hidden.view(2, 2) + 1
        torch.autograd.grad(shifted.square().sum(), [weight, shifted])

    assert checked(program)[1].errors[0].gradient_error == pytest.approx(1)


def test_marking_an_input_is_no_further_write():
    def program():
        DoubleFirst.apply(torch.ones(2, requires_grad=True).exp(), True).sum().backward()

    _, report = checked(program)
    assert set(labelled(report, "write")) == {"tensor[0] *= 2"}
    assert not any("not seen" in note for note in report.errors[0].notes)


def test_a_write_in_a_hooks_exec_leaves_its_namespace():
    def program():
        namespace = {}

        def double(gradient):
            namespace["gradient"] = gradient
            exec("gradient.mul_(2)", namespace)

        hidden = torch.randn(3, requires_grad=True) * 2
        hidden.register_hook(double)
        (hidden * 3).sum().backward()
        return namespace["gradient"]

    assert_unchanged_and_quiet(program)
