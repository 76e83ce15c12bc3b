"""A report as a compiler-style diagnostic."""

from __future__ import annotations

from collections.abc import Iterator

from inplace_magic.quantities import counted
from inplace_magic.render.text.fixes import aside, help_lines, shown_in_full
from inplace_magic.render.text.loop import loop_lines
from inplace_magic.render.text.snippet import snippets
from inplace_magic.render.text.style import StyledLine, join, paragraph
from inplace_magic.report import Finding, Report
from inplace_magic.traits import CULPRIT_ROLES

NARROWEST = 40
ALARMS = {"error": "bold red", "warning": "bold yellow", "latent": "bold yellow"}


def render_text(report: Report, *, width: int = 88, color: bool = False) -> str:
    """The whole report, with no final newline. Only the lines of a fix can pass `width`."""
    width = max(width, NARROWEST)
    blocks = [
        list(_finding(finding, report, width)) for finding in report.findings + report.warnings
    ]
    blocks.append(list(_footer(report, width)))
    return "\n\n".join(join(block, color) for block in blocks if block)


def _finding(finding: Finding, report: Report, width: int) -> Iterator[StyledLine]:
    alarm, gutter = ALARMS[finding.severity], _gutter(finding)
    lead = [(_rank(report), "bold"), (f"{finding.severity}[{finding.kind}]", alarm), (": ", "bold")]
    yield from paragraph(lead, finding.message, width, "bold", indent=gutter + 1)
    yield from snippets(finding, report.sources, gutter, width, alarm)
    for name, prose in _asides(finding):
        yield from aside(name, prose, gutter, width)
    yield from loop_lines(finding, report.sources, gutter, width)
    yield from help_lines(finding, report.sources, gutter, width)


def _gutter(finding: Finding) -> int:
    """Room for the largest line number, and a space before it."""
    numbers = [label.end_line or label.line for label in finding.labels]
    for fix in shown_in_full(finding):
        added = sum(edit.text.count("\n") for edit in fix.edits)
        numbers += [edit.end_line + added for edit in fix.edits]
    return len(str(max(numbers, default=0))) + 1


def _asides(finding: Finding) -> Iterator[tuple[str, str]]:
    yield "tensor", str(finding.tensor or "")
    if not any(finding.reason.rstrip(".") in label.message for label in finding.labels):
        yield "why", finding.reason
    for cause in finding.causes:
        yield "cause", cause.text
    for note in finding.notes:
        yield "note", note
    yield "no edit", finding.why_no_edit
    if finding.count > 1:
        yield "count", f"met {finding.count:,} times"
    if finding.fixes and finding.fixes[0].verdict == "failed":  # any other fix says it better
        yield "advice", finding.advice


def _footer(report: Report, width: int) -> Iterator[StyledLine]:
    if len(report.findings + report.warnings) != 1:
        lead = [(f"{_rank(report)}autograd-check: ", "dim")]
        style = "" if report.findings or report.warnings or report.inconclusive else "dim"
        yield from paragraph(lead, _summary(report), width, style, indent=2)
    for finding in report.accepted:
        yield from paragraph([("accepted: ", "bold")], _accepted(finding, report), width)
    for note in report.notes:
        yield from paragraph([("note: ", "bold")], note, width)


def _summary(report: Report) -> str:
    if report.findings or report.warnings:
        errors, latent = len(report.errors), len(report.findings) - len(report.errors)
        counts = ((errors, "error"), (len(report.warnings), "warning"), (latent, "latent finding"))
        return " and ".join(counted(count, noun) for count, noun in counts if count)
    operations, backwards = counted(report.operations, "op"), report.backwards
    if report.inconclusive:
        return f"no verdict: {'; '.join(report.inconclusive)}"
    if not backwards:
        return f"nothing was tested: autograd recorded {operations}, and no backward ran"
    clean = f"no in-place fault in {operations} and {counted(backwards, 'backward call')}"
    if report.comparison:
        return f"{clean}; {report.comparison}"
    return clean


def _accepted(finding: Finding, report: Report) -> str:
    details = [
        f"{report.sources[label.source].label}, line {label.line}"
        for label in finding.labels
        if label.role in CULPRIT_ROLES
    ]
    return f"{finding.message} ({'; '.join([*details, counted(finding.count, 'time')])})"


def _rank(report: Report) -> str:
    if report.rank is None:
        return ""
    return f"[rank {report.rank}] "
