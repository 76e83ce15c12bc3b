"""Gathers the faults that the same lines are to blame for, and words each group as a finding."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inplace_magic.diagnose import wording
from inplace_magic.diagnose.frames import pass_place, shown_place
from inplace_magic.diagnose.labels import Event, Labeller
from inplace_magic.diagnose.wording import SourceLine, quoted
from inplace_magic.kinds.base import AnyDiagnosis
from inplace_magic.options import Options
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


def explain(group: Group, examined: Group, trace: Trace) -> Diagnosis:
    """Any document that the finding cites joins `trace.documents`."""
    others = tuple(diagnosis for diagnosis in examined if diagnosis not in group)
    accepted = group[0].is_accepted()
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


def _finding(group: Group, trace: Trace) -> Finding:
    lead = group[0]
    met = [member for member in group if member.fault.severity == lead.fault.severity]
    # A step also spoils the graphs of other losses, which this backward never reaches.
    needed = [member for member in group if member.fault.needed] or group
    labeller = Labeller(trace.documents)
    return Finding(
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
        notes=(
            *wording.edited_files(lead.calls),
            *lead.variables.notes,
            *lead.notes(),
            *_outcome(group, trace.options),
        ),
        timeline=tuple(map(labeller.moment, lead.timeline())),
        damaged=tuple(dict.fromkeys(box for member in needed for box in member.fault.boxes)),
        true_gradient=all(diagnosis.true_gradient for diagnosis in met),
        loop=loop.order_of(group),
        gradient_error=lead.fault.error_size,
    )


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


def _with_other_steps(group: Group) -> list[Event]:
    """The lead's labels, and one for each further line that updated a weight in its graph."""
    events = list(group[0].labels())
    labelled = lines_to_change(group[0])
    for member in group[1:]:
        lines = lines_to_change(member)
        if lines <= labelled:
            continue
        labelled |= lines
        for call in member.culprits:
            text = f"overwrites {quoted(member.variables.name, 'a weight')} too"
            event = Event("write" if member.fault.severity == "error" else "also", call, text)
            events.insert(_position_of(call.time, events), event)
    return events


def _position_of(time: int, events: Sequence[Event]) -> int:
    for position, event in enumerate(events):
        if event.call and event.call.time > time:
            return position
    return len(events)


def _saves(met: Group) -> list[Event]:
    """One for each line that saved a tensor which the fault spoiled."""
    by_line: dict[str, Event] = {}
    for diagnosis in met:
        if diagnosis.saved_by is None:
            continue
        event, needed = diagnosis.saved_label(), diagnosis.fault.needed
        # The passes of one network share the lines of its `forward`, and only one may be stale.
        if needed and needed.time in diagnosis.trace.snapshots:
            event = dataclasses.replace(event, within=pass_place(diagnosis.saved_by, needed))
        by_line.setdefault(str(diagnosis.saved_by.place), event)
    return list(by_line.values())[:MAX_SAVED_LABELS]


def _outcome(group: Group, options: Options) -> Iterator[str]:
    fault = group[0].fault
    if fault.severity == "latent" and fault.needed:
        yield "The backward that failed stopped before it got here, and would have failed here too."
    others = sum(member.fault.count for member in group if member.fault.severity != fault.severity)
    if others and fault.traits.culprit == "write":
        tensors = counted(others, "more saved tensor")
        yield f"The same code spoiled {tensors}, which backward has not reached."
    if options.keep_going and fault.severity == "error" and not group[0].true_gradient:
        yield "--keep-going has no copy that could help here."


def _without_boxes(finding: Finding) -> Finding:
    labels = tuple(dataclasses.replace(label, box=None) for label in finding.labels)
    return dataclasses.replace(finding, labels=labels, damaged=())


def grouped(examined: Group) -> list[Group]:
    """One group for each set of lines to change: a `step()` spoils a tensor in every layer.

    The steps that spoil one backward's graph are one group too, since one repair serves them all.
    """
    groups: list[tuple[set[SourceLine], list[AnyDiagnosis]]] = []
    for each in sorted(_without_lesser_warnings(_without_echoes(examined)), key=_claim_to_lead):
        lines = lines_to_change(each)
        if each.fault.traits.culprit != "write":  # each has parameters of its own
            groups.append((set(), [each]))
            continue
        for known, group in groups:
            alike = type(group[0]) is type(each) and bool(group[0].culprits) == bool(each.culprits)
            if alike and (lines == known or (lines and lines <= known)):
                group.append(each)
                break
        else:
            groups.append((lines, [each]))
    return _steps_folded(sorted((group for _, group in groups), key=_order))


def _without_echoes(examined: Group) -> Group:
    """One op can save memory twice, as cuDNN's RNN does its weights and their flat buffer.

    The buffer has a version counter of its own, but the write is one that PyTorch notices.
    """
    noticed = {_story(each) for each in examined if isinstance(each.fault, SavedMutated)}
    kept = []
    for diagnosis in examined:
        by_alias = isinstance(diagnosis.fault, SilentWrite) and diagnosis.fault.route == "data"
        if not (by_alias and diagnosis.saved_by and _story(diagnosis) in noticed):
            kept.append(diagnosis)
    return kept


def _without_lesser_warnings(examined: Group) -> Group:
    """A collective that has also spoiled a saved tensor is an error, with the same fixes."""
    errors = [
        lines_to_change(diagnosis)
        for diagnosis in examined
        if diagnosis.collective and diagnosis.fault.severity == "error"
    ]
    warnings = [each for each in examined if each.fault.severity == "warning" and each.culprits]
    lesser = [warning for warning in warnings if lines_to_change(warning) in errors]
    return [diagnosis for diagnosis in examined if diagnosis not in lesser]


def _story(diagnosis: AnyDiagnosis) -> tuple[object, ...]:
    saved_at = diagnosis.saved_by.time if diagnosis.saved_by else None
    return saved_at, frozenset(lines_to_change(diagnosis))


def _claim_to_lead(diagnosis: AnyDiagnosis) -> tuple[bool, int, float]:
    fault = diagnosis.fault
    return fault.severity != "error", -len(diagnosis.culprits), -(fault.error_size or 0)


def _steps_folded(groups: Sequence[Group]) -> list[Group]:
    """Errors come first in `groups`, so each is met before the latent faults that join it."""
    folded: list[list[AnyDiagnosis]] = []
    by_backward: dict[int | None, list[AnyDiagnosis]] = {}
    for group in groups:
        backwards = [time for time in map(_spoiled_backward, group) if time is not None]
        is_error = group[0].fault.severity == "error"
        if is_error:
            backwards = [time for time in backwards if time == _spoiled_backward(group[0])]
        host = next((by_backward[time] for time in backwards if time in by_backward), None)
        if host is not None:
            host.extend(group)
            continue
        folded.append(list(group))
        if is_error and backwards:
            by_backward[backwards[0]] = folded[-1]
    return list(folded)


def _spoiled_backward(diagnosis: AnyDiagnosis) -> int | None:
    """The time of the backward that needs the tensor, if it is a weight that was updated."""
    fault, tensor = diagnosis.fault, diagnosis.tensor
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


def lines_to_change(diagnosis: AnyDiagnosis) -> set[SourceLine]:
    lines = set()
    for call in diagnosis.culprits or [diagnosis.saved_by]:
        place = shown_place(call) if call else None
        if place and place.document:
            lines.add((place.document.key, place.line))
    return lines
