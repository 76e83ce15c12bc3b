"""Prints a silent fault when it is first seen, since the end of a run may be days away."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TextIO

from inplace_magic.output.terminal import never_fatal, print_report, say
from inplace_magic.report import Finding, Report


class Announcer:
    """Prints each finding in full once. The final report only recalls those already shown."""

    def __init__(self) -> None:
        self._shown: set[object] = set()
        self._stream = sys.stderr  # the program may have redirected it at that moment

    def early(self, report: Report) -> None:
        fresh = set(map(_identity, report.findings)) - self._shown
        if fresh:
            self._shown |= fresh
            self._print(report)

    def final(self, report: Report) -> None:
        findings = []
        for finding in report.findings:
            if _identity(finding) in self._shown:
                findings.append(_recap(finding))
            else:
                findings.append(finding)
        self._print(replace(report, findings=tuple(findings)))

    def _print(self, report: Report) -> None:
        with never_fatal("show the report"):
            print_report(report, self._stream)


def announce_silent_fault(report: Report, stream: TextIO | None = None) -> None:
    """Under `--verify`, which shows the rest with the verdicts."""
    for finding in report.errors:
        say(f"found a silent fault: {finding.message}", stream)
        say(
            "the verdict comes when this run ends. Interrupt it (Ctrl-C) to go straight there",
            stream,
        )


def _identity(finding: Finding) -> object:
    events = (label for label in finding.labels if label.role in ("saved", "write"))
    return finding.kind, frozenset((label.role, label.source, label.line) for label in events)


def _recap(finding: Finding) -> Finding:
    writes = tuple(label for label in finding.labels if label.role == "write")
    notes = ("shown in full above, when it was first seen",)
    return Finding(
        finding.kind, finding.severity, finding.message, writes, (), finding.count, notes=notes
    )
