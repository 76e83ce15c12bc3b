"""The well-known stories behind a write, as frozen data.

The sentence in the report, the advice and the fixes all follow from the same object, so they
cannot disagree about what happened.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from inplace_magic.diagnose.target import Target, writes_a_slice
from inplace_magic.diagnose.variables import Variables
from inplace_magic.diagnose.wording import quoted
from inplace_magic.report import Cause
from inplace_magic.source import syntax
from inplace_magic.trace import (
    CalledModule,
    Overwritten,
    SavedMutated,
    SilentWrite,
    TorchCall,
    Write,
)


class TypedCause:
    """One story behind a fault, with the evidence that its fixes need."""

    def reported(self) -> Cause | None:
        """Its entry in the report. None where the finding says as much already."""
        return None

    def advice(self) -> str | None:
        """What to do about it. None leaves that to the next cause, or to the kind of fault."""
        return None


@dataclass(frozen=True)
class Story(TypedCause):
    """A cause whose words are settled when it is recognised."""

    name: str
    text: str  # empty where the finding says as much already
    remedy: str | None

    def reported(self) -> Cause | None:
        return Cause(self.name, self.text) if self.text else None

    def advice(self) -> str | None:
        return self.remedy


@dataclass(frozen=True)
class InplaceFlag(Story):
    """A module or a function writes because it was given `inplace=True`."""

    write: Write
    module: CalledModule | None  # None for a function
    is_first_write: bool


def inplace_flag(writes: Sequence[Write]) -> InplaceFlag | None:
    for write in writes:
        module = write.call.module
        if module and module.inplace:
            where = "" if module.path == module.kind else f" at `{module.path}`"
            text = f"The {module.kind}{where} has `inplace=True`, so it overwrites its input."
        elif syntax.keyword_of(write.call.node, "inplace"):
            module = None
            text = f"`inplace=True` makes {write.call.op} overwrite its input."
        else:
            continue
        remedy = "Set `inplace=False` there."
        return InplaceFlag("inplace-flag", text, remedy, write, module, write is writes[0])
    return None


def buffer_refresh(fault: Overwritten, buffer: str | None) -> Story | None:
    """A later forward writes to a module's buffer, which an earlier forward had saved."""
    save = fault.saving.call
    if not (save and fault.tensor and fault.tensor.owner == "buffer"):
        return None
    name = quoted(buffer, "a buffer")
    remedy = (
        "Call backward before the next forward, or let each forward use its own copy of the buffer."
    )
    for write in fault.write_calls:
        if write.runs_inside("distributed-data-parallel"):
            text = (
                f"DistributedDataParallel copies rank 0's buffers over {name} at the start of each "
                "forward (`broadcast_buffers=True`), and the previous forward had saved it."
            )
            return Story("buffer-refresh", text, remedy)
        if _in_another_forward(save, write):
            text = f"A later forward refreshes the buffer {name}, which an earlier one had saved."
            return Story("buffer-refresh", text, remedy)
    return None


def _in_another_forward(save: TorchCall, write: TorchCall) -> bool:
    """Whether they part ways above a module's call, or within it in the wrong order."""
    if not save.modules or save.modules[:1] != write.modules[:1]:
        return False
    if save.differing_iterations(write):
        return True
    module_calls = save.depths_of("module-call")
    for depth, (one, other) in enumerate(zip(save.stack, write.stack, strict=False)):
        if (one.filename, one.line) != (other.filename, other.line):
            inside_module = any(outer < depth for outer in module_calls)
            return not inside_module or (one.function == other.function and other.line < one.line)
    return False


@dataclass(frozen=True)
class SliceLoop(Story):
    """A loop fills a tensor slice by slice, and reads from it as it goes."""

    write: Write


def slice_loop(fault: Overwritten, filled: str | None, target: Target | None) -> SliceLoop | None:
    save = fault.saving.call
    for write in fault.writes:
        if not (save and _share_a_loop(save, write.call, fault) and writes_a_slice(write.call)):
            continue
        is_an_item = target is not None and target.write is write and target.is_whole
        if is_an_item or _is_new_in_each_iteration(write.call, filled):
            continue
        text = (
            f"The loop fills {quoted(filled, 'one tensor')} slice by slice while it "
            "reads from it. All of its slices count their writes together."
        )
        remedy = (
            "Collect the pieces in a list and `torch.stack` them after the loop, or `.clone()` "
            "what the loop reads."
        )
        return SliceLoop("slice-loop", text, remedy, write)
    return None


def _share_a_loop(save: TorchCall, write: TorchCall, fault: Overwritten) -> bool:
    """The training loop does not count, if one of its iterations holds the whole fault."""
    loops = save.loops & write.loops
    if fault.needed and not save.differing_iterations(write):
        loops -= fault.needed.loops
    return bool(loops)


def _is_new_in_each_iteration(write: TorchCall, name: str | None) -> bool:
    """Whether the tensor is made inside the innermost loop around the write."""
    place = write.place
    if name is None or place is None or place.document is None or place.node is None:
        return False
    index = place.document.index
    binding = index.last_binding(place.node, name)
    value = syntax.value_of(binding, name) if binding else None
    if binding is None or value is None or syntax.is_variable(value) or syntax.shared_with(value):
        return False
    loops = (each for each in index.ancestors(place.node) if isinstance(each, ast.For | ast.While))
    loop = next(loops, None)
    if loop is None:
        return not isinstance(index.scope_of(place.node), ast.Module)
    return index.is_inside(binding, loop)


def harmless_write(fault: Overwritten) -> Story | None:
    """The write moved the version counter, and changed none of the saved values."""
    calls = fault.write_calls
    if not (calls and isinstance(fault, SavedMutated)):
        return None
    if fault.intact and fault.tensor and fault.tensor.is_part and all(map(writes_a_slice, calls)):
        text = (
            "The saved values are intact: the write went to another slice of the same storage. "
            "PyTorch counts writes for the whole storage, and cannot tell."
        )
        return Story("other-slice", text, None)
    if all(call.op in syntax.RESHAPING for call in calls):
        text = f"`{calls[0].op}` changes only the shape, but PyTorch counts it as a write."
    elif fault.intact:
        text = (
            "The saved values are intact, but PyTorch counts writes, and does not compare values."
        )
    else:
        return None
    return Story("same-values", text, None)


@dataclass(frozen=True)
class EarlyStep(Story):
    """Training updated the weights while a backward still needed the old ones."""

    call: TorchCall  # the first update
    by_optimizer: bool  # and not only by hand, by `load_state_dict` or by weight averaging


def early_step(fault: Overwritten, variables: Variables) -> EarlyStep | None:
    updates = [write.call for write in fault.writes if _is_update(write, fault)]
    if not updates:
        return None
    if not any(map(_is_optimizer_step, updates)):
        name = quoted(variables.written or variables.name, "the weight")
        remedy = (
            f"Run the forward again after {name} changes, or take this forward's gradient "
            "before it does."
        )
        return EarlyStep("update", "", remedy, updates[0], by_optimizer=False)
    name = quoted(variables.name, "the weight")
    effect = f"so {name} no longer has the values that the forward used"
    if fault.intact:  # as at a learning rate of 0, where a warm-up starts
        effect = f"which counts as a write to {name}"
    text = f"An optimizer stepped between this forward and its backward, {effect}."
    remedy = (
        "Run the forward again after the step, or step only after every backward that uses it, "
        "with `inputs=` to keep each loss to its own parameters."
    )
    return EarlyStep("optimizer-step", text, remedy, updates[0], by_optimizer=True)


def old_graph(fault: Overwritten) -> Story | None:
    """Training has moved on from a graph that is still alive, and that no backward has entered."""
    if fault.severity != "latent" or fault.needed:
        return None
    is_update = any(_is_update(write, fault) for write in fault.writes)
    if not (is_update or changes_a_weight(fault) or _updates_a_buffer(fault)):
        return None
    text = (
        "The model has been updated since this graph was built. That does no harm unless "
        "backward is called on it."
    )
    return Story("old-graph", text, None)


def changes_a_weight(fault: Overwritten) -> bool:
    """Whether a leaf is changed outside of any forward, which usually means too early."""
    return bool(fault.writes) and not fault.writes[0].call.modules and _is_leaf(fault)


def _is_update(write: Write, fault: Overwritten) -> bool:
    call = write.call
    # The closure of a user's own optimizer is told from its arithmetic by what it writes to.
    is_activation = write.grad_enabled and fault.tensor is not None and not fault.tensor.is_leaf
    if call.runs_inside("optimizer") and not is_activation:
        return True
    if any(place.function.endswith("load_state_dict") for place in call.stack):
        return True
    if call.place is None or call.place.statement is None:
        return False
    return _is_leaf(fault) and syntax.mentions_gradient(call.place.statement)


def _is_optimizer_step(call: TorchCall) -> bool:
    in_step = any(place.function.endswith(".step") for place in call.stack)
    return in_step and call.runs_inside("optimizer")


def _is_leaf(fault: Overwritten) -> bool:
    return fault.tensor is not None and fault.tensor.is_leaf


def _updates_a_buffer(fault: Overwritten) -> bool:
    """Any other write by a module's own forward may well spoil every graph that it builds."""
    if isinstance(fault, SilentWrite) and fault.route == "statistics":
        return True
    if fault.tensor is None or fault.tensor.owner != "buffer" or not fault.writes:
        return False
    return not any(write.call.modules for write in fault.writes)


# The order of the lines in the source then says nothing of the order in which they run.
OTHER_THREAD = Story(
    "other-thread",
    "Another thread wrote to it between the forward and backward.",
    "Let that thread write only after this backward. If the threads train one model, have each "
    "hold the same lock from its forward until after its step.",
)


def is_by_another_thread(fault: Overwritten) -> bool:
    own = {call.thread for call in (fault.saving.call, fault.needed) if call is not None}
    return bool(own) and any(write.call.thread not in own for write in fault.writes)
