"""What else the reader should know, about one finding and about the whole run."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.code.source import Place
from inplace_magic.diagnose import reasons
from inplace_magic.diagnose.variables import Variables
from inplace_magic.options import Options
from inplace_magic.quantities import counted, format_bytes
from inplace_magic.trace import Fault, Trace

_UNSEEN_ROUTES = (
    "code that ran outside the check, such as an unchecked cell; another thread; TorchScript, "
    "compiled code or a C++ extension; `set_`; or backward adding to a `.grad`"
)


def about_finding(group: list[Fault], variables: Variables, options: Options) -> tuple[str, ...]:
    fault = group[0]
    return (
        *_aliasing(variables),
        *([f"{reasons.SILENT[fault.route][0]}."] if fault.route else []),
        *_iterations(fault),
        *_gaps(fault, options),
        *_outcome(group, options),
    )


def about_run(trace: Trace) -> Iterator[str]:
    if trace.options.keep_going:
        passed = [f for f in trace.faults if f.kind == "saved-mutated" and f.true_gradient]
        if passed:
            place = passed[0].needed.place if passed[0].needed else None
            yield (
                f"Plain PyTorch would have stopped{f' at {place}' if place else ''}. --keep-going "
                "gave backward the values as they were saved, which departs from a plain run."
            )
        if trace.faults:
            size = format_bytes(trace.copied_bytes)
            yield f"The copies for --keep-going took {size} at their peak."
    if trace.options.eager:
        yield "--eager ran any compiled code uncompiled, so results can differ from a plain run's."


def _aliasing(variables: Variables) -> Iterator[str]:
    if variables.links:
        chain = "; ".join(link.text for link in variables.links)
        yield f"{chain[0].upper()}{chain[1:]}."
    elif variables.saved and variables.written and variables.saved != variables.written:
        yield f"`{variables.written}` and `{variables.saved}` share the same memory."


def _iterations(fault: Fault) -> Iterator[str]:
    if not (fault.saved and fault.writes):
        return
    write = fault.writes[0].step
    saved_in = {each.loop: each.number for each in fault.saved.iterations}
    for each in write.iterations:
        if saved_in.get(each.loop, each.number) != each.number:
            verb = "freed" if fault.kind == "freed-graph" else "overwritten"
            yield (
                f"It was saved in iteration {saved_in[each.loop]} and {verb} in iteration "
                f"{each.number}, counting from 1."
            )
            return
    needed_in = {each.loop: each.number for each in fault.needed.iterations} if fault.needed else {}
    for loop, number in saved_in.items():
        if needed_in.get(loop, number) != number:
            yield (
                f"It was saved in iteration {number} and needed in iteration {needed_in[loop]}, "
                "counting from 1."
            )
            return


def _gaps(fault: Fault, options: Options) -> Iterator[str]:
    """What the check did not see, so that the reader does not take silence for innocence."""
    if fault.saved is None and not fault.refusal:
        yield "The op that saved it ran outside the check, so its line is not known."
    if fault.kind == "freed-graph":
        if not fault.writes:
            yield "Which backward freed it is not known: it may have run outside the check."
    elif fault.route == "outside" and not fault.writes:
        yield (
            "The write was not seen. It can have come through NumPy, a raw pointer or a C++ "
            "extension, from another thread, or from code that ran outside the check."
        )
    elif not fault.writes:
        yield f"The write was not seen, so no line is blamed. It can be from {_UNSEEN_ROUTES}."
    elif fault.unseen_writes:
        yield f"There were further writes that were not seen. They can be from {_UNSEEN_ROUTES}."
    if fault.log_overflowed:
        yield "More lines wrote to this memory than the log keeps, so some may be missing."
    in_compiled = any(
        write.step.inside("torch/_dynamo/") or write.step.inside("torch/_functorch/_aot")
        for write in fault.writes
    )
    blind = not fault.writes and fault.kind != "freed-graph"
    if fault.compiled and not options.eager and (blind or fault.unseen_writes or in_compiled):
        yield "Writes inside `torch.compile` cannot be seen. Add --eager to get their lines."
    for write in fault.writes:
        if write.step.place is None:
            yield f"The write (`{write.step.op}`) was made by code whose source is not available."
        elif _is_out_of_date(write.step.place) and fault.route != "outside":
            yield f"{write.step.place.label} may have been edited since it was imported."


def _is_out_of_date(place: Place) -> bool:
    """The running code's position matches no expression in the file."""
    return place.node is None and bool(place.document and place.document.source.path)


def _outcome(group: list[Fault], options: Options) -> Iterator[str]:
    fault = group[0]
    if fault.severity == "latent" and fault.needed:
        yield "The backward that failed stopped before it got here, and would have failed here too."
    others = sum(each.count for each in group if each.severity != fault.severity)
    if others:
        tensors = counted(others, "more saved tensor")
        yield f"The same code spoiled {tensors}, which backward has not reached."
    if options.keep_going and fault.severity == "error" and not fault.true_gradient:
        yield "--keep-going has no copy that could help here."
