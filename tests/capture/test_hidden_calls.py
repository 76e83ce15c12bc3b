"""Saves and writes that no function mode sees by itself."""

import pytest
import torch
from torch import nn

from tests.capture.helpers import (
    assert_unchanged_and_quiet,
    checked,
    labelled,
    outcome,
    start_hooks,
)
from tests.versions import needs_open_slots, needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
EVERY_START = pytest.mark.parametrize(
    ("hooked", "options"), [(False, {}), (True, {}), (False, {"deep": True})]
)


@EVERY_START
def test_a_tensor_that_is_saved_under_vmap_is_watched(hooked, options):
    def program():
        rows, scale = torch.randn(3, 4, requires_grad=True), torch.ones(4)
        if hooked:
            start_hooks()
        for _ in range(6):  # more than it takes for a line to become familiar
            loss = torch.vmap(lambda row: row * scale)(rows).sum()
        scale.data.mul_(2)
        loss.backward()

    _, report = checked(program, **options)
    assert labelled(report, "write") == ["scale.data.mul_(2)"]
    assert labelled(report, "saved") == ["loss = torch.vmap(lambda row: row * scale)(rows).sum()"]
    assert report.errors[0].gradient_error == pytest.approx(1)


@EVERY_START
@pytest.mark.parametrize("inside", [False, True])
@needs_torchscript
def test_a_graph_is_followed_through_torchscript(hooked, options, inside):
    multiply = torch.jit.trace(torch.mul, (torch.ones(4), torch.ones(4)))

    def program():
        weight, scale = torch.randn(4, requires_grad=True), torch.ones(4)
        if hooked:
            start_hooks()
        if inside:
            result = multiply(weight, scale)
        else:
            result = multiply(weight * scale, torch.ones(4))
        scale.data.mul_(2)
        result.sum().backward()

    _, report = checked(program, **options)
    assert labelled(report, "write") == ["scale.data.mul_(2)"]
    (saved,) = labelled(report, "saved")
    assert saved.startswith("result = multiply(weight, scale)" if inside else "result = multiply")


@needs_torchscript
def test_a_scripted_module_trains_as_it_does_unchecked():
    def program():
        model = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(2, 3)).sum().backward()
            optimizer.step()
        return list(model.parameters())

    assert_unchanged_and_quiet(program)
    assert_unchanged_and_quiet(program, deep=True)


@EVERY_START
def test_assigning_the_imaginary_part_is_a_write(hooked, options):
    def program():
        if hooked:
            start_hooks()
        wave = torch.randn(3, dtype=torch.cfloat, requires_grad=True).exp()
        wave.imag = torch.zeros(3)
        wave.abs().sum().backward()

    result, report = checked(program, **options)
    assert result.startswith("RuntimeError: one of the variables")
    assert labelled(report, "write") == ["wave.imag = torch.zeros(3)"]


def test_other_assignments_to_a_tensor_work_and_fail_as_they_do_unchecked():
    def healthy():
        weight = torch.randn(3, dtype=torch.cfloat, requires_grad=True)
        wave = weight * 2
        wave.label = "mine"
        wave.real = wave.real.detach() * 3
        wave.abs().sum().backward()
        return weight.grad, len(wave.label)

    def failing():
        torch.ones(2).imag = 0

    assert_unchanged_and_quiet(healthy)
    assert checked(failing)[0] == outcome(failing) is not None


@needs_open_slots
@pytest.mark.parametrize(("pack", "errors"), [(torch.clone, 0), (torch.detach, 1)])
def test_a_slot_takes_the_users_hooks_after_ours(pack, errors):
    def program():
        weight = torch.randn(3, requires_grad=True)
        start_hooks()
        hidden = weight * 2
        result = hidden.sin()
        result.grad_fn._raw_saved_self.register_hooks(pack, lambda packed: packed)
        hidden.detach().add_(1)
        result.sum().backward()
        return weight.grad

    result, report = checked(program)
    assert torch.equal(result, outcome(program))
    assert labelled(report, "write") == ["hidden.detach().add_(1)"] * errors


def test_a_transforms_refusal_names_the_write():
    def program():
        total = torch.zeros(3)

        def energy(position):
            total.add_(position)
            return total.sum()

        torch.func.grad(energy)(torch.ones(3))

    result, report = checked(program)
    assert result == outcome(program)
    assert labelled(report, "write") == ["total.add_(position)"]
    assert report.errors[0].message.startswith("`total` comes from outside a `torch.func`")


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.vmap])
def test_both_ways_that_are_advised_for_batchnorm_under_a_transform_work(transform):
    model, batch = nn.Sequential(nn.BatchNorm1d(3)), torch.randn(2, 3, 3)
    _, report = checked(lambda: transform(model)(batch))
    (finding,) = report.errors
    assert "`.eval()`" in finding.advice
    assert "replace_all_batch_norm_modules_(model)" in finding.advice
    assert transform(model.eval())(batch).isfinite().all()
    torch.func.replace_all_batch_norm_modules_(model.train())
    assert transform(model)(batch).isfinite().all()


@pytest.mark.parametrize(
    ("hooked", "options"),
    [pytest.param(False, {}, marks=needs_open_slots), (True, {}), (False, {"deep": True})],
)
@pytest.mark.parametrize("times", [1, 3])
def test_a_backward_that_adds_to_a_saved_grad_is_the_write(hooked, options, times):
    def program():
        weight, rate = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        if hooked:
            start_hooks()
        weight.sum().backward()
        step = rate * weight.grad
        for _ in range(times):
            weight.exp().sum().backward()
        step.sum().backward()

    _, report = checked(program, **options)
    assert labelled(report, "write") == ["weight.exp().sum().backward()"]
    assert not any("not seen" in note for note in report.errors[0].notes)


def test_no_backward_is_blamed_where_it_is_not_known_which_added_to_the_grad():
    def program():
        weight, rate = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        weight.sum().backward()
        step = rate * weight.grad
        weight.exp().sum().backward()
        rate.exp().sum().backward()
        step.sum().backward()

    _, report = checked(program)
    assert (len(report.errors), labelled(report, "write")) == (1, [])


def test_a_write_under_vmap_gets_its_line():
    def shifted(row):
        result = row.exp()
        result += 1
        return result

    rows = torch.ones(2, 3, requires_grad=True)
    _, report = checked(lambda: torch.vmap(shifted)(rows).sum().backward())
    assert labelled(report, "write") == ["result += 1"]
