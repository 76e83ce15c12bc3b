"""A finding's fixes: the best one and its structural alternatives as diffs, the rest as lines."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from inplace_magic.code.source import split_lines
from inplace_magic.quantities import format_bytes
from inplace_magic.render.diff import shown_diff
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
    yield from _in_full(best, finding, sources, gutter, width)
    for fix in others:
        if _is_a_choice(fix, best):
            yield from paragraph([("  or: ", HELP)], fix.title, width)
            yield from _in_full(fix, finding, sources, gutter, width)
            continue
        details = "; ".join(filter(None, (_memory(fix), _verdict(fix))))
        title = fix.title
        if details:
            title += f" ({details})"
        yield from paragraph([("  or: ", HELP)], title, width)


def shown_in_full(finding: Finding) -> list[Fix]:
    fixes = finding.fixes
    return [*fixes[:1], *(fix for fix in fixes[1:] if _is_a_choice(fix, fixes[0]))]


def _is_a_choice(fix: Fix, best: Fix) -> bool:
    """The reader has to choose between structural fixes, and needs the effect of each."""
    return fix.scope == "structural" and (best.scope == "structural" or bool(fix.edits))


def _in_full(
    fix: Fix, finding: Finding, sources: Mapping[str, Source], gutter: int, width: int
) -> Iterator[StyledLine]:
    yield from _edits(fix, finding, sources, gutter)
    if fix.example:
        for text in split_lines(fix.example.rstrip()):
            yield [(" " * (gutter + 3), ""), (visible(text), "green")]
    yield from aside("effect", fix.explanation, gutter, width)
    yield from aside("memory", _memory(fix), gutter, width)
    yield from aside("verdict", _verdict(fix), gutter, width)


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
        for index, hunk in enumerate(shown_diff(fix, sources[key].text, in_source)):
            if index:
                yield [("...".rjust(gutter + 1), GUTTER)]
            for sign, number, text in hunk:
                margin = f"{number:>{gutter}} "
                yield [(margin, GUTTER), (f"{sign} {visible(text)}", SIGN_STYLES[sign])]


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
