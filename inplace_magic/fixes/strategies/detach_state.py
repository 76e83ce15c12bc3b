"""For carried state: cut its history, or put off the backward until the end."""

from __future__ import annotations

from inplace_magic.diagnose.causes import CarriedState
from inplace_magic.fixes import examples
from inplace_magic.report import Fix


def advice(state: CarriedState) -> list[Fix]:
    backward = examples.code(state.backward.user_place)
    return [_detach(state, backward), _one_backward(state, backward)]


def _detach(state: CarriedState, backward: str) -> Fix:
    name = state.carrier.in_code
    cut = f"{name}.detach()"
    if state.carrier.is_tuple:
        cut = f"tuple(part.detach() for part in {name})"
    lines = [f"{name} = {cut}  # before each iteration uses it"]
    plain = examples.without_retain(backward)
    if plain != backward:
        lines.append(f"{plain}  # needs no retain_graph now")
    return examples.advice(
        f"detach `{name}` between iterations",
        f"Each step then learns from its own iteration only: the values of `{name}` carry over, "
        "and its history does not. This is truncated backpropagation through time.",
        *lines,
    )


def _one_backward(state: CarriedState, backward: str) -> Fix:
    when, each, last = "at the end", "in place of each backward", "at the end"
    if state.in_loop:
        when, each, last = "after the loop", "in the loop", "after it"
    return examples.advice(
        f"add up the losses, and call backward once {when}",
        f"The gradient then flows through `{state.carrier.in_code}` across all iterations, with "
        "one update for them all. Every iteration's graph stays in memory until then.",
        f"total = total + {examples.loss_of(backward) or 'loss'}  # {each}",
        f"total.backward()  # {last}, and then step",
    )
