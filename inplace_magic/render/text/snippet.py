"""A finding's lines of code, underlined in the order in which the events happened."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from inplace_magic.code.source import split_lines
from inplace_magic.render.text.style import GUTTER, StyledLine, visible, wrap
from inplace_magic.report import Finding, Label, Source

# The roles that are numbered, with the words for a label that brings none.
EVENTS = {"saved": "saved here", "write": "written here", "needed": "needed here"}
LONGEST_SPAN = 5  # lines; of a longer expression only the ends are shown
NARROWEST_MESSAGE = 32  # cells; with less room beside the underline, a message goes below it


@dataclass(frozen=True, slots=True)
class Underline:
    """An underline on one line, measured in terminal cells."""

    line: int
    start: int
    end: int
    sign: str
    style: str
    message: str


def snippets(
    finding: Finding, sources: Mapping[str, Source], gutter: int, width: int, alarm: str
) -> Iterator[StyledLine]:
    """One block for each run of labels in the same source. `-->` heads the write's block."""
    writes = (label for label in finding.labels if label.role == "write")
    primary = next(writes, finding.labels[0] if finding.labels else None)
    for key, run in itertools.groupby(_numbered(finding.labels), lambda pair: pair[0].source):
        labelled = list(run)
        source, lines = sources[key], split_lines(sources[key].text)
        heading = next((label for label, _ in labelled if label is primary), labelled[0][0])
        arrow = "--> " if heading is primary else "::: "
        yield [
            (" " * gutter + arrow, GUTTER),
            (f"{visible(source.label)}, line {heading.line}", ""),
        ]
        yield [(" " * gutter + " |", GUTTER)]
        marks = [mark for label, text in labelled for mark in _marks(label, text, lines, alarm)]
        yield from _block(marks, lines, gutter, width)


def _numbered(labels: tuple[Label, ...]) -> Iterator[tuple[Label, str]]:
    events = sum(label.role in EVENTS for label in labels)
    numbers = itertools.count(1)
    for label in labels:
        message = label.message or EVENTS.get(label.role, label.role)
        numbered = events > 1 and label.role in EVENTS
        yield label, f"{next(numbers)}. {message}" if numbered else message


def _marks(label: Label, message: str, lines: list[str], alarm: str) -> Iterator[Underline]:
    last = max(label.line, min(label.end_line or label.line, len(lines)))
    numbers = list(range(label.line, last + 1))
    if len(numbers) > LONGEST_SPAN:
        numbers = [*numbers[:2], last]
    sign = "^" if label.role == "write" else "-"
    style = alarm if label.role == "write" else GUTTER if label.role in EVENTS else "cyan"
    for number in numbers:
        text = _line(lines, number)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if number == label.line and label.column is not None:
            start = max(label.column, 0)
        if number == last and label.end_column is not None:
            end = label.end_column
        left, right = cell_len(visible(text[:start])), cell_len(visible(text[:end]))
        if text.strip() or number == last:
            words = message if number == last else ""
            yield Underline(number, left, max(right, left + 1), sign, style, words)


def _block(
    marks: list[Underline], lines: list[str], gutter: int, width: int
) -> Iterator[StyledLine]:
    room = width - gutter - 3
    previous = None
    for number, on_line in itertools.groupby(marks, lambda mark: mark.line):
        if previous is not None and number == previous + 2:
            between = _window(visible(_line(lines, number - 1)), 0, room)
            yield [_margin(str(number - 1), gutter), (between, "")]
        elif previous is not None and number != previous + 1:
            yield [("...".rjust(gutter + 1), GUTTER)]
        yield from _marked_line(list(on_line), visible(_line(lines, number)), gutter, room)
        previous = number


def _marked_line(marks: list[Underline], text: str, gutter: int, room: int) -> Iterator[StyledLine]:
    """A line that is too long is cut around its marks, and shown again for those far apart."""
    for shift, together in itertools.groupby(marks, lambda mark: _shift(mark, text, room)):
        yield [_margin(str(marks[0].line), gutter), (_window(text, shift, room), "")]
        for mark in together:
            for row in _underline(mark, shift, room):
                yield [_margin("", gutter), (row, mark.style)]


def _shift(mark: Underline, text: str, room: int) -> int:
    """How many cells to cut from the left, so that as much of the mark shows as can."""
    if cell_len(text.rstrip()) <= room or mark.end < room:
        return 0
    return max(0, min(mark.start - 4, cell_len(text.rstrip()) - room))


def _window(text: str, shift: int, room: int) -> str:
    text = text.rstrip()
    if shift:
        widths = itertools.accumulate(map(cell_len, text))
        cut = next((count for count, cells in enumerate(widths, 1) if cells > shift), len(text))
        text = "…".ljust(cell_len(text[:cut]) - shift) + text[cut:]
    return text if cell_len(text) <= room else set_cell_size(text, room - 1) + "…"


def _underline(mark: Underline, shift: int, room: int) -> list[str]:
    start = min(mark.start - shift, room - 1)
    underline = " " * start + mark.sign * (min(mark.end - shift, room) - start)
    beside = room - len(underline) - 1
    if not mark.message:
        return [underline]
    if beside >= min(cell_len(visible(mark.message)), NARROWEST_MESSAGE):
        first, *rest = wrap(mark.message, beside)
        return [f"{underline} {first}", *(" " * (len(underline) + 1) + text for text in rest)]
    indent = max(0, min(start, room - NARROWEST_MESSAGE))
    return [underline, *(" " * indent + text for text in wrap(mark.message, room - indent))]


def _margin(number: str, gutter: int) -> tuple[str, str]:
    return f"{number:>{gutter}} | ", GUTTER


def _line(lines: list[str], number: int) -> str:
    return lines[number - 1] if 0 < number <= len(lines) else ""
