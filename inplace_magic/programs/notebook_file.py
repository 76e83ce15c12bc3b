"""Reads the code cells of a notebook of any format version, and edits them in its JSON."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from inplace_magic.bad_file import BadFile
from inplace_magic.render.diff import FileChange, apply_edits
from inplace_magic.report import Edit, Source

_CELL_TYPES = ("code", "markdown", "raw", "heading", "html", "plaintext")


@dataclass(frozen=True)
class CodeCell:
    """What a run needs of one code cell."""

    text: str
    cell_id: str | None
    tags: tuple[str, ...]


def code_cells(name: str, content: bytes) -> list[CodeCell]:
    """Raises `BadFile`. The schema is not enforced: Colab and other editors depart from it."""
    data = _json(name, content)
    try:
        with warnings.catch_warnings(action="ignore"):
            notebook = nbformat.convert(nbformat.reader.reads(json.dumps(_essentials(data))), 4)
        language = _language(data["metadata"])
        cells = [_code_cell(cell) for cell in notebook.cells if cell.cell_type == "code"]
    except nbformat.NBFormatError:
        raise BadFile(
            f"cannot run {name}: nbformat {data['nbformat']!r} is not supported"
        ) from None
    except Exception as error:  # nbformat's converters fail in many ways on a wrong shape
        cause = str(error)[:100]
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        raise BadFile(f"cannot run {name}: the notebook is damaged ({cause})") from None
    if "python" not in language.lower():
        raise BadFile(f"cannot run {name}: its language is {language}, not Python")
    return cells


def notebook_changes(
    path: Path, content: bytes, cells: Mapping[str, int], edited: list[tuple[Source, list[Edit]]]
) -> list[FileChange]:
    """What edits of cells do to the file. `cells` has each code cell's index, by its label."""
    by_index = {}
    for source, edits in edited:
        if source.label in cells:
            by_index[cells[source.label]] = source, edits
    if not by_index:
        return []
    return [FileChange(path, content, edit_notebook(content, by_index))]


def edit_notebook(
    content: bytes, changes: Mapping[int, tuple[Source, Sequence[Edit]]]
) -> bytes | None:
    """The file with code cells edited, by their index. None if it has changed, or is not UTF-8."""
    try:
        text = content.decode()
    except UnicodeError:
        return None
    data = json.loads(content)
    cells = [cell for cell in _cells(data) if cell["cell_type"] == "code"]
    for index, (source, edits) in changes.items():
        if index >= len(cells):
            return None
        cell = cells[index]
        key = "input" if "input" in cell else "source"  # `input` before nbformat 4
        old = "".join(cell.get(key, ""))
        if old.rstrip() != source.text.rstrip():
            return None
        new = apply_edits(old, edits)
        if isinstance(cell[key], str):
            cell[key] = new
        else:
            cell[key] = new.splitlines(keepends=True)
    return _dump_like(text, data).encode(errors="backslashreplace")


def _dump_like(original: str, data: object) -> str:
    """In the original's layout, so that a patch holds only the edited lines."""
    newline, indent = "\n", None
    before, _, inside = original.partition("{")
    if layout := re.match(r"(\r?\n)([ \t]*)", inside):
        newline, indent = layout.groups()
    escaped = original.isascii() and "\\u" in original
    dumped = json.dumps(data, indent=indent, ensure_ascii=escaped).replace("\n", newline)
    return before + dumped + original[len(original.rstrip()) :]


def _json(name: str, content: bytes) -> dict[str, Any]:
    if not content.strip():
        raise BadFile(f"cannot run {name}: the file is empty")
    try:
        data = json.loads(content)
    except UnicodeError:
        raise BadFile(f"cannot run {name}: its text is not UTF-8, as a notebook's is") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"cannot run {name}: it is not valid JSON ({error})") from None
    if not isinstance(data, dict) or not {"cells", "worksheets"} & data.keys():
        raise BadFile(f"cannot run {name}: it is JSON, but not a notebook")
    return data


def _essentials(data: dict[str, Any]) -> dict[str, Any]:
    """Stored outputs play no part in a run, so damage there must not stop one."""
    data.setdefault("nbformat", 3 if "worksheets" in data else 4)
    data["metadata"] = data.get("metadata") or {}
    for cell in _cells(data):
        if cell["cell_type"] not in _CELL_TYPES:  # skipping it could make a faulty run look clean
            raise ValueError(f"a cell has the unknown type {cell['cell_type']!r}")
        cell.update(outputs=[], metadata=cell.get("metadata") or {})
    return data


def _cells(data: dict[str, Any]) -> list[dict[str, Any]]:
    return [cell for sheet in data.get("worksheets", [data]) for cell in sheet["cells"]]


def _code_cell(cell: Any) -> CodeCell:
    if not isinstance(cell.source, str):
        raise TypeError("a cell's source is not text")
    return CodeCell(cell.source, cell.get("id"), tuple(cell.metadata.get("tags") or ()))


def _language(metadata: Mapping[str, Any]) -> str:
    kernel, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
    return str(kernel.get("language") or info.get("name") or "python")
