"""The lines of its sources that a report needs. No others are stored: any could hold a key."""

import ast
import re
from collections import defaultdict
from dataclasses import replace

from inplace_magic.report import Edit, Label, Report, Source, cited_lines
from inplace_magic.source.lookup import Document, split_lines

CONTEXT = 2  # lines before and after a label or an edit

ClassSpan = tuple[str, int, int]  # a name, and the first and the last line

_MAGIC = re.compile(r"^([ \t]*)[%!].*", re.MULTILINE)


def for_storing(report: Report) -> Report:
    """The report with every other line empty, so that each keeps its number."""
    needed = needed_lines(report)
    sources = {key: _excerpt(source, needed[key]) for key, source in report.sources.items()}
    return replace(report, sources=sources)


def needed_lines(report: Report) -> dict[str | None, set[int]]:
    """For each source: those that are cited, those around labels and edits, and labels' callers."""
    needed: dict[str | None, set[int]] = defaultdict(set)
    for key, line in cited_lines(report):
        needed[key].add(line or 0)
    for finding in report.findings + report.warnings + report.accepted:
        edits = [edit for fix in finding.fixes for edit in fix.edits]
        spans: list[Label | Edit] = [*finding.labels, *edits]
        for span in spans:
            # A damaged report can have any number.
            last = min(span.end_line or span.line, len(report.sources[span.source].text))
            needed[span.source].update(range(span.line - CONTEXT, last + CONTEXT + 1))
        for label in finding.labels:
            for frame in label.stack:
                needed[frame.source].add(frame.line)
    return needed


def classes_in(source: Source) -> tuple[ClassSpan, ...]:
    """Outer ones first. An excerpt cannot be parsed, so it brings its own."""
    if source.excerpt or "class" not in source.text:
        return source.classes
    tree = Document(source.label, source).tree
    if tree is None:  # a cell with magics
        tree = Document(source.label, source, _MAGIC.sub(r"\1pass", source.text)).tree
    if tree is None:
        return ()
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return tuple((node.name, node.lineno, node.end_lineno or node.lineno) for node in classes)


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
