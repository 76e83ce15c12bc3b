"""Chooses how much of a report a cell shows. The report itself, and its files, keep everything."""

from __future__ import annotations

from dataclasses import replace

from inplace_magic.quantities import counted
from inplace_magic.report import Finding, Report

_WHERE_TO_LOOK = "See `inplace_magic.last_report()`."


def errors_only(report: Report) -> Report:
    """For a cell that did not ask to be checked. Most healthy notebooks have latent findings."""
    latent = len(report.findings) - len(report.errors)
    if not latent:
        return report
    note = f"Not shown: {counted(latent, 'latent finding')}. {_WHERE_TO_LOOK}"
    return replace(report, findings=report.errors, notes=(*report.notes, note))


def without_old_graphs(report: Report) -> tuple[Report, str]:
    """The report less the graphs that training has left behind, and one line for all of those."""
    old = [finding for finding in report.findings if _is_old_graph(finding)]
    if not old:
        return report, ""
    others = tuple(finding for finding in report.findings if not _is_old_graph(finding))
    writes = [label for label in old[0].labels if label.role == "write"]
    since = ""
    if writes:
        since = f" since {report.sources[writes[0].source].label}, line {writes[0].line}"
    line = f"An older graph is out of date{since}, which matters only if you call backward on it."
    return replace(report, findings=others), line


def _is_old_graph(finding: Finding) -> bool:
    return any(cause.name == "old-graph" for cause in finding.causes)
