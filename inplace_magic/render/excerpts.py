"""The lines of its sources that a report needs. No others are stored: any could hold a key."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from inplace_magic.report import Finding, Report, Source, cited_lines
from inplace_magic.source.lookup import Document, split_lines

CONTEXT = 2  # lines before and after a label or an edit

ClassSpan = tuple[str, int, int]  # a name, and the first and the last line


def for_storing(report: Report) -> Report:
    """The report with every other line empty, so that each keeps its number."""
    needed = needed_lines(report)
    sources = {key: _excerpt(source, needed[key]) for key, source in report.sources.items()}
    return replace(report, sources=sources)


def needed_lines(report: Report) -> dict[str, set[int]]:
    """Their numbers, for each source."""
    places = cited_lines(report)
    for finding in report.findings + report.warnings + report.accepted:
        places.update(_context_of(finding, report))
    needed: dict[str, set[int]] = {key: set() for key in report.sources}
    for key, line in places:
        if key in needed and line:
            needed[key].add(line)
    return needed


def classes_in(source: Source) -> tuple[ClassSpan, ...]:
    """Outer ones first. An excerpt cannot be parsed, so it brings its own."""
    if source.excerpt or "class" not in source.text:
        return source.classes
    tree = Document(source.label, source).tree
    if tree is None:  # a cell with magics
        python = "\n".join(map(_without_magic, split_lines(source.text)))
        tree = Document(source.label, source, python).tree
    if tree is None:
        return ()
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return tuple((node.name, node.lineno, node.end_lineno or node.lineno) for node in classes)


def _context_of(finding: Finding, report: Report) -> Iterator[tuple[str | None, int]]:
    """The lines around its labels and edits, and those of its labels' callers."""
    spans = [(edit.source, edit.line, edit.end_line) for fix in finding.fixes for edit in fix.edits]
    for label in finding.labels:
        spans.append((label.source, label.line, label.end_line or label.line))
        yield from ((frame.source, frame.line) for frame in label.stack)
    for key, first, last in spans:
        last = min(last, len(report.sources[key].text))  # a damaged report can have any number
        yield from ((key, line) for line in range(max(first - CONTEXT, 1), last + CONTEXT + 1))


def _excerpt(source: Source, needed: set[int]) -> Source:
    lines = split_lines(source.text)
    kept = [line if number in needed else "" for number, line in enumerate(lines, 1)]
    if kept == lines:
        return source
    classes = []
    for name, first, last in classes_in(source):
        if any(first <= line <= last for line in needed):
            classes.append((name, first, last))
    return replace(source, text="\n".join(kept), excerpt=True, classes=tuple(classes))


def _without_magic(line: str) -> str:
    code = line.lstrip()
    if code.startswith(("%", "!")):
        return line.removesuffix(code) + "pass"
    return line
