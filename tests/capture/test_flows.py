"""Which parameters each backward reaches, and which backwards feed each step."""

import logging
import warnings
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.checkpoint import checkpoint

import inplace_magic
from inplace_magic.capture.monitor import current_monitor
from tests.capture.helpers import compiled

GEN, DISC = {"gen.weight"}, {"disc.weight"}


def networks():
    torch.manual_seed(0)
    found = {"torch": torch, "nn": nn, "checkpoint": checkpoint, "x": torch.randn(4, 2)}
    for name in ("gen", "disc", "aux"):
        found[name] = nn.Linear(2, 2, bias=False)
        found[f"opt_{name}"] = torch.optim.SGD(found[name].parameters(), lr=0.01)
    return found


def run(*body, times=5):
    """The flows of a loop with this body, by line. The body's first line is line 1."""
    lines = [f"for i in range({times}):", *(f"    {line}" for line in body)]
    with inplace_magic.check() as watcher:
        exec(compiled(lines), networks())
    return by_line(watcher.report, offset=1)


def by_line(report, offset=0):
    flows = report.flows
    reaches = {each.line - offset: set(each.parameters) for each in flows.backwards}
    uses = {
        step.line - offset: {flows.backwards[index].line - offset for index in step.backwards}
        for step in flows.steps
    }
    return reaches, uses


def gan(clear_disc):
    return run(
        clear_disc,
        "disc(gen(x).detach()).sum().backward()",
        "opt_disc.step()",
        "opt_gen.zero_grad()",
        "disc(gen(x)).sum().backward()",
        "opt_gen.step()",
    )


def test_a_backward_has_one_call_stack_whether_or_not_a_detached_value_is_alive():
    """`--verify` counts a line's stacks, and takes a second one for another caller."""
    lines = [
        "for i in range(6):",
        "    x = gen(x.detach() if i % 2 else torch.ones(4, 2)).tanh()",
        "    kept = x.detach() if i % 2 else None",
        "    opt_gen.zero_grad()",
        "    x.sum().backward()",
        "    opt_gen.step()",
    ]
    with inplace_magic.check():
        exec(compiled(lines), networks())
        flows = current_monitor().ledger.flows(since=0)
    assert len(flows.backwards) == 1


@pytest.mark.parametrize("to_none", [True, False])
def test_each_step_of_a_gan_uses_its_own_backward(to_none):
    reaches, uses = gan(f"opt_disc.zero_grad(set_to_none={to_none})")
    assert reaches == {2: DISC, 5: DISC | GEN}
    assert uses == {3: {2}, 6: {5}}


def test_without_zero_grad_a_step_uses_the_other_loss_too():
    assert gan("pass")[1] == {3: {2, 5}, 6: {5}}


@pytest.mark.parametrize("every", [2, 50, 200])
def test_gradients_that_are_accumulated_feed_the_step(every):
    reaches, uses = run(
        "gen(x).sum().backward()",
        f"if i % {every} == {every - 1}: opt_gen.step(); opt_gen.zero_grad()",
        times=2 * every,
    )
    assert (reaches, uses) == ({1: GEN}, {2: {1}})


def test_clipping_is_no_clearing():
    _, uses = run(
        "gen(x).sum().backward()",
        "nn.utils.clip_grad_norm_(gen.parameters(), 0.01)",
        "gen(x).mean().backward()",
        "opt_gen.step(); opt_gen.zero_grad()",
    )
    assert uses == {4: {1, 3}}


@pytest.mark.parametrize("to_none", [True, False])
def test_a_gradient_that_is_cleared_just_before_the_step_does_not_feed_it(to_none):
    _, uses = run(
        "gen(x).sum().backward()", f"opt_gen.zero_grad(set_to_none={to_none})", "opt_gen.step()"
    )
    assert uses == {3: set()}


def test_inputs_limits_what_a_backward_reaches():
    reaches, _ = run("disc(gen(x)).sum().backward(inputs=list(gen.parameters()))")
    assert reaches == {1: GEN}


def test_autograd_grad_feeds_no_step():
    assert run("torch.autograd.grad(gen(x).sum(), gen.weight)", "opt_gen.step()") == (
        {},
        {2: set()},
    )


def test_the_backward_in_a_closure_feeds_its_step():
    reaches, uses = run(
        "if i == 0: lbfgs = torch.optim.LBFGS(gen.parameters(), max_iter=4)",
        "def closure():",
        "    lbfgs.zero_grad()",
        "    loss = (gen(x) - 1).square().mean()",
        "    loss.backward()",
        "    return loss",
        "lbfgs.step(closure)",
    )
    assert (reaches, uses) == ({5: GEN}, {7: {5}})


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_backward_reaches_into_a_checkpoint(reentrant):
    reaches, uses = run(
        f"checkpoint(disc, gen(x), use_reentrant={reentrant}).sum().backward()", "opt_disc.step()"
    )
    assert (reaches, uses) == ({1: GEN | DISC}, {2: {1}})


def test_names_a_model_whose_function_has_returned():
    def train():
        local = nn.Linear(2, 1)
        local(torch.ones(2)).backward()
        torch.optim.SGD(local.parameters()).step()

    with inplace_magic.check() as watcher:
        train()
    (step,) = watcher.report.flows.steps
    assert step.parameters == ("local.bias", "local.weight") and step.backwards == (0,)


@pytest.mark.slow
def test_under_lightning_the_lines_are_the_users():
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.net = nn.Linear(2, 1, bias=False)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(self.net(batch).sum())
            self.optimizers().step()

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    model = Manual()
    with warnings.catch_warnings(action="ignore"), inplace_magic.check() as watcher:
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 2)))
    first = Manual.training_step.__code__.co_firstlineno
    assert by_line(watcher.report, first) == ({2: {"model.net.weight"}}, {3: {2}})


def test_a_nested_check_has_only_the_lines_of_its_own_stretch():
    one, two = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    with inplace_magic.check() as outer:
        one.exp().backward()
        with inplace_magic.check() as inner:
            two.exp().backward()
    assert [each.parameters for each in inner.report.flows.backwards] == [("two",)]
    assert [each.parameters for each in outer.report.flows.backwards] == [("one",), ("two",)]


def test_parameters_can_be_swapped_during_and_after_a_check():
    net = nn.Linear(2, 1)
    with inplace_magic.check():
        net(torch.ones(2)).backward()
        torch.optim.SGD(net.parameters()).step()
        torch.utils.swap_tensors(net.weight, nn.Parameter(torch.zeros(1, 2)))
    torch.utils.swap_tensors(net.bias, nn.Parameter(torch.zeros(1)))
    assert net(torch.ones(2)).item() == 0


def test_no_step_hook_is_left_behind_after_an_exception():
    before = dict(_global_optimizer_post_hooks)
    with pytest.raises(ZeroDivisionError), inplace_magic.check(), inplace_magic.check():
        raise ZeroDivisionError
    assert dict(_global_optimizer_post_hooks) == before


names = st.sampled_from(["gen", "disc", "aux"])
chains = st.lists(names, min_size=1, max_size=3, unique=True)
statements = st.one_of(
    st.tuples(st.just("backward"), chains, st.booleans()),
    st.tuples(st.just("step"), names, st.none()),
    st.tuples(st.just("zero"), names, st.booleans()),
)


def code_of(kind, subject, option):
    if kind == "step":
        return f"opt_{subject}.step()"
    if kind == "zero":
        return f"opt_{subject}.zero_grad(set_to_none={option})"
    result = "x"
    for name in subject:
        result = f"{name}({result}).tanh()"
    inputs = f"inputs=[{subject[0]}.weight]" if option else ""
    return f"{result}.sum().backward({inputs})"


def simulated(program, times):
    """The flows, by keeping for each network the set of lines that are in its gradient."""
    reaches, uses, gradients = {}, {}, defaultdict(set)
    for _ in range(times):
        for line, (kind, subject, option) in enumerate(program, 1):
            if kind == "backward":
                reached = subject[:1] if option else subject
                reaches[line] = {f"{name}.weight" for name in reached}
                for name in reached:
                    gradients[name].add(line)
            elif kind == "step":
                uses.setdefault(line, set()).update(gradients[subject])
            else:
                gradients[subject].clear()
    return reaches, uses


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(statements, min_size=1, max_size=9))
def test_the_flows_of_a_generated_loop_are_those_of_a_simulation(program):
    assert run(*(code_of(*each) for each in program)) == simulated(program, times=5)
