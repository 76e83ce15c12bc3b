"""Groups faults into findings, and findings into a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose import flows, notes
from inplace_magic.diagnose.flows import SourceLine
from inplace_magic.diagnose.kinds import KindDiagnosis
from inplace_magic.diagnose.labels import Event, Labeller
from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.report import Finding, Report
from inplace_magic.trace import Trace

Group = Sequence[KindDiagnosis]

MAX_SAVED_LABELS = 4


@dataclass(frozen=True)
class Diagnosis:
    """One finding, with what was decided about each fault behind it."""

    finding: Finding
    faults: tuple[KindDiagnosis, ...]
    others: tuple[KindDiagnosis, ...]  # the rest of the check's faults, which a fix may also repair
    accepted: bool

    @property
    def lead(self) -> KindDiagnosis:
        """The fault that the finding tells of."""
        return self.faults[0]


def grouped(examined: Group) -> list[Group]:
    """One group for each set of lines to change: a `step()` spoils a tensor in every layer."""
    groups: list[tuple[set[SourceLine], list[KindDiagnosis]]] = []
    for each in sorted(examined, key=lambda d: (d.fault.severity != "error", -len(d.culprits))):
        lines = _lines_to_change(each)
        for known, group in groups:
            alike = type(group[0]) is type(each) and bool(group[0].culprits) == bool(each.culprits)
            if alike and (lines == known or (lines and lines <= known)):
                group.append(each)
                break
        else:
            groups.append((lines, [each]))
    return sorted((group for _, group in groups), key=_order)


def explain(group: Group, examined: Group, trace: Trace) -> Diagnosis:
    """Any document that the finding cites joins `trace.documents`."""
    others = tuple(each for each in examined if each not in group)
    accepted = group[0].is_accepted(trace.options)
    return Diagnosis(_finding(group, trace), tuple(group), others, accepted)


def assemble(trace: Trace, diagnoses: Sequence[Diagnosis]) -> Report:
    options = trace.options
    flags = {"deep": options.deep, "keep-going": options.keep_going, "eager": options.eager}
    findings, accepted = [], []
    for diagnosis in diagnoses:
        finding = diagnosis.finding
        if trace.graph is None:
            finding = _without_boxes(finding)
        if diagnosis.accepted:
            accepted.append(finding)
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
    )


def _order(group: Group) -> tuple[bool, int]:
    lead = group[0]
    first = next(iter(lead.culprits), lead.fault.needed)
    return lead.fault.severity != "error", first.time if first else 0


def _lines_to_change(diagnosis: KindDiagnosis) -> set[SourceLine]:
    lines = set()
    for call in diagnosis.culprits or [diagnosis.saved_by]:
        if call and call.place and call.place.document:
            lines.add((call.place.document.key, call.place.line))
    return lines


def _finding(group: Group, trace: Trace) -> Finding:
    lead = group[0]
    met = [each for each in group if each.fault.severity == lead.fault.severity]
    labeller = Labeller(trace.documents)
    return Finding(
        lead.fault.kind,
        lead.fault.severity,
        lead.headline(),
        labeller.labels([*_saves(met), *lead.labels()]),
        count=sum(each.fault.count for each in met),
        variable=lead.variables.name,
        tensor=lead.tensor.info if lead.tensor else None,
        reason=lead.reason(),
        advice=lead.advice(),
        causes=tuple(filter(None, (cause.reported() for cause in lead.causes))),
        notes=(*lead.notes(trace), *_outcome(group, trace.options)),
        timeline=tuple(map(labeller.moment, lead.timeline())),
        damaged=tuple(dict.fromkeys(box for each in group for box in each.fault.boxes)),
        true_gradient=all(each.true_gradient for each in met),
    )


def _saves(met: Group) -> list[Event]:
    """One for each line that saved a tensor which the fault spoiled."""
    by_line: dict[str, Event] = {}
    for each in met:
        if each.saved_by:
            by_line.setdefault(str(each.saved_by.place), each.saved_label())
    return list(by_line.values())[:MAX_SAVED_LABELS]


def _outcome(group: Group, options: Options) -> Iterator[str]:
    fault = group[0].fault
    if fault.severity == "latent" and fault.needed:
        yield "The backward that failed stopped before it got here, and would have failed here too."
    others = sum(each.fault.count for each in group if each.fault.severity != fault.severity)
    if others:
        tensors = counted(others, "more saved tensor")
        yield f"The same code spoiled {tensors}, which backward has not reached."
    if options.keep_going and fault.severity == "error" and not group[0].true_gradient:
        yield "--keep-going has no copy that could help here."


def _without_boxes(finding: Finding) -> Finding:
    labels = tuple(dataclasses.replace(label, box=None) for label in finding.labels)
    return dataclasses.replace(finding, labels=labels, damaged=())
