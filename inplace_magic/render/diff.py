"""Edits as the lines of a diff, and as a patch for `git apply`."""

from __future__ import annotations

import difflib
import io
import itertools
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from inplace_magic.code.source import split_lines
from inplace_magic.report import Edit, Fix, Report

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class FileChange(NamedTuple):
    """A file's bytes before and after its edits."""

    path: Path
    before: bytes
    after: bytes | None  # None if it cannot be edited


class DiffLine(NamedTuple):
    """One line of a diff."""

    sign: Literal["-", "+", " "]
    number: int  # in the old text for `-`, and otherwise in the new one
    text: str


def diff_lines(text: str, edits: Iterable[Edit]) -> Iterator[DiffLine]:
    """What these edits, all of one source, take out and put in."""
    lines, shift = split_lines(text), 0
    for edit in sorted(edits, key=_position):
        old, new = lines[edit.line - 1 : edit.end_line], _new_lines(edit)
        matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
        for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            sign: Literal["+", " "] = " "
            if tag != "equal":
                sign = "+"
                for index in range(old_start, old_end):
                    yield DiffLine("-", edit.line + index, old[index])
            for index in range(new_start, new_end):
                yield DiffLine(sign, edit.line + shift + index, new[index])
        shift += len(new) - len(old)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """The edited text. New lines end as the text's own do."""
    lines: list[str] = _LINE.findall(text)
    usual = "\n"
    if lines:
        usual = _ending(lines[0]) or usual
    for edit in sorted(edits, key=_position, reverse=True):
        replaced = slice(edit.line - 1, edit.end_line)
        old, new = lines[replaced], _new_lines(edit)
        ending = _ending(old[-1]) if old else usual
        if new:
            lines[replaced] = [(ending or usual).join(new) + ending]
        else:
            del lines[replaced]
    return "".join(lines)


def edit_file(content: bytes, text: str, edits: Iterable[Edit]) -> bytes | None:
    """A Python file's edited bytes, in its own encoding. None if it no longer holds `text`."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        current = content.decode(encoding)
        if split_lines(current) != split_lines(text):
            return None
        return apply_edits(current, edits).encode(encoding)
    except (SyntaxError, UnicodeError):
        return None


def local_edits(report: Report) -> dict[str, list[Edit]]:
    """By source, the edits of each error's best local fix.

    A fix that overlaps an earlier one is left out whole, since half a fix is a wrong one.
    """
    chosen: list[Edit] = []
    for finding in report.errors:
        best = next((fix for fix in finding.fixes if _can_apply(fix, report)), None)
        if best is None:
            continue
        fresh = [edit for edit in best.edits if edit not in chosen]
        if not any(itertools.starmap(_overlap, itertools.product(fresh, chosen))):
            chosen += fresh
    keys = dict.fromkeys(edit.source for edit in chosen)
    return {key: [edit for edit in chosen if edit.source == key] for key in keys}


def patch(path: str, before: bytes, after: bytes) -> bytes:
    """A unified diff of one file. It is bytes because git compares bytes, line ends included."""
    # Git ends a line only at a line feed, as BytesIO does and bytes.splitlines does not.
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, _name("a", path), _name("b", path))
    parts = []
    for line in lines:
        parts.append(line)
        if not line.endswith(b"\n"):
            parts.append(b"\n\\ No newline at end of file\n")
    return b"".join(parts)


def _name(side: str, path: str) -> bytes:
    name = os.fsencode(f"{side}/{path}")
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % ord(found[0]), name)
    if escaped != name:
        return b'"' + escaped + b'"'
    if b" " in name:
        return name + b"\t"  # the tab shows where the name ends
    return name


def _can_apply(fix: Fix, report: Report) -> bool:
    installed = any(report.sources[edit.source].library for edit in fix.edits)
    return fix.scope == "local" and bool(fix.edits) and fix.verdict != "failed" and not installed


def _overlap(one: Edit, other: Edit) -> bool:
    return one.source == other.source and one.line <= other.end_line and other.line <= one.end_line


def _new_lines(edit: Edit) -> list[str]:
    return [line.rstrip("\r\n") for line in _LINE.findall(edit.text)]


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _position(edit: Edit) -> tuple[int, int]:
    return edit.line, edit.end_line
