"""Styled lines of terminal text, in which the user's own text can do no harm."""

import re
from collections.abc import Iterable

from rich.cells import cell_len, chop_cells
from rich.color import ColorSystem
from rich.style import Style

Piece = tuple[str, str]  # text, and the name of a rich style
StyledLine = list[Piece]

GUTTER = "bold blue"

# Control characters move the cursor or start escape sequences, the bidirectional ones reorder
# what is shown, and a lone surrogate cannot be encoded.
_HARMFUL = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Code between backticks is one word, so that it can be copied from one line.
_WORD = re.compile(r"(?:`[^`]*`|[^ ])+")


def visible(text: str) -> str:
    """The text on one line, with tabs as spaces and harmful characters spelled as escapes."""
    return _HARMFUL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\t", "    "))


def wrap(prose: str, room: int) -> list[str]:
    """Break prose into lines of at most `room` terminal cells."""
    lines: list[str] = []
    for word in _words(visible(prose.replace("\n", " ")), room):
        if lines and cell_len(f"{lines[-1]} {word}") <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines or [""]


def _words(prose: str, room: int) -> Iterable[str]:
    for word in _WORD.findall(prose):
        if cell_len(word) <= room:
            yield word
        else:
            for part in word.split():
                yield from chop_cells(part, room)


def paragraph(
    lead: StyledLine, prose: str, width: int, style: str = "", indent: int = 0
) -> list[StyledLine]:
    """Prose after a lead such as `help: `. Later lines hang under it, or at `indent`."""
    lead_width = sum(cell_len(text) for text, _ in lead)
    first, *others = wrap(prose, max(width - lead_width, 10))
    margin = indent or lead_width
    if indent and others:
        others = wrap(" ".join(others), max(width - margin, 10))
    lines = [[*lead, (first, style)]]
    for text in others:
        lines.append([(" " * margin, ""), (text, style)])
    return lines


def join(lines: Iterable[StyledLine], color: bool) -> str:
    rows = ("".join(_paint(text, style if color else "") for text, style in line) for line in lines)
    return "\n".join(row.rstrip() for row in rows)


def _paint(text: str, style: str) -> str:
    if not style or not text.strip():
        return text
    return Style.parse(style).render(text, color_system=ColorSystem.STANDARD)
