"""Each edit of a training loop must train the weights that a repair written out here trains."""

import textwrap
from typing import NamedTuple

import pytest

from tests.fixes.bench import applied, assert_same, cells_of, run_plain

NETWORKS = """\
first = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
second = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
lstm = nn.LSTMCell(3, 3)
opt1 = torch.optim.SGD(first.parameters(), lr=0.1)
opt2 = torch.optim.SGD(second.parameters(), lr=0.1)
both = torch.optim.SGD([*first.parameters(), *second.parameters(), *lstm.parameters(), v], lr=0.1)
data, criterion = torch.randn(4, 3, 3), nn.MSELoss()
"""
WEIGHTS = "result = [*first.parameters(), *second.parameters(), *lstm.parameters(), v]"


class Case(NamedTuple):
    """`program` is a diff: a line with `-` is only in the broken one, and `+` in the repaired."""

    cause: str | None
    title: str
    program: str

    def cells(self, dropped):
        lines = textwrap.dedent(self.program).strip("\n").splitlines()
        kept = [line[2:] for line in lines if not line.startswith(dropped)]
        return [NETWORKS, *cells_of("\n".join(kept))[0]]


EDITS = {
    "the critic is asked again after its step": Case(
        "optimizer-step",
        "run the forward again after the step",
        """
          for x in data:
              fake = first(x)
              score = second(fake)
              margin = score - 1
              opt2.zero_grad()
              margin.square().mean().backward(retain_graph=True)
              opt2.step()
        +     score = second(fake)
        +     margin = score - 1
              opt1.zero_grad()
              margin.mean().backward()
              opt1.step()
        """,
    ),
    "a step that waits takes in no other loss": Case(
        "optimizer-step",
        "move `opt2.step()` after the backward, and limit that with `inputs=`",
        """
          for x in data:
              score = second(first(x))
              opt2.zero_grad()
              score.square().mean().backward(retain_graph=True)
        -     opt2.step()
              opt1.zero_grad()
              loss = criterion(score, x)
        -     loss.backward()
        +     loss.backward(inputs=list(first.parameters()))
        +     opt2.step()
              opt1.step()
        """,
    ),
    "a step stands before its own backward": Case(
        "optimizer-step",
        "move `opt1.step()` after the backward",
        """
          for x in data:
              loss = first(x).square().mean()
        -     opt1.step()
              opt1.zero_grad()
              loss.backward()
        +     opt1.step()
        """,
    ),
    "a backward goes further than its step needs": Case(
        "optimizer-step",
        "limit `score.mean().backward()` to `second` with `inputs=`",
        """
          for x in data:
              code = first(x)
              score = second(code)
              opt1.zero_grad()
              code.square().mean().backward(retain_graph=True)
              opt1.step()
              opt2.zero_grad()
        -     score.mean().backward()
        +     score.mean().backward(inputs=list(second.parameters()))
              opt2.step()
        """,
    ),
    "state in a tuple, with a needless retain_graph": Case(
        "carried-graph",
        "detach `state` between iterations",
        """
          state = None
          for x in data:
              state = lstm(x, state)
              both.zero_grad()
        -     state[0].sum().backward(retain_graph=True)
        +     state[0].sum().backward()
              both.step()
        +     state = (state[0].detach(), state[1].detach())
        """,
    ),
    "state in an attribute, and a loop in another cell": Case(
        "carried-graph",
        "detach `cell.memory` between iterations",
        """
          class Cell(nn.Module):
              def __init__(self):
                  super().__init__()
                  self.memory = torch.zeros(3, 3)
              def forward(self, x):
                  self.memory = first(x + self.memory)
                  return second(self.memory)
          cell = Cell()
          ---
          for x in data:
              both.zero_grad()
              cell(x).sum().backward()
              both.step()
        +     cell.memory = cell.memory.detach()
        """,
    ),
    "state that a branch hands on after the step": Case(
        "carried-graph",
        "detach `previous` between iterations",
        """
          previous = torch.zeros(3, 3)
          for index, x in enumerate(data):
              h = first(x + previous)
              opt1.zero_grad()
              h.sum().backward()
              opt1.step()
              if index % 2 == 0:
        -         previous = h
        +         previous = h.detach()
        """,
    ),
    "state in a dict": Case(
        "carried-graph",
        "between iterations",
        """
          state = {"hidden": torch.zeros(3, 3), "steps": 0}
          for x in data:
              state["hidden"] = first(x + state["hidden"])
              opt1.zero_grad()
              state["hidden"].sum().backward()
              opt1.step()
        +     state["hidden"] = state["hidden"].detach()
        """,
    ),
    "state whose maker learns only from the next loss": Case(
        "carried-graph",
        "after the step, on detached state",
        """
          memory = torch.zeros(3, 3)
          for x in data:
              loss = second(x + memory).square().mean()
        -     memory = first(memory + x)
              both.zero_grad()
              loss.backward()
              both.step()
        +     memory = first(memory.detach() + x)
        """,
    ),
    "a result from before the loop is computed in it": Case(
        "computed-once",
        "run the forward again",
        """
        - scale = v.exp()
        - shifted = scale + 1
          for x in data:
        +     shifted = v.exp() + 1
              both.zero_grad()
              first(x * shifted).sum().backward()
              both.step()
        """,
    ),
    "a result from before the closure is computed in it": Case(
        "computed-once",
        "run the forward again",
        """
          solver = torch.optim.LBFGS(first.parameters(), max_iter=4)
        - out = first(x)
          def closure():
              solver.zero_grad()
        +     out = first(x)
              loss = out.square().mean()
              loss.backward()
              return loss
          solver.step(closure)
        """,
    ),
    "a result from a constructor becomes a property": Case(
        "computed-once",
        "compute `self.scale` again whenever it is read",
        """
          class Scaled:
              def __init__(self):
                  self.raw = v
        -         self.scale = self.raw.exp()
          model = Scaled()
          for x in data:
              both.zero_grad()
        -     (x * model.scale).square().mean().backward()
        +     (x * v.exp()).square().mean().backward()
              both.step()
        """,
    ),
    "a constructor's result beside a derivative in the loss": Case(
        "computed-once",
        "compute `self.edge` again whenever it is read",
        """
          class Problem:
              def __init__(self):
                  self.net, self.points = first, x.clone().requires_grad_()
        -         self.edge = self.net(data[0])
          problem = Problem()
          for _ in range(3):
              u = problem.net(problem.points)
              (slope,) = torch.autograd.grad(u.sum(), problem.points, create_graph=True)
              (curve,) = torch.autograd.grad(slope.sum(), problem.points, create_graph=True)
              opt1.zero_grad()
        -     (curve.square().mean() + problem.edge.square().mean()).backward()
        +     (curve.square().mean() + first(data[0]).square().mean()).backward()
              opt1.step()
        """,
    ),
    "old log-probabilities stay as they were": Case(
        "target-with-graph",
        "detach `old`",
        """
        - old = first(x).log_softmax(1)
        + old = first(x).log_softmax(1).detach()
          for _ in range(3):
              ratio = (first(x).log_softmax(1) - old).exp()
              opt1.zero_grad()
              (ratio * data[0]).mean().backward()
              opt1.step()
        """,
    ),
    "a closure's list of targets": Case(
        "target-with-graph",
        "detach `targets`",
        """
          teacher = nn.Linear(3, 3)
          solver = torch.optim.LBFGS(first.parameters(), max_iter=4)
        - targets = [teacher(each).tanh() for each in data]
        + targets = [teacher(each).tanh().detach() for each in data]
          def closure():
              solver.zero_grad()
              loss = sum(F.mse_loss(first(x), each) for each in targets)
              loss.backward()
              return loss
          solver.step(closure)
        """,
    ),
    "a bank of earlier results": Case(
        "carried-graph",
        "keep `keys` without the graph",
        """
          bank = []
          for x in data:
              keys = first(x)
              opt1.zero_grad()
              (keys @ torch.cat([keys, *bank]).T).logsumexp(1).mean().backward()
              opt1.step()
        -     bank.append(keys)
        +     bank.append(keys.detach())
        """,
    ),
    "a learned first state is no reason to keep the history": Case(
        "carried-graph",
        "detach `h` between iterations",
        """
          for _ in range(2):
              h = v.expand(3, 3)
              for x in data:
                  h = first(x + h)
                  both.zero_grad()
                  h.square().mean().backward()
                  both.step()
        +         h = h.detach()
        """,
    ),
    "retain_graph stays for a helper that has not run yet": Case(
        "carried-graph",
        "detach `h` between iterations",
        """
          def penalise(h):
              h.abs().mean().backward()
          h = torch.zeros(3, 3)
          for step, x in enumerate(data):
              h = first(x + h)
              opt1.zero_grad()
              h.square().mean().backward(retain_graph=True)
              if step == 3:
                  penalise(h)
              opt1.step()
        +     h = h.detach()
        """,
    ),
    "a table that each batch looks into is computed for each": Case(
        "stored-graphs",
        "run the forward again",
        """
        - table = first(x)
          for row in range(3):
        +     table = first(x)
              opt1.zero_grad()
              table[row].square().sum().backward()
              opt1.step()
        """,
    ),
    "lists that are never emptied": Case(
        "never-emptied",
        "empty `log_probs` and `rewards` after each step",
        """
          log_probs, rewards, scores = [], [], []
          for episode in data:
        +     log_probs, rewards = [], []
              for state in episode:
                  log_probs.append(first(state).log_softmax(0)[0])
                  rewards.append(float(state.sum()))
                  scores.append(float(state.sum()))
              returns = torch.tensor(rewards)
              opt1.zero_grad()
              (torch.stack(log_probs) * returns).mean().backward()
              opt1.step()
        """,
    ),
    "a window that is filled along with the lists keeps its items": Case(
        "never-emptied",
        "empty `log_probs` after each step",
        """
          from collections import deque
          log_probs, recent = [], deque(maxlen=5)
          for episode in data:
        +     log_probs = []
              for state in episode:
                  log_probs.append(first(state).log_softmax(0)[0])
                  recent.append(float(state.sum()))
              opt1.zero_grad()
              (torch.stack(log_probs) * sum(recent)).mean().backward()
              opt1.step()
        """,
    ),
    "lists that methods fill and read": Case(
        "never-emptied",
        "empty `agent.log_probs` and `agent.rewards` after each step",
        """
          class Agent:
              def __init__(self):
                  self.log_probs, self.rewards = [], []
              def act(self, state):
                  self.log_probs.append(first(state).log_softmax(0)[0])
                  self.rewards.append(float(state.sum()))
              def learn(self):
                  loss = sum(p * r for p, r in zip(self.log_probs, self.rewards))
                  opt1.zero_grad()
                  loss.backward()
                  opt1.step()
        +         self.log_probs, self.rewards = [], []
          agent = Agent()
          for episode in data:
              for state in episode:
                  agent.act(state)
              agent.learn()
        """,
    ),
    "a running total is given to each backward": Case(
        "carried-graph",
        "detach `total` between iterations",
        """
          total = 0
          for x in data:
        -     total += first(x).square().mean()
        +     total = first(x).square().mean()
              opt1.zero_grad(); total.backward(); opt1.step()
        """,
    ),
    "the backward of a total is indented too far": Case(
        "carried-graph",
        "call backward on `total` once, after the loop",
        """
          total, h = 0, second(x)
          for x in data:
              h = first(x + h)
              total += h.square().mean()
        -     total.backward()
        + total.backward()
          both.step()
        """,
    ),
    "what was drawn once stays as it was": Case(
        "computed-once",
        "run the forward again",
        """
        - reading = (torch.randn(3, 3) @ v).tanh()
        + sensor = torch.randn(3, 3)
          for x in data:
        +     reading = (sensor @ v).tanh()
              both.zero_grad()
              (reading - x).square().mean().backward()
              both.step()
        """,
    ),
    "an object that was built from a stale result is built again": Case(
        "computed-once",
        "run the forward again",
        """
          from torch.distributions import Independent, Normal
        - normal = Normal(0, v.exp())
        - joint = Independent(normal, 1)
          for x in data:
        +     joint = Independent(Normal(0, v.exp()), 1)
              both.zero_grad()
              (-joint.log_prob(x)).mean().backward()
              both.step()
        """,
    ),
    "cached features of a network that no optimizer has": Case(
        "stored-graphs",
        "detach `features` before the loop",
        """
          backbone = nn.Linear(3, 3)
        - features = [backbone(x).tanh() for x in data]
        + features = [backbone(x).tanh().detach() for x in data]
          for _ in range(2):
              batches = iter(features)
              for batch in batches:
                  opt1.zero_grad()
                  first(batch).square().mean().backward()
                  opt1.step()
        """,
    ),
    "targets from a replay buffer": Case(
        "target-with-graph",
        "detach `torch.stack(targets)`",
        """
          memory = []
          def replay():
              states, targets = zip(*memory[-3:])
              opt1.zero_grad()
              F.mse_loss(first(torch.stack(states)), torch.stack(targets)).backward()
              opt1.step()
          for x in data:
        -     memory.append((x, 0.9 * first(x + 1).tanh()))
        +     memory.append((x, 0.9 * first(x + 1).tanh().detach()))
              replay()
        """,
    ),
    "a function returns a score from before its step": Case(
        "optimizer-step",
        "run the forward again after the step",
        """
          def train_critic(fake):
              score = second(fake).mean()
              loss = score.square()
              opt2.zero_grad()
              loss.backward(retain_graph=True)
              opt2.step()
        +     score = second(fake).mean()
              return score, loss.item()
          for x in data:
              score, _ = train_critic(first(x))
              opt1.zero_grad()
              score.backward()
              opt1.step()
        """,
    ),
    "a list of pairs that is never emptied": Case(
        "never-emptied",
        "empty `pairs` after each step",
        """
          pairs = []
          for episode in data:
        +     pairs = []
              for state in episode:
                  out = first(state)
                  pairs.append((out.log_softmax(0)[0], out[1]))
              opt1.zero_grad()
              sum(p * value for p, value in pairs).backward()
              opt1.step()
        """,
    ),
    "a perturbation becomes a leaf again": Case(
        "carried-graph",
        "detach `delta` between iterations",
        """
          delta = torch.zeros(3, 3, requires_grad=True)
          for x in data:
              delta.retain_grad()
              opt1.zero_grad()
              first(x + delta).square().mean().backward()
              opt1.step()
              delta = (delta + delta.grad).clamp(-0.1, 0.1)
        +     delta = delta.detach().requires_grad_()
        """,
    ),
    "a prediction slides into the next input": Case(
        "carried-graph",
        "keep `guess` without the graph",
        """
          window = x[0]
          for _ in range(4):
              guess = first(window)
              opt1.zero_grad()
              guess.square().sum().backward()
              opt1.step()
        -     window = torch.cat([window[1:], guess[:1]])
        +     window = torch.cat([window[1:], guess[:1]]).detach()
        """,
    ),
    "a total that is reset at each step": Case(
        "carried-graph",
        "detach `loss` between iterations",
        """
          loss = 0
          for index, x in enumerate(data):
        -     loss = loss + first(x).square().mean()
        +     loss = first(x).square().mean()
              loss.backward()
              if index % 2:
                  opt1.step()
                  opt1.zero_grad()
                  loss = 0
        """,
    ),
    "a second forward gets the noise of the first": Case(
        "optimizer-step",
        "run the forward again after the step",
        """
          for x in data:
        -     score = second(first(torch.randn(3, 3)) + x)
        +     noise = torch.randn(3, 3)
        +     score = second(first(noise) + x)
              opt2.zero_grad()
              score.square().mean().backward(retain_graph=True)
              opt2.step()
        +     score = second(first(noise) + x)
              opt1.zero_grad()
              score.mean().backward()
              opt1.step()
        """,
    ),
    "noise that is shaped like a moved result moves with it": Case(
        "computed-once",
        "run the forward again",
        """
        - mean = first(x)
        - code = mean + 0 * torch.randn_like(mean)
          for _ in range(3):
        +     code = first(x)
              both.zero_grad()
              second(code).square().mean().backward()
              both.step()
        """,
    ),
    "a reference that the loop's own result is set against": Case(
        "target-with-graph",
        "detach `reference`",
        """
        - reference = first(x).sum(1)
        + reference = first(x).sum(1).detach()
          for _ in range(3):
              margin = first(x).sum(1)
              opt1.zero_grad()
              F.softplus(reference - margin).mean().backward()
              opt1.step()
        """,
    ),
    "a critic's score of other data is no reference": Case(
        "computed-once",
        "compute `real` again",
        """
        - real = first(x).mean()
          for fake in data:
        +     real = first(x).mean()
              opt1.zero_grad()
              (first(fake).mean() - real).backward()
              opt1.step()
        """,
    ),
    "a derivative that the loss learns from": Case(
        None,
        "take the derivative with `create_graph=True`",
        """
          def predict(positions):
              energy = first(positions).sum()
        -     (force,) = torch.autograd.grad(energy, positions)
        +     (force,) = torch.autograd.grad(energy, positions, create_graph=True)
              return energy, force
          for x in data:
              energy, force = predict(x.clone().requires_grad_())
              opt1.zero_grad()
              (energy.square() + force.square().sum()).backward()
              opt1.step()
        """,
    ),
    "a constructor that ran in an unchecked cell": Case(
        "computed-once",
        "compute `self.spread` again whenever it is read",
        """
          class Noisy:
              def __init__(self):
                  self.raw = v
        -         self.spread = self.raw.exp()
          model = Noisy()
          ---
          for x in data:
              both.zero_grad()
        -     (x * model.spread).square().mean().backward()
        +     (x * v.exp()).square().mean().backward()
              both.step()
        """,
    ),
    "a cached property": Case(
        "kept-result",
        "compute `kernel` again whenever it is read",
        """
          import functools
          class Process:
        -     @functools.cached_property
        +     @property
              def kernel(self):
                  return v.exp()
          model = Process()
          for x in data:
              both.zero_grad()
              (x * model.kernel).square().mean().backward()
              both.step()
        """,
    ),
    "a target from before the loop": Case(
        "target-with-graph",
        "detach `target`",
        """
          teacher = nn.Linear(3, 3)
        - target = teacher(x).tanh()
        + target = teacher(x).tanh().detach()
          for _ in range(3):
              opt2.zero_grad()
              F.mse_loss(second(x), target).backward()
              opt2.step()
        """,
    ),
    "an advantage whose critic has stepped": Case(
        "target-with-graph",
        "detach `advantage`",
        """
          for x in data:
              advantage = x - second(x)
              opt2.zero_grad()
              advantage.square().mean().backward()
              opt2.step()
              log_prob = first(x).log_softmax(1)
              opt1.zero_grad()
        -     (-log_prob * advantage).mean().backward()
        +     (-log_prob * advantage.detach()).mean().backward()
              opt1.step()
        """,
    ),
    "stored forwards get one step": Case(
        "stored-graphs",
        "step once, after the loop",
        """
          outputs = [first(x) for x in data]
        + opt1.zero_grad()
          for out in outputs:
        -     opt1.zero_grad()
              out.square().mean().backward()
        -     opt1.step()
        + opt1.step()
        """,
    ),
    "two losses of one forward are added": Case(
        None,
        "call backward once, on the sum of the losses",
        """
          for x in data:
              out = first(x)
              fit, size = (out - x).square().mean(), out.abs().mean()
              opt1.zero_grad()
        -     fit.backward()
        -     size.backward()
        +     (fit + size).backward()
              opt1.step()
        """,
    ),
    "a table that a loop fills becomes a list": Case(
        "slice-loop",
        "collect the parts of `states` in a list",
        """
        - states = torch.zeros(4, 3)
        + states = list(torch.zeros(4, 3))
          for t in range(1, 4):
              states[t] = first(states[t - 1])
        + states = torch.stack(states)
          states.square().sum().backward()
          opt1.step()
        """,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EDITS.values(), ids=EDITS)
def test_the_edited_loop_trains_the_same_weights_as_the_repair_that_was_meant(bench, case):
    cells = case.cells("+")
    report = bench.check(cells)
    (finding,) = report.errors
    assert case.cause is None or case.cause in [cause.name for cause in finding.causes]
    (fix,) = [each for each in finding.fixes if case.title in each.title]
    assert fix.scope != "local" and fix.edits and fix.explanation
    edited = applied(cells, report, fix)
    assert "retain_graph" not in edited[-1] or "retain_graph" in case.cells("-")[-1]
    assert_same(run_plain(edited, WEIGHTS)[2:], run_plain(case.cells("-"), WEIGHTS)[2:], edited)


# Each with the words of an edit that would run, and train something else.
REFUSALS = {
    "a forward that counts its calls is not run twice": (
        "run the forward again",
        """
        calls = []
        def judge(x):
            calls.append(1)
            return second(x) * len(calls)
        for x in data:
            score = judge(first(x))
            opt2.zero_grad()
            score.square().mean().backward(retain_graph=True)
            opt2.step()
            opt1.zero_grad()
            score.mean().backward()
            opt1.step()
        """,
    ),
    "an action is not drawn again after its reward is known": (
        "run the forward again",
        """
        for x in data:
            action = first(x) + torch.randn(3, 3)
            reward = -action.detach().abs().sum()
            opt1.zero_grad()
            action.square().mean().backward(retain_graph=True)
            opt1.step()
            opt1.zero_grad()
            (action * reward).mean().backward()
            opt1.step()
        """,
    ),
    "a generator's only result is not detached": (
        "detach",
        """
        fake = first(x)
        for _ in range(3):
            both.zero_grad()
            F.mse_loss(second(x), fake).backward()
            both.step()
        """,
    ),
    "state is not just detached where that starves its maker": (
        "between iterations",
        """
        memory = torch.zeros(3, 3)
        for x in data:
            loss = second(x + memory).square().mean()
            memory = first(memory + x)
            both.zero_grad()
            loss.backward()
            both.step()
        """,
    ),
    "an encoder is not left with the first iteration's loss": (
        "between iterations",
        """
        h = second[0](x)
        for x in data:
            h = first(x + h)
            both.zero_grad()
            h.square().mean().backward(retain_graph=True)
            both.step()
        """,
    ),
    "a bank of negatives is not emptied": (
        "empty",
        """
        bank = []
        for x in data:
            bank.append(second(x))
            both.zero_grad()
            (first(x) @ torch.cat(bank).T).logsumexp(1).mean().backward()
            both.step()
        """,
    ),
    "a layer is not built anew in each iteration": (
        "run the forward again",
        """
        code = nn.Linear(3, 3)(v).tanh()
        for x in data:
            both.zero_grad()
            (code - x).square().mean().backward()
            both.step()
        """,
    ),
    "a list that is read after the loop is not emptied": (
        "empty",
        """
        outputs = []
        for x in data:
            outputs.append(first(x))
            opt1.zero_grad()
            torch.cat(outputs).square().mean().backward()
            opt1.step()
        print(torch.cat(outputs).mean())
        """,
    ),
    "a limit that would still free the shared part": (
        "limit",
        """
        leak = second(first(x)).square().mean()
        leak.backward()
        opt1.zero_grad()
        (-leak).backward(inputs=list(first.parameters()))
        opt1.step()
        opt2.step()
        """,
    ),
    "a step does not move past the call that clears its gradients": (
        "move",
        """
        for x in data:
            score = second(first(x))
            opt2.zero_grad()
            score.square().mean().backward(retain_graph=True)
            opt2.step()
            both.zero_grad()
            score.mean().backward()
            opt1.step()
        """,
    ),
    "losses with a step between them are not added": (
        "sum of the losses",
        """
        for x in data:
            out = first(x)
            fit, size = (out - x).square().mean(), out.abs().mean()
            fit.backward()
            opt1.step()
            opt1.zero_grad()
            size.backward()
            opt1.step()
        """,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("words", "program"), REFUSALS.values(), ids=REFUSALS)
def test_an_edit_that_would_train_something_else_is_not_offered(bench, words, program):
    (finding,) = bench.check([NETWORKS, *cells_of(program)[0]]).errors
    assert finding.fixes
    for fix in finding.fixes:
        assert words not in fix.title or not (fix.edits or fix.example)


def test_the_losses_of_different_optimizers_are_not_to_be_added(bench):
    program = """
        gap = second(first(x)).mean()
        for optimizer, loss in [(opt2, gap), (opt1, -gap)]:
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()
    """
    (finding,) = bench.check([NETWORKS, *cells_of(program)[0]]).errors
    assert finding.fixes[0].title.startswith("run the forward again")
    assert not any("add up" in fix.title for fix in finding.fixes)


def test_the_finding_names_a_list_of_results_as_its_edit_does(bench):
    (finding,) = bench.check(EDITS["a closure's list of targets"].cells("+")).errors
    assert finding.variable == "targets" and finding.advice.startswith("Detach `targets` ")


def test_a_graph_that_has_had_its_backward_is_not_told_to_take_it(bench):
    program = """
        loss = first(x).square().mean()
        loss.backward(retain_graph=True)
        opt1.step()
    """
    (finding,) = bench.check([NETWORKS, *cells_of(program)[0]]).findings
    assert finding.severity == "latent"
    assert ["nothing needs to change" in fix.explanation for fix in finding.fixes] == [True]


def test_a_cached_result_is_not_taken_for_state(bench):
    program = """
        cache = {}
        def scale():
            if "scale" not in cache:
                cache["scale"] = v.exp()
            return cache["scale"]
        for x in data:
            both.zero_grad()
            first(x * scale()).sum().backward()
            both.step()
    """
    (finding,) = bench.check([NETWORKS, *cells_of(program)[0]]).errors
    assert [cause.name for cause in finding.causes] == ["kept-result"]
    (fix,) = finding.fixes
    assert not fix.edits and "leave `v` without a gradient" in fix.explanation


def test_each_edit_of_a_line_that_reads_the_table_it_fills_gives_the_true_gradient(bench):
    program = """
        path = torch.ones(4, 3)
        for t in range(1, 4):
            path[t] = path[t - 1] + first(path[t - 1])
        path.square().sum().backward()
        result = [each.grad for each in first.parameters()]
    """
    cells = [NETWORKS, *cells_of(program)[0]]
    report = bench.check(cells)
    edited = [applied(cells, report, fix) for fix in report.errors[0].fixes]
    assert len(edited) > 1
    for each in edited:
        assert_same(run_plain(each), run_plain(cells, cloning=True), each)


@pytest.mark.parametrize(
    "step", ["optimizer.step()", "scaler.step(optimizer)", "scaler.step([opt1, opt2][turn])"]
)
def test_a_backward_is_not_limited_to_the_optimizer_of_one_iteration(bench, step):
    program = f"""
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        for turn, optimizer in enumerate((opt1, opt2)):
            optimizer.zero_grad()
            gap = second(first(x)).mean()
            gap.backward(retain_graph=True)
            opt2.step()
            (-gap).backward()
            {step}
    """
    (finding,) = bench.check([NETWORKS, *cells_of(program)[0]]).errors
    assert not any(fix.edits and "inputs=" in fix.title for fix in finding.fixes)
