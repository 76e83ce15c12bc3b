"""A finding's fixes: the best one as a diff, and a line for each of the others."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from inplace_magic.code.source import split_lines
from inplace_magic.quantities import format_bytes
from inplace_magic.render.diff import diff_lines
from inplace_magic.render.text.style import GUTTER, StyledLine, paragraph, visible
from inplace_magic.report import Finding, Fix, Source

HELP = "bold cyan"
SIGN_STYLES = {"-": "red", "+": "green", " ": ""}


def help_lines(
    finding: Finding, sources: Mapping[str, Source], gutter: int, width: int
) -> Iterator[StyledLine]:
    if not finding.fixes:
        if finding.advice:
            yield from paragraph([("help: ", HELP)], finding.advice, width)
        return
    best, *others = finding.fixes
    yield from paragraph([("help: ", HELP)], best.title, width)
    yield from _edits(best, finding, sources, gutter)
    yield from _example_and_effect(best, gutter, width)
    yield from aside("memory", _memory(best), gutter, width)
    yield from aside("verdict", _verdict(best), gutter, width)
    for fix in others:
        details = "; ".join(filter(None, (_memory(fix), _verdict(fix))))
        title = fix.title
        if details:
            title += f" ({details})"
        yield from paragraph([("  or: ", HELP)], title, width)
        if best.scope == fix.scope == "structural":  # the reader has to choose between these
            yield from _example_and_effect(fix, gutter, width)


def _example_and_effect(fix: Fix, gutter: int, width: int) -> Iterator[StyledLine]:
    if fix.example:
        for text in split_lines(fix.example.rstrip()):
            yield [(" " * (gutter + 3), ""), (visible(text), "green")]
    yield from aside("effect", fix.explanation, gutter, width)


def aside(name: str, prose: str, gutter: int, width: int) -> list[StyledLine]:
    """A `= name: prose` line, or nothing when there is nothing to say."""
    if not prose:
        return []
    lead = [(" " * gutter + " = ", GUTTER), (f"{name}: ", "bold")]
    return paragraph(lead, prose, width)


def _edits(
    fix: Fix, finding: Finding, sources: Mapping[str, Source], gutter: int
) -> Iterator[StyledLine]:
    shown = {label.source for label in finding.labels} | {edit.source for edit in fix.edits}
    edits = sorted(fix.edits, key=lambda edit: (edit.source, edit.line))
    for key, in_source in itertools.groupby(edits, lambda edit: edit.source):
        if len(shown) > 1:
            yield [(" " * gutter + "::: ", GUTTER), (visible(sources[key].label), "")]
        for sign, number, text in diff_lines(sources[key].text, in_source):
            yield [(f"{number:>{gutter}} ", GUTTER), (f"{sign} {visible(text)}", SIGN_STYLES[sign])]


def _memory(fix: Fix) -> str:
    if fix.extra_bytes is None:
        return ""
    if fix.extra_bytes > 0:
        return f"{format_bytes(fix.extra_bytes)} more"
    return "no extra memory"


def _verdict(fix: Fix) -> str:
    if fix.verdict == "not-run" and not fix.verdict_reason:
        return ""
    verdict = ": ".join(filter(None, (fix.verdict.replace("-", " "), fix.verdict_reason)))
    if fix.largest_difference is None or "difference" in verdict:
        return verdict
    return f"{verdict.rstrip('.')}, largest difference {fix.largest_difference:.2g}"
