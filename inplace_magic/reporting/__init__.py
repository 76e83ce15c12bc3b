"""From a trace to a report.

1. `kinds.examine` decides what happened in each fault.
2. `findings.grouped` gathers the faults that the same lines are to blame for.
3. `findings.explain` words each group as a finding, and `fixes.suggest` adds its fixes.
4. `findings.assemble` puts them in a report.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from inplace_magic import kinds
from inplace_magic.errors import own_fault_note
from inplace_magic.report import Fix, Report, Source
from inplace_magic.reporting import findings, fixes
from inplace_magic.trace import Fault, Trace


@dataclasses.dataclass(frozen=True)
class UnprovenFixes:
    """Edits that only a run can show to be safe.

    They travel beside the report, so that nothing can show or apply one before it is verified.
    """

    by_finding: Mapping[int, tuple[Fix, ...]] = dataclasses.field(default_factory=dict)
    sources: Mapping[str, Source] = dataclasses.field(default_factory=dict)  # those that they edit


def report_from(trace: Trace) -> Report:
    """A fault of ours costs the report one finding, or one finding's fixes, and adds a note."""
    return findings.assemble(trace, _diagnoses(trace))


def report_to_verify(trace: Trace) -> tuple[Report, UnprovenFixes]:
    """The same report, and the further edits that verification may try."""
    diagnoses = _diagnoses(trace)
    report = findings.assemble(trace, diagnoses)
    by_finding = {}
    for diagnosis in diagnoses:
        if diagnosis.finding not in report.errors:
            continue
        index = report.findings.index(diagnosis.finding)
        offered = {fix.edits for fix in diagnosis.finding.fixes}
        with _own_fault_as_note(trace):
            every = fixes.suggest(diagnosis, trace, to_verify=True)
            by_finding[index] = tuple(x for x in every if x.edits and x.edits not in offered)
    edited = {edit.source for found in by_finding.values() for fix in found for edit in fix.edits}
    return report, UnprovenFixes(by_finding, {key: trace.documents[key].source for key in edited})


def is_error(fault: Fault, trace: Trace) -> bool:
    """Whether a report will have this fault among its errors: neither latent nor deliberate."""
    if fault.severity != "error":
        return False
    with _own_fault_as_note(trace):
        return not kinds.examine(fault, trace).is_accepted()
    return False


def _diagnoses(trace: Trace) -> list[findings.Diagnosis]:
    examined = []
    for fault in trace.faults:
        with _own_fault_as_note(trace):
            examined.append(kinds.examine(fault, trace))
    by_patch: dict[object, findings.Diagnosis] = {}
    for group in findings.grouped(examined):
        with _own_fault_as_note(trace):
            diagnosis = _with_fixes(findings.explain(group, examined, trace), trace)
            patch = _patch_of(diagnosis)
            if patch in by_patch:
                joined = [*by_patch[patch].faults, *group]
                diagnosis = _with_fixes(findings.explain(joined, examined, trace), trace)
            by_patch[patch] = diagnosis
    return list(by_patch.values())


def _patch_of(diagnosis: findings.Diagnosis) -> object:
    """Equal for findings that one and the same edit repairs, since those are one bug."""
    finding = diagnosis.finding
    if finding.traits.culprit != "write" or not (finding.fixes and finding.fixes[0].edits):
        return object()
    return type(diagnosis.lead), finding.severity, diagnosis.accepted, finding.fixes[0].edits


def _with_fixes(diagnosis: findings.Diagnosis, trace: Trace) -> findings.Diagnosis:
    with _own_fault_as_note(trace):
        found = fixes.suggest(diagnosis, trace)
        finding = dataclasses.replace(diagnosis.finding, fixes=found)
        if not any(fix.edits for fix in found):
            finding = dataclasses.replace(finding, why_no_edit=fixes.why_no_edit(diagnosis))
        return dataclasses.replace(diagnosis, finding=finding)
    return diagnosis


@contextlib.contextmanager
def _own_fault_as_note(trace: Trace) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note = own_fault_note(error)
        if note not in trace.notes:
            trace.notes.append(note)
