"""A source as highlighted lines."""

from __future__ import annotations

from pygments.lexers.python import PythonLexer
from pygments.token import Token, _TokenType, is_token_subtype

from inplace_magic.code.source import split_lines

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


def highlighted(text: str) -> list[list[list[str]]]:
    """For each line, its pieces: a style, and the text."""
    plain = split_lines(text)
    if len(plain) > 1 and not plain[-1]:
        plain.pop()
    if len(text) > _LONGEST_HIGHLIGHTED:
        return [[["", line]] for line in plain]
    lines: list[list[list[str]]] = [[]]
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


def _extend(line: list[list[str]], style: str, text: str) -> None:
    if line and line[-1][0] == style:
        line[-1][1] += text
    elif text:
        line.append([style, text])
