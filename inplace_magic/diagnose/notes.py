"""The notes that several kinds of fault share, and those about the whole run.

Many say what the check did not see, so that the reader does not take silence for innocence.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from inplace_magic.diagnose.variables import Variables
from inplace_magic.own_faults import OWN_FAULT
from inplace_magic.quantities import format_bytes
from inplace_magic.trace import SavedMutated, TorchCall, Trace

_UNSEEN_ROUTES = (
    "code that ran outside the check, such as an unchecked cell; a thread that was started "
    "before it; TorchScript, compiled code or a C++ extension; `set_`; or backward adding to a "
    "`.grad`"
)
SAVE_NOT_SEEN = "The op that saved it ran outside the check, so its line is not known."


def about_run(trace: Trace) -> Iterator[str]:
    if trace.options.keep_going and any(fault.traits.culprit == "write" for fault in trace.faults):
        yield from _departure(trace)
        yield f"The copies for --keep-going took {format_bytes(trace.copied_bytes)} at their peak."
    if trace.options.eager:
        yield "--eager ran any compiled code uncompiled, so results can differ from a plain run's."


def reasons_for_doubt(trace: Trace) -> Iterator[str]:
    for message in trace.unexplained:
        yield f'PyTorch raised an error that this check cannot explain ("{message}")'
    if any(note.startswith(OWN_FAULT) for note in trace.notes):
        yield OWN_FAULT


def _departure(trace: Trace) -> Iterator[str]:
    for fault in trace.faults:
        if isinstance(fault, SavedMutated) and fault.true_gradient:
            where = ""
            if fault.needed and fault.needed.place:
                where = f" at {fault.needed.place}"
            yield (
                f"Plain PyTorch would have stopped{where}. --keep-going "
                "gave backward the values as they were saved, which departs from a plain run."
            )
            return


def aliasing(variables: Variables) -> Iterator[str]:
    if variables.links:
        chain = "; ".join(link.text for link in variables.links)
        yield f"{chain[0].upper()}{chain[1:]}."
    elif variables.saved != variables.written and variables.both_were_seen:
        yield f"`{variables.written}` and `{variables.saved}` share the same memory."


def iterations(
    save: TorchCall | None, culprits: Sequence[TorchCall], verb: str, needed: TorchCall | None
) -> Iterator[str]:
    """`verb` is what the culprits did to the saved tensor."""
    if save is None or not culprits:
        return
    numbers = save.differing_iterations(culprits[0])
    if numbers is None and needed is not None:
        numbers, verb = save.differing_iterations(needed), "needed"
    if numbers is not None:
        yield (
            f"It was saved in iteration {numbers[0]} and {verb} in iteration {numbers[1]}, "
            "counting from 1."
        )


def unseen_writes(culprits: Sequence[TorchCall], *, further: bool) -> Iterator[str]:
    if not culprits:
        yield f"The write was not seen, so no line is blamed. It can be from {_UNSEEN_ROUTES}."
    elif further:
        yield f"There were further writes that were not seen. They can be from {_UNSEEN_ROUTES}."


def compiled_code(culprits: Sequence[TorchCall], trace: Trace, *, unseen: bool) -> Iterator[str]:
    """`unseen` is whether some write is missing from `culprits`."""
    if not trace.compiled or trace.options.eager:
        return
    if unseen or any(call.runs_inside("compiler") for call in culprits):
        yield "Writes inside `torch.compile` cannot be seen. Add --eager to get their lines."


def missing_source(culprits: Sequence[TorchCall]) -> Iterator[str]:
    for call in culprits:
        if call.place is None and call.edited_place is None:
            yield f"The write (`{call.op}`) was made by code whose source is not available."


def edited_files(calls: Sequence[TorchCall]) -> Iterator[str]:
    places = filter(None, (call.edited_place for call in calls))
    for label in dict.fromkeys(place.label for place in places):
        yield (
            f"{label} has changed since it was imported, so none of its lines is blamed. Restart "
            "Python, or reload the module and make its objects anew, and run the check again."
        )
