"""What differs on an accelerator, as far as a CPU can show it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from inplace_magic.capture.saved import values
from tests.capture.helpers import checked, labelled

WAITING_FOR_THE_DEVICE = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero"}


def test_a_gradient_penalty_has_the_line_that_saved_for_it():
    """With `tests.device_thread`, its nodes have another thread's numbers."""

    def program():
        for _ in range(500):
            torch.ones(1, requires_grad=True).neg()
        critic = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
        rows = torch.randn(3, 2, requires_grad=True)
        (slope,) = torch.autograd.grad(critic(rows).sum(), rows, create_graph=True)
        critic[0].weight.data.mul_(2)
        slope.square().sum().backward()

    _, report = checked(program)
    assert any("create_graph=True" in line for line in labelled(report, "saved"))


@pytest.mark.parametrize("keep_going", [False, True])
def test_weights_that_are_saved_with_their_flat_buffer_give_one_finding(keep_going):
    def with_both_saved():
        flat, rows = torch.randn(2, 3), torch.randn(3, requires_grad=True)
        weight = nn.Parameter(torch.empty(0))
        weight.data = flat[0]  # as `flatten_parameters` does for cuDNN
        loss = torch.lerp(rows, weight, flat[0].requires_grad_()).sum()
        with torch.no_grad():
            weight.add_(1)
        loss.backward()

    _, report = checked(with_both_saved, keep_going=keep_going)
    assert [finding.kind for finding in report.findings] == ["saved-mutated"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_check_reads_no_value_between_the_17th_step_and_the_32nd(set_to_none, monkeypatch):
    monkeypatch.setattr(values, "is_free_to_read", lambda tensor: False)

    def program():
        model = nn.Sequential(
            nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Linear(3, 3)
        )
        idle, dead, late = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        held = [weight for net in (model, idle, dead, late) for weight in net.parameters()]
        optimizer = torch.optim.SGD(held, lr=0.1, momentum=0.9)

        def train(steps):
            for step in steps:
                optimizer.zero_grad(set_to_none=set_to_none)
                with torch.autocast("cpu"):
                    out = model(torch.randn(4, 3))
                    out += 0 * dead(out.clone()) + (step > 20) * late(out.clone())
                out.float().square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for steps in (range(17), range(17, 31)):
                with torch.profiler.record_function(f"from {steps.start}"):
                    train(steps)
        (later,) = (event.time_range for event in profile.events() if event.name == "from 17")
        events = (x for x in profile.events() if later.start < x.time_range.start < later.end)
        return sorted(event.name for event in events if event.name in WAITING_FOR_THE_DEVICE)

    waits, report = checked(program)
    assert waits == program()
    states = {row.name: row.state for row in report.learning}
    assert states == {"model": "learns", "late": "learns", "dead": "zero", "idle": "not-called"}


def test_a_gradient_is_seen_to_be_zeroed_where_it_cannot_be_read(monkeypatch):
    monkeypatch.setattr(values, "is_free_to_read", lambda tensor: False)

    def program():
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.sin().sum().backward()
        optimizer.zero_grad(set_to_none=False)
        weight.cos().sum().backward()
        optimizer.step()

    (step,) = checked(program)[1].flows.steps
    assert step.backwards == (1,)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="no device can be defined in Python")
def test_the_quick_capture_tests_pass_with_backward_on_a_devices_thread():
    names = "accelerators flows hidden_calls silent threads unsaved writes"
    files = [f"tests/capture/test_{name}.py" for name in names.split()]
    command = [sys.executable, "-m", "pytest", "-p", "tests.device_thread", "-qm", "not slow"]
    root = Path(__file__).parents[2]
    done = subprocess.run([*command, *files], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
