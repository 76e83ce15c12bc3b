"""From a trace to a report: diagnose each fault, then suggest the fixes of each finding."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from inplace_magic import diagnose, fixes
from inplace_magic.own_faults import own_fault_note
from inplace_magic.report import Report
from inplace_magic.trace import Trace


def report_from(trace: Trace) -> Report:
    """A fault of ours costs the report one finding, or one finding's fixes, and adds a note."""
    examined = []
    for fault in trace.faults:
        with _own_fault_as_note(trace):
            examined.append(diagnose.examine(fault, trace))
    diagnoses = []
    for group in diagnose.grouped(examined):
        with _own_fault_as_note(trace):
            diagnoses.append(diagnose.explain(group, examined, trace))
    return diagnose.assemble(trace, [_with_fixes(each, trace) for each in diagnoses])


def _with_fixes(diagnosis: diagnose.Diagnosis, trace: Trace) -> diagnose.Diagnosis:
    with _own_fault_as_note(trace):
        finding = dataclasses.replace(diagnosis.finding, fixes=fixes.suggest(diagnosis, trace))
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
