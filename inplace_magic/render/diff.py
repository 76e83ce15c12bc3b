"""Edits as the lines of a diff, and as a patch for `git apply`."""

import difflib
import io
import itertools
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from inplace_magic.report import Edit, Fix, Report
from inplace_magic.source.lookup import split_lines

MOST_CONTEXT = 3  # unchanged lines between two edits that are shown, to keep them in one hunk

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class DiffLine(NamedTuple):
    """One line of a diff."""

    sign: Literal["-", "+", " "]
    number: int  # in the old text for `-`, and otherwise in the new one
    text: str


def diff_lines(text: str, edits: Iterable[Edit], shift: int = 0) -> Iterator[DiffLine]:
    """What these edits of one source take out and put in, after others have added `shift` lines."""
    lines = split_lines(text)
    for edit in sorted(edits):
        old, new = lines[edit.line - 1 : edit.end_line], new_lines(edit)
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


def hunks(text: str, edits: Iterable[Edit]) -> list[list[DiffLine]]:
    """The diff in stretches without a hole, so that a moved line is seen with what it passes."""
    lines, shift = split_lines(text), 0
    found: list[list[DiffLine]] = []
    previous = None
    for edit in sorted(edits):
        if previous is None or edit.line - previous - 1 > MOST_CONTEXT:
            found.append([])
        else:
            for number, kept in enumerate(lines[previous : edit.line - 1], previous + 1):
                found[-1].append(DiffLine(" ", number + shift, kept))
        found[-1] += diff_lines(text, [edit], shift)
        shift += growth(edit)
        previous = edit.end_line
    return found


def growth(edit: Edit) -> int:
    """How many lines longer the edit makes its text."""
    return len(new_lines(edit)) - (edit.end_line - edit.line + 1)


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """The edited text. New lines end as the text's own do."""
    lines: list[str] = _LINE.findall(text)
    usual = "\n"
    if lines:
        usual = _ending(lines[0]) or usual
    for edit in sorted(edits, reverse=True):
        replaced = slice(edit.line - 1, edit.end_line)
        old, new = lines[replaced], new_lines(edit)
        ending = _ending(old[-1]) if old else usual
        if new:
            lines[replaced] = [(ending or usual).join(new) + ending]
        else:
            del lines[replaced]
    if lines and not _ending(text):  # or deleting a cell's last line would leave a blank one
        lines[-1] = lines[-1].rstrip("\r\n")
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


def chosen_fixes(report: Report, *, structural: bool = False) -> list[Fix]:
    """Each error's best fix. Unless `structural`, only local fixes count.

    A fix that overlaps an earlier one is left out whole, since half a fix is a wrong one. Two
    structural fixes must not even interleave: each holds for the order of the lines as written.
    """
    fixes: list[Fix] = []
    chosen: list[Edit] = []
    reordered: list[Edit] = []
    for finding in report.errors:
        if finding.has_choice and not structural:
            continue
        allowed = (fix for fix in finding.fixes if structural or fix.scope == "local")
        best = next((fix for fix in allowed if _can_apply(fix, report)), None)
        if best is None:
            continue
        fresh = [edit for edit in best.edits if edit not in chosen]
        spans = _spans(best.edits) if best.scope != "local" else []
        if fresh and not (_any_overlap(fresh, chosen) or _any_overlap(spans, reordered)):
            fixes.append(best)
            chosen += fresh
            reordered += spans
    return fixes


def chosen_edits(report: Report, *, structural: bool = False) -> dict[str, list[Edit]]:
    """By source, the edits of the chosen fixes. One that two of them share is there once."""
    fixes = chosen_fixes(report, structural=structural)
    return by_source(dict.fromkeys(edit for fix in fixes for edit in fix.edits))


def by_source(edits: Iterable[Edit]) -> dict[str, list[Edit]]:
    grouped: dict[str, list[Edit]] = {}
    for edit in edits:
        grouped.setdefault(edit.source, []).append(edit)
    return grouped


def patch(path: str, before: bytes, after: bytes) -> bytes:
    """A unified diff of one file. It is bytes because git compares bytes, line ends included."""
    # Git ends a line only at a line feed, as BytesIO does and bytes.splitlines does not.
    old, new = io.BytesIO(before).readlines(), io.BytesIO(after).readlines()
    names = _name("a", path), _name("b", path)
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, *names)
    # Without this line, git guesses in a subfolder where the paths begin.
    parts = [b"diff --git %s %s\n" % tuple(name.rstrip(b"\t") for name in names)]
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
    return bool(fix.edits) and fix.verdict != "failed" and not installed


def _spans(edits: Sequence[Edit]) -> list[Edit]:
    """For each source, the lines from the first edit to the last."""
    in_order = by_source(sorted(edits))
    return [Edit(key, own[0].line, own[-1].end_line, "") for key, own in in_order.items()]


def _any_overlap(some: Iterable[Edit], others: Iterable[Edit]) -> bool:
    return any(
        one.source == other.source and one.line <= other.end_line and other.line <= one.end_line
        for one, other in itertools.product(some, others)
    )


def new_lines(edit: Edit) -> list[str]:
    return [line.rstrip("\r\n") for line in _LINE.findall(edit.text)]


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
