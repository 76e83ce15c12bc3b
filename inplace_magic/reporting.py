"""From a trace to a report: diagnose each fault, then suggest its fixes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from inplace_magic import diagnose, fixes
from inplace_magic.own_faults import own_fault_note
from inplace_magic.report import Report
from inplace_magic.trace import Trace


def report_from(trace: Trace) -> Report:
    diagnoses = _or_note(trace, diagnose.diagnose, trace) or []
    for each in diagnoses:
        found = _or_note(trace, fixes.suggest, each.faults, trace) or ()
        each.finding = dataclasses.replace(each.finding, fixes=found)
    return diagnose.assemble(trace, diagnoses)


def _or_note(trace: Trace, work: Callable[..., Any], *args: Any) -> Any:
    try:
        return work(*args)
    except Exception as error:
        trace.notes.append(own_fault_note(error))
        return None
