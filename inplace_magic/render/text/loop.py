"""The order of a finding's forward, backwards and steps, as a small table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rich.cells import cell_len, set_cell_size

from inplace_magic.render.text.style import GUTTER, StyledLine, paragraph, visible
from inplace_magic.report import Finding, Moment, Source

HEADING = "order: "
NARROWEST_TEXT = 28  # cells; with less room beside the columns, a row wraps as a sentence


def loop_lines(
    finding: Finding, sources: Mapping[str, Source], gutter: int, width: int
) -> Iterator[StyledLine]:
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
