"""A finding's chip, labels, timeline and fixes, and the links from them to the code."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from inplace_magic import report
from inplace_magic.quantities import format_bytes
from inplace_magic.render.diff import by_source, hunks, new_lines
from inplace_magic.render.graph.captions import SourceLine
from inplace_magic.render.text.snippet import loop_word
from inplace_magic.report import Edit, Finding, Fix, Label, Moment, Source, StackEntry

Payload = dict[str, Any]

_OLDER_RUN = "older-run"  # the cause that goes under the headline, since it outranks the rest
_LEGENDS = {"write": "write", "cut": "gradient stops", "step": "step", "source": "not finite"}

_CELL = re.compile(r"In\[([1-9][0-9]*)\]")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]")


class Places:
    """Numbers a report's sources: a key is often a long path, and every box would repeat it."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources
        self.keys = list(sources)
        self.index = {key: index for index, key in enumerate(sources)}

    def place(self, source: str | None, line: int | None) -> list[int] | None:
        if source in self.index and line:
            return [self.index[source], line]
        return None

    def places(self, lines: Iterable[SourceLine]) -> list[list[int]]:
        return [place for line in lines if (place := self.place(*line))]


def finding_data(finding: Finding, places: Places) -> Payload:
    """A finding's chip, labels, timeline and fixes."""
    lead = finding.traits.lead
    if finding.severity == "latent":
        lead = "Trouble ahead"
    steps = report.numbered(finding)
    no_edit = [f"No edit: {finding.why_no_edit}"] if finding.why_no_edit else []
    return {
        "severity": finding.severity,
        "sign": [finding.traits.sign, _LEGENDS[finding.traits.culprit]],
        "lead": lead,
        "message": finding.message,
        "chip": _chip(finding, places.sources),
        "variable": finding.variable,
        "tensor": str(finding.tensor or ""),
        "olderRun": " ".join(cause.text for cause in finding.causes if cause.name == _OLDER_RUN),
        "reasons": [finding.reason, *(x.text for x in finding.causes if x.name != _OLDER_RUN)],
        "notes": [*finding.notes, *no_edit],
        "advice": finding.advice,
        "labels": [_label(label, number, places) for label, number in steps],
        "timeline": [_moment(moment, steps, places) for moment in finding.timeline],
        "loop": [_moment(moment, steps, places) for moment in finding.loop],
        "fixes": [_fix(fix, places) for fix in finding.fixes],
    }


def _chip(finding: Finding, sources: Mapping[str, Source]) -> str:
    parts = [finding.traits.chip.format(finding.variable or finding.traits.nameless)]
    main = finding.main_label(sources)
    if main and any(label.role in report.CULPRIT_ROLES for label in finding.labels):
        parts.append(f"line {main.line}")
    if finding.count > 1:
        parts.append(f"{finding.count:,} times")
    return " · ".join(parts)


def _label(label: Label, number: int | None, places: Places) -> Payload:
    one_line = label.end_line in (None, label.line)
    return {
        "role": "write" if label.role in report.CULPRIT_ROLES else label.role,  # the line to blame
        "name": label.role,
        "number": number,
        "message": label.message or label.role,
        "place": places.place(label.source, label.line),
        "columns": [label.column, label.end_column if one_line else None],
        "stack": [_frame(entry, places) for entry in label.stack],
    }


def _frame(entry: StackEntry, places: Places) -> Payload:
    return {
        "where": f"{entry.label}, line {entry.line}, in {entry.function}",
        "code": entry.code,
        "library": entry.library,
        "place": places.place(entry.source, entry.line),
    }


def _moment(moment: Moment, steps: list[tuple[Label, int | None]], places: Places) -> Payload:
    key = (moment.role, moment.source, moment.line)
    return {
        "role": moment.role,
        "word": loop_word(moment.role),
        "number": next((n for x, n in steps if (x.role, x.source, x.line) == key), None),
        "text": moment.text,
        "version": moment.version,
        "place": places.place(moment.source, moment.line),
    }


def _fix(fix: Fix, places: Places) -> Payload:
    cost = ""
    if fix.extra_bytes:
        cost = f"It keeps {format_bytes(fix.extra_bytes)} more."
    return {
        "title": fix.title,
        "scope": fix.scope,
        "explanation": f"{fix.explanation} {cost}".strip(),
        "example": fix.example,
        "verdict": fix.verdict,
        "reason": _sentence(fix.verdict_reason),
        "changes": [_change(key, own, places) for key, own in by_source(fix.edits).items()],
    }


def _change(key: str, edits: list[Edit], places: Places) -> Payload:
    return {
        "source": places.index[key],
        "hunks": [list(map(list, hunk)) for hunk in hunks(places.sources[key].text, edits)],
        "edits": [
            {"start": edit.line - 1, "end": edit.end_line, "lines": new_lines(edit)}
            for edit in sorted(edits)
        ],
    }


def _sentence(text: str) -> str:
    if not text:
        return ""
    return text[0].upper() + text[1:].rstrip(".") + "."


def editor_link(source: Source) -> str | None:
    """The link up to the line's number, which is to be appended.

    A stored report can hold any text as a path, so only an absolute one becomes a link.
    """
    if source.path is None:
        if cell := _CELL.fullmatch(source.label):
            return f"vscode-notebook-cell:?execution_count={cell[1]}&line="
    elif _WINDOWS_PATH.match(source.path):
        return f"{source.path}:"
    elif source.path.startswith("/") and not source.path.startswith("//"):
        return f"{quote(source.path, errors='replace')}:"
    return None
