"""Random loops, in which plain PyTorch alone tells which parameters learn."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inplace_magic


def without_grad(layer, rows):
    with torch.no_grad():
        return layer(rows)


# How a layer's result joins the loss, at a step.
USES = {
    "plain": lambda layer, rows, step: layer(rows),
    "detached": lambda layer, rows, step: layer(rows).detach(),
    "without grad": lambda layer, rows, step: without_grad(layer, rows),
    "dropped": lambda layer, rows, step: (layer(rows), rows)[1],
    "skipped": lambda layer, rows, step: rows,
    "times zero": lambda layer, rows, step: 0 * layer(rows),
    "late": lambda layer, rows, step: layer(rows) if step >= 5 else rows,
    "seldom": lambda layer, rows, step: layer(rows) if step % 7 == 6 else rows,
    "weight only": lambda layer, rows, step: rows @ layer.weight,
}
LAYERS = st.tuples(st.sampled_from(list(USES)), st.sampled_from([0, 0, 1, None]), st.booleans())
CLEARINGS = ("before the backward", "after the step", "between the two")


def train(layers, clearings, set_to_none, steps, accumulated):
    """Gives the parameters that have moved. Plain SGD moves none without a gradient."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(len(layers) + 1))
    held = [[model[-1].weight], [model[-1].bias]]
    for layer, (_, optimizer, is_frozen) in zip(model, layers, strict=False):
        layer.bias.requires_grad_(not is_frozen)
        if optimizer is not None:
            held[optimizer] += layer.parameters()
    optimizers = [torch.optim.SGD(parameters, lr=0.1) for parameters in held]
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def clear(moment):
        for optimizer, clearing in zip(optimizers, clearings, strict=True):
            if clearing == moment:
                optimizer.zero_grad(set_to_none=set_to_none)

    for step in range(steps):
        clear("before the backward")
        for _ in range(accumulated):
            rows = torch.randn(3, 2)
            total = model[-1](rows)
            for layer, (use, *_) in zip(model, layers, strict=False):
                total = total + USES[use](layer, rows, step)
            total.sin().mean().backward()
        clear("between the two")
        for optimizer in optimizers:
            optimizer.step()
        clear("after the step")
    after = model.state_dict()
    return {f"model.{name}" for name in before if not torch.equal(before[name], after[name])}


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(LAYERS, min_size=1, max_size=4),
    st.tuples(st.sampled_from(CLEARINGS), st.sampled_from(CLEARINGS)),
    st.booleans(),
    st.sampled_from([1, 2, 4, 9, 16]),
    st.integers(1, 2),
)
def test_a_row_learns_exactly_if_a_step_moves_it(
    layers, clearings, set_to_none, steps, accumulated
):
    moved = train(layers, clearings, set_to_none, steps, accumulated)
    with inplace_magic.check() as watcher:
        assert train(layers, clearings, set_to_none, steps, accumulated) == moved
    rows = watcher.report.learning
    assert {name for row in rows if row.state == "learns" for name in row.parameters} == moved
    names = [name for row in rows for name in row.parameters]
    assert len(names) == len(set(names))
