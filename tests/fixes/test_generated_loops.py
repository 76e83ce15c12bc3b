"""Random training loops with two or three networks. Plain PyTorch alone judges each edit."""

import contextlib
import itertools
import textwrap
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import inplace_magic
from inplace_magic.render.diff import apply_edits
from tests.capture.helpers import compiled

pytestmark = pytest.mark.slow

MOST_ROUNDS = 5
NETWORKS = [
    "nn.Linear(2, 2)",
    "nn.Sequential(nn.Linear(2, 2), nn.Tanh())",
    "nn.Sequential(nn.Linear(2, 3), nn.Sigmoid(), nn.Linear(3, 2))",
]
LOSSES = ["(y{0} - x).square().mean()", "y{0}.exp().sum()", "F.mse_loss(y{0}, y{1})"]


@st.composite
def forwards(draw, count):
    """The lines before the loop, and those in it. Each network takes an earlier one's result."""
    before, inside = [], []
    first = draw(st.sampled_from(["plain", "plain", "computed once", "carried", "carried late"]))
    if first == "computed once":
        before.append("y0 = net0(data[0])")
    elif first == "plain":
        inside.append("y0 = net0(x)")
    else:
        before.append("state = torch.zeros(4, 2)")
        inside.append("y0 = net0(x + state)")
    for index in range(1, count):
        taken = draw(st.sampled_from(["y{}", "y{}", "y{}.tanh()", "x"]))
        inside.append(f"y{index} = net{index}({taken.format(draw(st.integers(0, index - 1)))})")
    if first.startswith("carried"):
        inside.append(f"state = y{0 if first == 'carried' else count - 1}")
    return before, inside


@st.composite
def loops(draw):
    count = draw(st.integers(2, 3))
    before, body = draw(forwards(count))
    for index in range(count):
        before.insert(index * 2, f"net{index} = {draw(st.sampled_from(NETWORKS))}")
        before.insert(index * 2 + 1, f"opt{index} = SGD(net{index}.parameters(), lr=0.1)")
    losses_first, clears_first, steps_last = (draw(st.integers(0, 2)) == 0 for _ in range(3))
    blocks, end = [], []
    for index in draw(st.permutations(range(count))):
        ends = draw(st.integers(index, count - 1)), draw(st.integers(0, count - 1))
        loss = draw(st.sampled_from(LOSSES)).format(*ends)
        (body if losses_first else blocks).append(f"loss{index} = scale[{index}] * {loss}")
        (body if clears_first else blocks).append(f"opt{index}.zero_grad()")
        blocks.append(f"loss{index}.backward({draw(st.sampled_from(['', 'retain_graph=True']))})")
        (end if steps_last else blocks).append(f"opt{index}.step()")
    iteration = textwrap.indent("\n".join([*body, *blocks, *end]), "    ")
    program = "\n".join([*before, "for x in data:", iteration])
    if draw(st.booleans()):
        program = f"def main():\n{textwrap.indent(program, '    ')}\nmain()"
    return program + "\n"


def run(text, optimizer=torch.optim.SGD, scale=(1, 1, 1)):
    torch.manual_seed(0)
    scope = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "SGD": optimizer}
    exec(compiled(text.splitlines()), scope | {"data": torch.randn(3, 4, 2), "scale": scale})


def sources_of_gradients(text):
    """Each (optimizer, parameter, loss) such that a step took in that loss's gradient.

    One loss at a time is scaled by NaN, which shows in every gradient that it adds to.
    """
    found = set()
    for loss in range(3):
        numbers = itertools.count()

        class Recorder(torch.optim.SGD):
            def __init__(self, parameters, lr, loss=loss, numbers=numbers):
                super().__init__(parameters, lr)
                self.number, self.loss = next(numbers), loss

            @torch.no_grad()
            def step(self):
                for position, parameter in enumerate(self.param_groups[0]["params"]):
                    if parameter.grad is not None:
                        if parameter.grad.isnan().any():
                            found.add((self.number, position, self.loss))
                        parameter.add_(0.01)

        run(text, Recorder, [float("nan") if each == loss else 1 for each in range(3)])
    return found


@contextlib.contextmanager
def forgiving():
    """Lets a broken loop run as it is written: no graph is freed, and no saved tensor changes."""
    backward = torch.Tensor.backward
    with (
        mock.patch.object(torch.Tensor, "backward", lambda loss, **_: backward(loss, None, True)),
        torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone),
    ):
        yield


def edits_for(text):
    """None for a program with no error."""
    watcher = inplace_magic.check()
    with contextlib.suppress(RuntimeError), watcher:
        run(text)
    errors = watcher.report.errors
    return [fix for error in errors for fix in error.fixes if fix.edits] if errors else None


def finished(text):
    """A loop can have several faults, and each check shows the first. None if one has no edit."""
    for _ in range(MOST_ROUNDS):
        fixes = edits_for(text)
        if not fixes:
            return text if fixes is None else None
        text = apply_edits(text, fixes[0].edits)
    raise AssertionError(f"the edits lead nowhere:\n{text}")


def test_after_each_edit_the_loop_runs_no_parameter_is_starved_and_no_step_gains_a_loss():
    repaired, unfinished = [], []

    @settings(
        max_examples=120,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.filter_too_much, HealthCheck.too_slow],
    )
    @given(loops())
    def check(text):
        fixes = edits_for(text)
        assume(fixes)
        with forgiving():
            written = sources_of_gradients(text)
        for fix in fixes:
            edited = finished(apply_edits(text, fix.edits))
            if edited is None:
                unfinished.append(text)
                continue
            learned = sources_of_gradients(edited)
            story = f"{text}\n{fix.title}\n\n{edited}"
            assert learned <= written, story
            assert {each[:2] for each in learned} == {each[:2] for each in written}, story
            repaired.append(fix.title)

    check()
    assert len(repaired) > 100 and len(repaired) > 4 * len(unfinished)  # or no edits would pass
