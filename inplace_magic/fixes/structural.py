"""Advice where the author has to decide what was meant. It never carries an edit."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from inplace_magic.carrier import carrier_of, given_older_result
from inplace_magic.code.source import Place
from inplace_magic.fixes.target import Target
from inplace_magic.report import Fix
from inplace_magic.trace import Fault, Step

MAX_CODE = 100


def needs_a_decision(fault: Fault) -> bool:
    """A clone would silence these, and train on weights or a graph that are out of date."""
    return fault.kind == "freed-graph" or _is_carried(fault) or _training_step(fault) is not None


def comes_first(fault: Fault) -> bool:
    """A weight that is changed outside of any forward is usually changed too early."""
    outside = bool(fault.writes) and not fault.writes[0].step.modules
    return outside and not fault.refusal and bool(fault.tensor and fault.tensor.is_leaf)


def advise(fault: Fault, has_edit: bool) -> list[Fix]:
    if fault.refusal:
        target = Target.of(fault)
        if not (target and fault.kind == "leaf-write") or has_edit:
            return []
        is_forward = not target.is_statement or any(s.other_leaves for s in target.scenes)
        return list(_leaf(target))[:: -1 if is_forward else 1]
    if _is_carried(fault) and not _is_computed_once(fault):
        return list(_carried(fault))
    if fault.kind == "freed-graph":
        return list(_freed(fault))
    if _is_carried(fault):
        return [_recompute(fault, "once for each step, inside the loop")]
    if step := _training_step(fault):
        return [_reorder(fault, step), _recompute(fault, "after the step", step)]
    if not fault.writes:
        return []
    if stacked := _list_and_stack(fault):
        return [stacked]
    found = [_pass_to_checkpoint(fault)] if fault.route == "checkpoint" and not has_edit else []
    if _can_wait(fault) and (comes_first(fault) or not has_edit):
        found.append(_reorder(fault, fault.writes[0].step))
    return found


def _can_wait(fault: Fault) -> bool:
    """A write that is a step of the forward pass cannot be put off until after the backward."""
    write = fault.writes[0]
    if write.recorded or fault.needed is None:
        return False
    own, saving = _beside(write.step, fault.needed), _beside(fault.saved, fault.needed)
    backward = _beside(fault.needed, write.step)
    return own is not None and all(
        each is None or each.statement is not own.statement or write.step.iterations
        for each in (saving, backward)
    )


def _advice(title: str, explanation: str, *lines: str) -> Fix:
    return Fix(title, "structural", explanation=explanation, example="\n".join(filter(None, lines)))


def _is_carried(fault: Fault) -> bool:
    freed_by = fault.writes[0].step if fault.kind == "freed-graph" and fault.writes else None
    earlier, needed = freed_by or fault.retained_by, fault.needed
    if not (earlier and needed and fault.carried_into and earlier.place and needed.place):
        return False
    return earlier.place.node is needed.place.node and bool(needed.loops)


def _is_computed_once(fault: Fault) -> bool:
    made, needed = fault.carried_from, fault.needed
    return bool(made and needed and not made.loops & needed.loops)


def _training_step(fault: Fault) -> Step | None:
    if fault.refusal or fault.kind == "freed-graph":
        return None
    for write in fault.writes:
        step, statement = write.step, write.step.place.statement if write.step.place else None
        by_hand = statement is not None and re.search(r"\.grad\b", ast.unparse(statement))
        loads = any(place.function.endswith("load_state_dict") for place in step.stack)
        if (
            step.inside("torch/optim/")
            or loads
            or (by_hand and fault.tensor and fault.tensor.is_leaf)
        ):
            return step
    return None


def _beside(step: Step | None, other: Step | None) -> Place | None:
    """The step's line in the innermost function that it shares with the other step."""
    mine = [place for place in step.stack if place.document] if step else []
    theirs = [place for place in other.stack if place.document] if other else []
    for own, that in zip(mine, theirs, strict=False):
        if own.node is not that.node:
            return own
    return step.user_place if step else None


def _code(place: Place | None) -> str:
    statement = place.statement if place else None
    simple = statement is not None and not hasattr(statement, "body")
    text = ast.unparse(statement) if statement and simple else place.code if place else ""
    return text if len(text) <= MAX_CODE else f"{text[: MAX_CODE - 3]}..."


def _without_retain(code: str) -> str:
    return re.sub(r"(, )?retain_graph=True", "", code).replace("(, ", "(")


def _carrier(fault: Fault) -> str:
    return carrier_of(fault) or next(iter(given_older_result(fault)), "state")


def _carried(fault: Fault) -> Iterator[Fix]:
    name = _carrier(fault)
    is_tuple = any(f"{name.removeprefix('self')}[" in each for each in fault.carriers)
    cut = f"tuple(part.detach() for part in {name})" if is_tuple else f"{name}.detach()"
    backward = _code(fault.needed.user_place if fault.needed else None)
    plain = _without_retain(backward)
    yield _advice(
        f"detach `{name}` between iterations",
        f"Each step then learns from its own iteration only: the values of `{name}` carry over, "
        "and its history does not. This is truncated backpropagation through time.",
        f"{name} = {cut}  # before each iteration uses it",
        f"{plain}  # needs no retain_graph now" if plain != backward else "",
    )
    loss = plain.rpartition(".backward(")[0] or "loss"
    yield _advice(
        "add up the losses, and call backward once after the loop",
        f"The gradient then flows through `{name}` across all iterations, with one update for "
        "them all. Every iteration's graph stays in memory until then.",
        f"total = total + {loss}  # in the loop",
        "total.backward()  # after it, and then step",
    )


def _freed(fault: Fault) -> Iterator[Fix]:
    first = fault.writes[0].step if fault.writes else None
    yield _recompute(fault, "for each backward")
    one, other = (_code(step.user_place) if step else "" for step in (first, fault.needed))
    if not one or one == other:
        return
    name = _carrier(fault)
    yield _advice(
        f"detach `{name}` in the loss that should not train what made it",
        f"That loss then sends no gradient back through `{name}`, and the other one alone trains "
        "that part.",
        f"{name}.detach()  # in place of {name}, wherever that loss uses it",
    )
    losses = [code.rpartition(".backward(")[0] for code in (one, other)]
    if all(losses):
        yield _advice(
            "call backward once, on the sum of the losses",
            f"Both losses then train what made `{name}`, with the weights from before any step.",
            f"({losses[0]} + {losses[1]}).backward()",
        )


def _recompute(fault: Fault, when: str, step: Step | None = None) -> Fix:
    forward = _code(_beside(fault.carried_from or fault.saved, fault.needed))
    backward = _without_retain(_code(_beside(fault.needed, step or fault.saved)))
    return _advice(
        f"run the forward again {when}",
        "Backward then has a graph of its own, built from the weights as they are by then. That "
        "costs another forward, and dropout and other random ops draw anew.",
        _code(_beside(step, fault.needed)) if step else "",
        f"{forward or '...'}  # again, with all that the loss computes from it",
        backward,
    )


def _reorder(fault: Fault, step: Step) -> Fix:
    write, backward = _code(_beside(step, fault.needed)), _code(_beside(fault.needed, step))
    if step.modules:  # it is a later forward that writes
        return _advice(
            f"call backward on the earlier loss before `{write}`",
            "Each forward's gradient is then that of the values which it used. The gradients add "
            "up in `.grad`, so one step after both backwards learns from the sum as before.",
            _code(_beside(fault.saved, fault.needed)),
            "(...).backward()  # of this loss alone",
            write,
        )
    return _advice(
        f"move `{write}` after the backward",
        "The gradient is then that of the values which the forward used, and the change takes "
        "effect from the next forward on. What this backward adds to `.grad` is there by then, "
        "so limit it with `inputs=` if a step must not see it.",
        backward,
        write,
    )


def _list_and_stack(fault: Fault) -> Fix | None:
    target = Target.of(fault)
    if not (target and fault.saved and fault.saved.loops & target.write.step.loops):
        return None
    statement = target.statement
    if not (isinstance(statement, ast.Assign) and isinstance(target.node, ast.Subscript)):
        return None
    value = ast.unparse(statement.value)
    return _advice(
        f"collect the parts of `{target.name}` in a list, and stack them",
        "Nothing is overwritten, so the gradient is exact and no copy is needed. Inside the loop, "
        f"read earlier parts from the list and not from `{target.name}`.",
        "parts = []",
        f"parts.append({value if len(value) <= MAX_CODE else '...'})  # in the loop",
        f"{target.name} = torch.stack(parts)  # after it",
    )


def _pass_to_checkpoint(fault: Fault) -> Fix:
    names = (*fault.tensor.names, *fault.tensor.aliases) if fault.tensor else ()
    name = next(iter(names), "tensor")
    return _advice(
        f"give the checkpoint a clone of `{name}` as an argument",
        "The recomputation then sees the values that the forward saw. The function has to read "
        "that argument, since a clone taken inside it would be taken again from the new values.",
        f"checkpoint(..., {name}.clone())",
    )


def _leaf(target: Target) -> Iterator[Fix]:
    name, code = target.name, _code(target.write.step.place)
    yield _advice(
        f"if this sets `{name}` for good, write under `torch.no_grad()`",
        f"`{name}` keeps the new values, and its gradient is taken at them. Nothing is learned "
        "through the write itself.",
        "with torch.no_grad():",
        f"    {code}",
    )
    yield _advice(
        f"if this is a step of the forward pass, write to a clone of `{name}`",
        f"`{name}` keeps its old values, and its gradient passes through the write.",
        f"changed = {name}.clone()  # and use this from here on",
        re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w]|\.grad)", "changed", code),
    )
