"""A finding's lines of code, underlined in the order in which the events happened."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from inplace_magic.render.text.style import GUTTER, StyledLine, paragraph, visible, wrap
from inplace_magic.report import CULPRIT_ROLES, STEP_ROLES, Finding, Label, Moment, Source, numbered
from inplace_magic.source.lookup import Document

LONGEST_SPAN = 5  # lines; of a longer expression only the ends are shown
NARROWEST_MESSAGE = 32  # cells; with less room beside the underline, a message goes below it

HEADING = "order: "
NARROWEST_TEXT = 28  # cells; with less room beside the columns, a row wraps as a sentence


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
    """One block for each run of labels in the same source. `-->` heads the main label's."""
    primary = finding.main_label(sources)
    for key, run in itertools.groupby(_messages(finding), lambda pair: pair[0].source):
        labelled = list(run)
        document = Document(key, sources[key])
        heading = next((label for label, _ in labelled if label is primary), labelled[0][0])
        arrow = "--> " if heading is primary else "::: "
        yield [
            (" " * gutter + arrow, GUTTER),
            (f"{visible(sources[key].label)}, line {heading.line}", ""),
        ]
        yield [(" " * gutter + " |", GUTTER)]
        underlines = [
            underline
            for label, text in labelled
            for underline in _underlines(label, text, document, alarm)
        ]
        yield from _block(underlines, document, gutter, width)


def _messages(finding: Finding) -> Iterator[tuple[Label, str]]:
    has_several_steps = sum(label.role in STEP_ROLES for label in finding.labels) > 1
    for label, number in numbered(finding):
        message = label.message or label.role
        yield label, f"{number}. {message}" if number and has_several_steps else message


def _underlines(label: Label, message: str, document: Document, alarm: str) -> Iterator[Underline]:
    last = max(label.line, min(label.end_line or label.line, len(document.lines)))
    numbers = list(range(label.line, last + 1))
    if len(numbers) > LONGEST_SPAN:
        numbers = [*numbers[:2], last]
    if label.role in CULPRIT_ROLES:
        sign, style = "^", alarm
    elif label.role in STEP_ROLES:
        sign, style = "-", GUTTER
    else:
        sign, style = "-", "cyan"
    for number in numbers:
        text = document.line(number)
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if number == label.line and label.column is not None:
            start = max(label.column, 0)
        if number == last and label.end_column is not None:
            end = label.end_column
        left, right = cell_len(visible(text[:start])), cell_len(visible(text[:end]))
        right = max(right, left + 1)
        if number == last:
            yield Underline(number, left, right, sign, style, message)
        elif text.strip():
            yield Underline(number, left, right, sign, style, "")


def _block(
    underlines: list[Underline], document: Document, gutter: int, width: int
) -> Iterator[StyledLine]:
    room = width - gutter - 3
    previous = None
    for number, on_line in itertools.groupby(underlines, lambda underline: underline.line):
        if previous is not None and number == previous + 2:
            between = _window(visible(document.line(number - 1)), 0, room)
            yield [_margin(str(number - 1), gutter), (between, "")]
        elif previous is not None and number != previous + 1:
            yield [("...".rjust(gutter + 1), GUTTER)]
        yield from _underlined_line(list(on_line), visible(document.line(number)), gutter, room)
        previous = number


def _underlined_line(
    underlines: list[Underline], text: str, gutter: int, room: int
) -> Iterator[StyledLine]:
    """A line that is too long is cut around its underlines, and shown again for those far apart."""
    for shift, together in itertools.groupby(
        underlines, lambda underline: _shift(underline, text, room)
    ):
        yield [_margin(str(underlines[0].line), gutter), (_window(text, shift, room), "")]
        for underline in together:
            for row in _rows(underline, shift, room):
                yield [_margin("", gutter), (row, underline.style)]


def _shift(underline: Underline, text: str, room: int) -> int:
    """How many cells to cut from the left, so that as much of the underline shows as can."""
    if cell_len(text.rstrip()) <= room or underline.end < room:
        return 0
    return max(0, min(underline.start - 4, cell_len(text.rstrip()) - room))


def _window(text: str, shift: int, room: int) -> str:
    text = text.rstrip()
    if shift:
        widths = itertools.accumulate(map(cell_len, text))
        cut = next((count for count, cells in enumerate(widths, 1) if cells > shift), len(text))
        text = "…".ljust(cell_len(text[:cut]) - shift) + text[cut:]
    if cell_len(text) > room:
        return set_cell_size(text, room - 1) + "…"
    return text


def _rows(underline: Underline, shift: int, room: int) -> list[str]:
    """The underline's signs, with its message beside them or below."""
    start, message = min(underline.start - shift, room - 1), underline.message
    signs = " " * start + underline.sign * (min(underline.end - shift, room) - start)
    beside = room - len(signs) - 1
    if not message:
        return [signs]
    if beside >= min(cell_len(visible(message)), NARROWEST_MESSAGE):
        first, *rest = wrap(message, beside)
        return [f"{signs} {first}", *(" " * (len(signs) + 1) + text for text in rest)]
    indent = max(0, min(start, room - NARROWEST_MESSAGE))
    return [signs, *(" " * indent + text for text in wrap(message, room - indent))]


def _margin(number: str, gutter: int) -> tuple[str, str]:
    return f"{number:>{gutter}} | ", GUTTER


def loop_lines(
    finding: Finding, sources: Mapping[str, Source], gutter: int, width: int
) -> Iterator[StyledLine]:
    """The order of a finding's forward, backwards and steps, as a small table."""
    if not finding.loop:
        return
    cited = {moment.source for moment in finding.loop} - {None}
    places = [_place(moment, sources, with_source=len(cited) > 1) for moment in finding.loop]
    words = [visible(loop_word(moment.role)) for moment in finding.loop]
    place_cells, word_cells = max(map(cell_len, places)) + 2, max(map(cell_len, words)) + 2
    lead = [(" " * gutter + " = ", GUTTER), (HEADING, "bold")]
    margin = gutter + 3 + len(HEADING)
    is_table = width - margin - place_cells - word_cells >= NARROWEST_TEXT
    for moment, place, word in zip(finding.loop, places, words, strict=True):
        if is_table:
            columns = [
                (set_cell_size(place, place_cells), GUTTER),
                (set_cell_size(word, word_cells), "bold"),
            ]
            yield from paragraph([*lead, *columns], moment.text, width)
        else:
            head = ", ".join(filter(None, (place, word)))
            yield from paragraph(lead, f"{head}: {moment.text}", width, indent=margin + 2)
        lead = [(" " * margin, "")]


def loop_word(role: str) -> str:
    return {"needed": "backward", "gap": "..."}.get(role, role)


def _place(moment: Moment, sources: Mapping[str, Source], *, with_source: bool) -> str:
    if moment.source is None:
        return ""
    if with_source:
        name = sources[moment.source].label.rpartition("/")[2]
        return f"{visible(name)}, line {moment.line}"
    return f"line {moment.line}"
