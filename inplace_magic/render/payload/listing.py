"""A source as highlighted lines, whole or with only those that may be stored."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from pygments.lexers.python import PythonLexer
from pygments.token import Token, _TokenType, is_token_subtype

from inplace_magic.code.source import split_lines
from inplace_magic.report import Source

Pieces = list[list[str]]  # of one line: each a style, and the text

_LONGEST_HIGHLIGHTED = 150_000  # characters; Pygments needs about half a second for these
_STYLES = (
    (Token.Keyword, "keyword"),
    (Token.Operator.Word, "keyword"),
    (Token.Comment, "comment"),
    (Token.String, "string"),
    (Token.Number, "number"),
    (Token.Name.Function, "name"),
    (Token.Name.Class, "name"),
)


def listed_lines(source: Source, shown: Collection[int] | None) -> list[Pieces | None]:
    """None stands for a line that is left out. `shown` has the others' numbers, if not all."""
    lines = highlighted(source.text)

    def is_shown(index: int) -> bool:
        if source.excerpt and not lines[index]:
            return False
        return shown is None or index + 1 in shown

    listed: list[Pieces | None] = []
    for are_shown, indices in itertools.groupby(range(len(lines)), is_shown):
        run = [lines[index] for index in indices]
        if are_shown or not (source.excerpt or any(run)):
            listed += run
        else:
            listed += [None] * len(run)
    return listed


def checksum(text: str) -> int:
    """As in `web/listings.js`. It is too short to tell anything of the lines that are left out."""
    total = 0
    for character in "\n".join(split_lines(text.rstrip())):
        total = (total * 257 + ord(character)) % 65521
    return total


def highlighted(text: str) -> list[Pieces]:
    plain = split_lines(text)
    if len(plain) > 1 and not plain[-1]:
        plain.pop()
    if len(text) > _LONGEST_HIGHLIGHTED:
        return [[["", line]] if line else [] for line in plain]
    lines: list[Pieces] = [[]]
    # The unprocessed tokens, since get_tokens strips blank lines and so moves the others.
    for _, token, value in PythonLexer().get_tokens_unprocessed("\n".join(plain) + "\n"):
        first, *others = value.split("\n")
        _extend(lines[-1], _style(token), first)
        for piece in others:
            lines.append([])
            _extend(lines[-1], _style(token), piece)
    return lines[:-1]


def _style(token: _TokenType) -> str:
    return next((style for family, style in _STYLES if is_token_subtype(token, family)), "")


def _extend(line: Pieces, style: str, text: str) -> None:
    if line and line[-1][0] == style:
        line[-1][1] += text
    elif text:
        line.append([style, text])
