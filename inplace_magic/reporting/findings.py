"""Gathers the faults that the same lines are to blame for, and words each group as a finding."""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose import wording
from inplace_magic.diagnose.frames import pass_place
from inplace_magic.diagnose.labels import Event, Labeller
from inplace_magic.kinds.base import AnyDiagnosis
from inplace_magic.quantities import counted
from inplace_magic.report import Finding, Report, TensorInfo
from inplace_magic.reporting import learning, loop
from inplace_magic.trace import Overwritten, SavedMutated, SilentWrite, Trace

MAX_SAVED_LABELS = 4

Group = Sequence[AnyDiagnosis]


@dataclass(frozen=True)
class Diagnosis:
    """One finding, with what was decided about each fault behind it."""

    finding: Finding
    faults: tuple[AnyDiagnosis, ...]
    others: tuple[AnyDiagnosis, ...]  # the rest of the check's faults, which a fix may also repair
    accepted: bool

    @property
    def lead(self) -> AnyDiagnosis:
        """The fault that the finding tells of."""
        return self.faults[0]


def assemble(trace: Trace, diagnoses: Sequence[Diagnosis]) -> Report:
    options = trace.options
    flags = {"deep": options.deep, "keep-going": options.keep_going, "eager": options.eager}
    findings, warnings, accepted = [], [], []
    for diagnosis in diagnoses:
        finding = diagnosis.finding
        if diagnosis.accepted:
            accepted.append(finding)
        elif finding.severity == "warning":
            warnings.append(finding)
        else:
            findings.append(finding)
    line_flows = wording.by_line(trace.flows, trace.documents)
    rows = learning.rows_of(trace)
    return Report(
        sources={key: document.source for key, document in trace.documents.items()},
        findings=tuple(findings),
        accepted=tuple(accepted),
        notes=(*wording.about_run(trace), *trace.notes),
        graph=trace.graph,
        flags=tuple(f"--{name}" for name, chosen in flags.items() if chosen),
        operations=trace.operations,
        backwards=trace.backwards,
        rank=trace.rank,
        flows=line_flows,
        inconclusive=tuple(wording.reasons_for_doubt(trace)),
        warnings=tuple(warnings),
        learning=rows,
        steps=trace.steps,
    )


def explain(group: Group, examined: Group, trace: Trace) -> Diagnosis:
    """Any document that the finding cites joins `trace.documents`."""
    lead = group[0]
    met = [member for member in group if member.fault.severity == lead.fault.severity]
    # A step also spoils the graphs of other losses, which this backward never reaches.
    needed = [member for member in group if member.fault.needed] or group
    damaged = dict.fromkeys(box for member in needed for box in member.fault.boxes)
    labeller = Labeller(trace)
    finding = Finding(
        lead.fault.kind,
        lead.fault.severity,
        lead.headline(),
        labeller.labels([*_saves(met), *_with_other_steps(group)]),
        count=max(diagnosis.fault.runs for diagnosis in met),
        variable=lead.variables.name,
        tensor=_named_tensor(lead),
        reason=lead.reason(),
        advice=lead.advice(),
        causes=tuple(filter(None, (cause.reported() for cause in lead.causes))),
        notes=tuple(_notes(group)),
        timeline=tuple(map(labeller.moment, lead.timeline())),
        damaged=tuple(damaged) if trace.graph else (),
        true_gradient=all(diagnosis.fault.true_gradient for diagnosis in met),
        loop=tuple(map(labeller.moment, loop.order_of(group))),
        gradient_error=lead.fault.error_size,
    )
    others = tuple(diagnosis for diagnosis in examined if diagnosis not in group)
    return Diagnosis(finding, tuple(group), others, lead.is_accepted())


def _named_tensor(lead: AnyDiagnosis) -> TensorInfo | None:
    """`nn.Linear` saves the transpose of its weight, and the finding names the weight itself."""
    fault = lead.fault
    if fault.tensor is None:
        return None
    info = fault.tensor.info
    module = lead.saved_by.module if lead.saved_by else None
    is_transpose = (
        isinstance(fault, Overwritten)
        and fault.saving.slot in ("mat2", None)
        and module is not None
        and module.kind == "Linear"
        and fault.tensor.owner == "parameter"
        and len(info.shape) == 2
        and any(x == lead.variables.name and x.step == "weight" for x in fault.tensor.aliases)
    )
    if is_transpose:
        return dataclasses.replace(info, shape=info.shape[::-1])
    return info


def _with_other_steps(group: Group) -> list[Event]:
    """The lead's labels, and one for each further line that updated a weight in its graph."""
    events = list(group[0].labels())
    labelled = set(group[0].lines_to_change)
    for member in group[1:]:
        if member.lines_to_change <= labelled:
            continue
        labelled |= member.lines_to_change
        for call in member.culprits:
            text = f"overwrites {wording.quoted(member.variables.name, 'a weight')} too"
            event = Event("write" if member.fault.severity == "error" else "also", call, text)
            bisect.insort(events, event, key=lambda event: event.time)
    return events


def _saves(met: Group) -> list[Event]:
    """One for each line that saved a tensor which the fault spoiled."""
    by_line: dict[str, Event] = {}
    for diagnosis in met:
        save, needed = diagnosis.saved_by, diagnosis.fault.needed
        if save is None:
            continue
        within = None
        # The passes of one network share the lines of its `forward`, and only one may be stale.
        if needed and needed.time in diagnosis.trace.snapshots:
            within = pass_place(save, needed)
        event = Event("saved", save, diagnosis.at_the_save, within=within)
        by_line.setdefault(str(save.place), event)
    return list(by_line.values())[:MAX_SAVED_LABELS]


def _notes(group: Group) -> Iterator[str]:
    lead, fault = group[0], group[0].fault
    yield from wording.edited_files(lead.calls)
    yield from lead.variables.notes
    yield from lead.notes()
    if fault.severity == "latent" and fault.needed:
        yield "The backward that failed stopped before it got here, and would have failed here too."
    others = sum(member.fault.count for member in group if member.fault.severity != fault.severity)
    if others and fault.traits.culprit == "write":
        tensors = counted(others, "more saved tensor")
        yield f"The same code spoiled {tensors}, which backward has not reached."
    if lead.trace.options.keep_going and fault.severity == "error" and not fault.true_gradient:
        yield "--keep-going has no copy that could help here."


def grouped(examined: Group) -> list[Group]:
    """One group for each set of lines to change: a `step()` spoils a tensor in every layer."""
    groups: list[list[AnyDiagnosis]] = []
    for diagnosis in sorted(examined, key=_claim_to_lead):
        if any(_is_an_echo(diagnosis, other) for other in examined):
            continue
        for group in groups:
            if _belongs_to(group, diagnosis):
                group.append(diagnosis)
                break
        else:
            groups.append([diagnosis])
    return sorted(groups, key=_order)


def _belongs_to(group: Group, diagnosis: AnyDiagnosis) -> bool:
    lead, lines = group[0], diagnosis.lines_to_change
    if lead.fault.traits.culprit != "write":  # each has parameters of its own
        return False
    if type(lead) is not type(diagnosis) or bool(lead.culprits) != bool(diagnosis.culprits):
        return False
    # One repair serves all the steps that spoil one backward's graph.
    backward = _spoiled_backward(lead)
    is_met = backward is not None and lead.fault.severity == "error"
    if is_met and backward == _spoiled_backward(diagnosis):
        return True
    if not lines:
        return not lead.lines_to_change
    return any(lines <= member.lines_to_change for member in group)


def _is_an_echo(diagnosis: AnyDiagnosis, other: AnyDiagnosis) -> bool:
    """Whether the other fault is the same write, and has more to say of it."""
    fault, save = diagnosis.fault, diagnosis.saved_by
    if diagnosis.lines_to_change != other.lines_to_change:
        return False
    if fault.severity == "warning" and diagnosis.culprits:
        # A collective that has also spoiled a saved tensor is an error, with the same fixes.
        return other.collective is not None and other.fault.severity == "error"
    # One op can save memory twice, as cuDNN's RNN does its weights and their flat buffer. The
    # buffer has a version counter of its own, but the write is one that PyTorch notices.
    if isinstance(fault, SilentWrite) and fault.route == "data" and save and other.saved_by:
        return isinstance(other.fault, SavedMutated) and other.saved_by.time == save.time
    return False


def _claim_to_lead(diagnosis: AnyDiagnosis) -> tuple[float, ...]:
    fault = diagnosis.fault
    return (
        fault.severity != "error",
        -len(diagnosis.lines_to_change),
        _spoiled_backward(diagnosis) is None,  # else it brings its step's other faults along
        -len(diagnosis.culprits),
        -(fault.error_size or 0),
    )


def _spoiled_backward(diagnosis: AnyDiagnosis) -> int | None:
    """The time of the backward that needs the tensor, if it is a weight that was updated."""
    fault, tensor = diagnosis.fault, diagnosis.fault.tensor
    if not (isinstance(fault, SavedMutated) and fault.needed and diagnosis.culprits):
        return None
    write = diagnosis.culprits[0]
    is_weight = tensor is not None and (tensor.is_leaf or tensor.owner == "parameter")
    if not write.modules and (is_weight or write.runs_inside("optimizer")):
        return fault.needed.time
    return None


def _order(group: Group) -> tuple[bool, int]:
    lead = group[0]
    first = next(iter(lead.culprits), lead.fault.needed)
    return lead.fault.severity != "error", first.time if first else 0
