"""The well-known stories behind a fault, recognised from the trace."""

from __future__ import annotations

import ast
from collections.abc import Callable

from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import quoted
from inplace_magic.report import Cause
from inplace_magic.trace import Fault, Step

_SHAPE_ONLY = {"unsqueeze_", "squeeze_", "transpose_", "t_", "swapaxes_", "swapdims_"}


def recognise(fault: Fault, variables: Variables) -> tuple[Cause, ...]:
    """The deepest cause comes first, and decides the advice."""
    told = ((name, tell(fault, variables)) for name, tell in _RULES.items())
    return tuple(Cause(name, text) for name, text in told if text)


def _carried_graph(fault: Fault, variables: Variables) -> str | None:
    earlier = fault.retained_by
    if fault.kind == "freed-graph" and fault.writes:
        earlier = fault.writes[0].step
    needed, into = fault.needed, fault.carried_into
    if not (earlier and needed and into and _on_same_line(earlier, needed)):
        return None
    name = quoted(variables.carrier, "A tensor")
    made = fault.carried_from
    if made is not None and needed.loops and not made.loops & needed.loops:
        return None  # it was computed once, before the loop, and is no state
    text = (
        f"{name} carries an earlier iteration's graph into this one, so backward goes back there."
    )
    if fault.retained_by:
        text += " `retain_graph=True` hides the error that would have said so."
    return text


def _optimizer_step(fault: Fault, variables: Variables) -> str | None:
    if fault.kind == "freed-graph" or fault.refusal:
        return None
    for write in fault.writes:
        in_step = any(place.function.endswith(".step") for place in write.step.stack)
        if in_step and write.step.inside("torch/optim/"):
            name = quoted(variables.name, "the weight")
            stepped = "An optimizer stepped between this forward and its backward"
            if fault.intact:  # as at a learning rate of 0, where a warm-up starts
                return f"{stepped}, which counts as a write to {name}."
            return f"{stepped}, so {name} no longer has the values that the forward used."
    return None


def _inplace_flag(fault: Fault, variables: Variables) -> str | None:
    for step in _writes(fault):
        if step.modules and step.modules[-1].inplace:
            module = step.modules[-1]
            where = "" if module.path == module.kind else f" at `{module.path}`"
            return f"The {module.kind}{where} has `inplace=True`, so it overwrites its input."
        if isinstance(step.node, ast.Call) and any(k.arg == "inplace" for k in step.node.keywords):
            return f"`inplace=True` makes {step.op} overwrite its input."
    return None


def _buffer_refresh(fault: Fault, variables: Variables) -> str | None:
    if not (fault.saved and fault.tensor and fault.tensor.owner == "buffer"):
        return None
    name = quoted(variables.name, "a buffer")
    for step in _writes(fault):
        if step.inside("torch/nn/parallel/distributed.py"):
            return (
                f"DistributedDataParallel copies rank 0's buffers over {name} at the start of each "
                "forward (`broadcast_buffers=True`), and the previous forward had saved it."
            )
        if step.modules and fault.saved.modules and _in_another_forward(fault.saved, step):
            return f"A later forward refreshes the buffer {name}, which an earlier one had saved."
    return None


def _slice_loop(fault: Fault, variables: Variables) -> str | None:
    saved = fault.saved
    for step in _writes(fault):
        if saved and _writes_a_slice(step) and saved.loops & step.loops:
            return (
                f"The loop fills {quoted(variables.written, 'one tensor')} slice by slice while it "
                "reads from it. All of its slices count their writes together."
            )
    return None


def _values_intact(fault: Fault, variables: Variables) -> str | None:
    steps = _writes(fault)
    if not (steps and fault.intact and fault.kind == "saved-mutated"):
        return None
    if fault.tensor and fault.tensor.is_view and all(map(_writes_a_slice, steps)):
        return (
            "The saved values are intact: the write went to another slice of the same storage. "
            "PyTorch counts writes for the whole storage, and cannot tell."
        )
    return None


def _same_values(fault: Fault, variables: Variables) -> str | None:
    steps = _writes(fault)
    if not steps or fault.kind != "saved-mutated" or _values_intact(fault, variables):
        return None
    if all(step.op in _SHAPE_ONLY for step in steps):
        return f"`{steps[0].op}` changes only the shape, but PyTorch counts it as a write."
    if fault.intact:
        return (
            "The saved values are intact, but PyTorch counts writes, and does not compare values."
        )
    return None


def _writes(fault: Fault) -> list[Step]:
    return [] if fault.kind == "freed-graph" else [write.step for write in fault.writes]


def _writes_a_slice(step: Step) -> bool:
    node = step.node
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        node = node.func.value
    target = node.target if isinstance(node, ast.AugAssign) else node
    if not isinstance(target, ast.Subscript):
        return False
    return not (isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str))


def _on_same_line(first: Step, second: Step) -> bool:
    one, other = first.place, second.place
    return bool(one and other and (one.code, one.function) == (other.code, other.function))


def _in_another_forward(saved: Step, write: Step) -> bool:
    """Whether they part ways above a module's call, or within it in the wrong order."""
    if saved.modules[0] != write.modules[0]:
        return False
    passes = {each.loop: each.number for each in saved.iterations}
    if any(passes.get(each.loop, each.number) != each.number for each in write.iterations):
        return True
    inside_module = False
    for one, other in zip(saved.stack, write.stack, strict=False):
        if (one.filename, one.line) != (other.filename, other.line):
            return not inside_module or (one.function == other.function and other.line < one.line)
        inside_module |= one.function.endswith("_call_impl")
    return False


_RULES: dict[str, Callable[[Fault, Variables], str | None]] = {
    "carried-graph": _carried_graph,
    "optimizer-step": _optimizer_step,
    "inplace-flag": _inplace_flag,
    "buffer-refresh": _buffer_refresh,
    "slice-loop": _slice_loop,
    "other-slice": _values_intact,
    "same-values": _same_values,
}
