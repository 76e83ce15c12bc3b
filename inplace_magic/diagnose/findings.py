"""Words a group of faults as a finding, and puts findings in a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose import flows, loop, notes
from inplace_magic.diagnose.aliases import Link
from inplace_magic.diagnose.groups import Group, lines_to_change
from inplace_magic.diagnose.kinds.base import AnyDiagnosis
from inplace_magic.diagnose.labels import Event, Labeller
from inplace_magic.diagnose.places import pass_place
from inplace_magic.diagnose.wording import op_name, quoted
from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.report import Finding, Report, TensorInfo
from inplace_magic.trace import Overwritten, SilentWrite, Trace, UnsavedWrite

MAX_SAVED_LABELS = 4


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


def explain(group: Group, examined: Group, trace: Trace) -> Diagnosis:
    """Any document that the finding cites joins `trace.documents`."""
    others = tuple(each for each in examined if each not in group)
    accepted = group[0].is_accepted(trace.options)
    return Diagnosis(_finding(group, trace), tuple(group), others, accepted)


def assemble(trace: Trace, diagnoses: Sequence[Diagnosis]) -> Report:
    options = trace.options
    flags = {"deep": options.deep, "keep-going": options.keep_going, "eager": options.eager}
    findings, warnings, accepted = [], [], []
    for diagnosis in diagnoses:
        finding = diagnosis.finding
        if trace.graph is None:
            finding = _without_boxes(finding)
        if diagnosis.accepted:
            accepted.append(finding)
        elif finding.severity == "warning":
            warnings.append(finding)
        else:
            findings.append(finding)
    line_flows = flows.by_line(trace.flows, trace.documents)
    return Report(
        sources={key: document.source for key, document in trace.documents.items()},
        findings=tuple(findings),
        accepted=tuple(accepted),
        notes=(*notes.about_run(trace), *trace.notes),
        graph=trace.graph,
        flags=tuple(f"--{name}" for name, chosen in flags.items() if chosen),
        operations=trace.operations,
        backwards=trace.backwards,
        rank=trace.rank,
        flows=line_flows,
        inconclusive=tuple(notes.reasons_for_doubt(trace)),
        warnings=tuple(warnings),
    )


def _finding(group: Group, trace: Trace) -> Finding:
    lead = group[0]
    met = [each for each in group if each.fault.severity == lead.fault.severity]
    labeller = Labeller(trace.documents)
    return Finding(
        lead.fault.kind,
        lead.fault.severity,
        lead.headline(),
        labeller.labels([*_saves(met, trace), *_with_other_steps(group)]),
        count=max(each.fault.runs for each in met),
        variable=lead.variables.name,
        tensor=_named_tensor(lead),
        reason=lead.reason(),
        advice=lead.advice(),
        causes=tuple(filter(None, (cause.reported() for cause in lead.causes))),
        notes=(
            *notes.edited_files(lead.calls),
            *lead.notes(trace),
            *_outcome(group, trace.options),
        ),
        timeline=tuple(map(labeller.moment, lead.timeline())),
        damaged=tuple(dict.fromkeys(box for each in group for box in each.fault.boxes)),
        true_gradient=all(each.true_gradient for each in met),
        loop=loop.order_of(group, trace),
        gradient_error=_error_size(lead),
    )


def _error_size(diagnosis: AnyDiagnosis) -> float | None:
    fault = diagnosis.fault
    return fault.error_size if isinstance(fault, SilentWrite | UnsavedWrite) else None


def _named_tensor(lead: AnyDiagnosis) -> TensorInfo | None:
    """`nn.Linear` saves the transpose of its weight, and the finding names the weight itself."""
    if lead.tensor is None:
        return None
    fault, info = lead.fault, lead.tensor.info
    module = lead.saved_by.module if lead.saved_by else None
    is_transpose = (
        isinstance(fault, Overwritten)
        and fault.saving.slot in ("mat2", None)
        and module is not None
        and module.kind == "Linear"
        and lead.tensor.owner == "parameter"
        and len(info.shape) == 2
        and any(x == lead.variables.name and x.step == "weight" for x in lead.tensor.aliases)
    )
    if is_transpose:
        return dataclasses.replace(info, shape=info.shape[::-1])
    return info


def _with_other_steps(group: Group) -> list[Event | Link]:
    """The lead's labels, and one for each further line that updated a weight in its graph."""
    events = list(group[0].labels())
    labelled = lines_to_change(group[0])
    for each in group[1:]:
        lines = lines_to_change(each)
        if lines <= labelled:
            continue
        labelled |= lines
        for call in each.culprits:
            text = f"overwrites {quoted(each.variables.name, 'a weight')} too"
            if each.fault.severity == "error":
                event = Event("write", call, f"{text} ({op_name(call)})")
            else:
                event = Event("also", call, text)
            events.insert(_position_of(call.time, events), event)
    return events


def _position_of(time: int, events: Sequence[Event | Link]) -> int:
    for position, event in enumerate(events):
        if isinstance(event, Event) and event.call and event.call.time > time:
            return position
    return len(events)


def _saves(met: Group, trace: Trace) -> list[Event]:
    """One for each line that saved a tensor which the fault spoiled."""
    by_line: dict[str, Event] = {}
    for each in met:
        if each.saved_by is None:
            continue
        event, needed = each.saved_label(), each.fault.needed
        # The passes of one network share the lines of its `forward`, and only one may be stale.
        if needed and needed.time in trace.snapshots:
            event = dataclasses.replace(event, within=pass_place(each.saved_by, needed))
        by_line.setdefault(str(each.saved_by.place), event)
    return list(by_line.values())[:MAX_SAVED_LABELS]


def _outcome(group: Group, options: Options) -> Iterator[str]:
    fault = group[0].fault
    if fault.severity == "latent" and fault.needed:
        yield "The backward that failed stopped before it got here, and would have failed here too."
    others = sum(each.fault.count for each in group if each.fault.severity != fault.severity)
    if others and fault.traits.culprit == "write":
        tensors = counted(others, "more saved tensor")
        yield f"The same code spoiled {tensors}, which backward has not reached."
    if options.keep_going and fault.severity == "error" and not group[0].true_gradient:
        yield "--keep-going has no copy that could help here."


def _without_boxes(finding: Finding) -> Finding:
    labels = tuple(dataclasses.replace(label, box=None) for label in finding.labels)
    return dataclasses.replace(finding, labels=labels, damaged=())
