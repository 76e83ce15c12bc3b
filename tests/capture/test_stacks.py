"""No false all-clear and no broken program, under mixed precision, compilers and DTensors."""

import pytest
import torch
from torch import nn

import inplace_magic
from tests.capture.helpers import assert_unchanged_and_quiet, checked, labelled


def scaled_step(write):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    with torch.autocast("cpu", torch.float16):
        hidden = write(first(torch.randn(4, 8)), second)
        loss = (hidden.float() - 50).square().mean()
    torch.amp.GradScaler("cpu").scale(loss).backward()
    assert not first.weight.grad.isfinite().all()


def test_a_silent_write_is_found_while_a_scaler_overflows():
    def harmful(scores, layer):
        gate = scores.sigmoid()
        result = layer(gate)
        gate.data.mul_(2)
        return result

    _, report = checked(lambda: scaled_step(harmful))
    assert labelled(report, "write") == ["gate.data.mul_(2)"]


def test_a_harmless_write_stays_harmless_while_a_scaler_overflows():
    def harmless(scores, layer):
        positive = scores.relu()
        positive.data.mul_(2)  # relu's backward needs only the signs
        return layer(positive)

    assert not checked(lambda: scaled_step(harmless))[1].errors


def step_between(critic, forward, given):
    optimizer = torch.optim.AdamW(critic.parameters(), lr=0.1, fused=True)
    forward(given).sum().backward()
    loss = forward(given).sum()
    optimizer.step()
    loss.backward()


@pytest.mark.slow
def test_a_fused_step_is_found_between_the_passes_of_a_compiled_model():
    critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    forward = torch.compile(critic, backend="aot_eager")
    _, report = checked(lambda: step_between(critic, forward, torch.randn(3, 4)))
    assert labelled(report, "write") == ["optimizer.step()"]


@pytest.mark.slow
def test_batch_norm_that_runs_again_does_not_spoil_a_compiled_graph():
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        loss = torch.compile(model, backend="aot_eager")(torch.randn(3, 4)).sum()
        (loss + model(torch.randn(3, 4)).sum()).backward()
        return model[0].weight.grad

    assert_unchanged_and_quiet(program)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"deep": True}, {"keep_going": True}], ids=str)
def test_a_fused_step_is_found_on_dtensors(process_group, options):
    from torch.distributed.tensor import distribute_module, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (1,))
    critic = distribute_module(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), mesh)
    given = distribute_tensor(torch.randn(3, 4), mesh)
    result, report = checked(lambda: step_between(critic, critic, given), **options)
    assert result is None and labelled(report, "write") == ["optimizer.step()"]


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_count_only_where_backward_reads_them(training):
    def program():
        weight, variance = torch.ones(3, requires_grad=True), torch.ones(3)
        given = torch.randn(4, 3), weight, weight, torch.zeros(3), variance, training, 0.1, 1e-5
        result = torch._native_batch_norm_legit(*given)[0]
        variance.data.mul_(9)
        result.square().sum().backward()

    assert labelled(checked(program)[1], "write") == ["variance.data.mul_(9)"] * (not training)


def test_adding_into_a_tensor_without_the_batch_dimension():
    def total(row):
        out = torch.zeros(2)
        out += row
        return out

    _, report = checked(lambda: torch.vmap(total)(torch.ones(3, 2)))
    assert [error.kind for error in report.errors] == ["view-write"]
    assert not checked(lambda: total(torch.ones(3, 2)))[1].errors


@pytest.mark.skipif(
    not hasattr(torch.autograd.function.FunctionCtx, "input_grad_buffers"),
    reason="this torch has no such buffers",
)
@pytest.mark.parametrize("deep", [False, True])
def test_a_backward_may_add_to_its_input_grad_buffers(deep):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, factor):
            ctx.save_for_backward(factor)
            ctx.kept = value.detach()
            return value * factor

        @staticmethod
        def backward(ctx, given):
            buffer, _ = ctx.input_grad_buffers
            gradient = given * ctx.saved_tensors[0]
            if buffer is None:
                return gradient, None
            buffer.add_(gradient)
            return None, None

    def program():
        value = torch.randn(3, requires_grad=True)
        (Scale.apply(value, torch.randn(3)).sum() + value.sin().sum()).backward()
        return value.grad

    assert_unchanged_and_quiet(program, deep=deep)


def test_a_front_ends_own_request_leaves_the_last_report(run_cell, shell):
    run_cell("%autograd_check on")
    run_cell("gate = torch.ones(3, requires_grad=True).sigmoid()\ngate *= 2\ngate.sum().backward()")
    shell.run_cell("names = dir()", store_history=False)
    assert inplace_magic.last_report().errors


@pytest.mark.parametrize("deep", [False, True])
def test_an_unmarked_write_is_found_where_a_custom_function_reads_it(deep):
    class Zero(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.zero_().clone()

        @staticmethod
        def backward(ctx, given):
            return torch.zeros_like(given)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value * 2

        @staticmethod
        def backward(ctx, given):
            getattr(ctx, "input_grad_buffers", None)  # it refuses a node that has a post-hook
            return given * 2

    def program():
        hidden = torch.ones(3, requires_grad=True) + 1
        (Zero.apply(hidden) + Double.apply(hidden)).sum().backward()

    _, report = checked(program, deep=deep)
    assert labelled(report, "write") == ["return value.zero_().clone()"]
