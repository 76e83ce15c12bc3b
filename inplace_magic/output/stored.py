"""Reads a stored report, and tells one from any other file without reading that whole."""

from __future__ import annotations

import json
import re
from pathlib import Path

from inplace_magic.report import Report, ReportError

LARGEST = 500_000_000  # bytes
# Another tool may have sorted or encoded a report anew. A file of up to this size is read to see.
_SMALL = 10_000_000
_JSON_START = re.compile(rb'\{\s*"format":\s*\d+,\s*"sources":')
_PAGE_START = re.compile(rb"<!DOCTYPE html>.{,1000}<title>Autograd check</title>", re.DOTALL)


def read_report(path: Path, largest: int | None = LARGEST) -> Report:
    """Raises `OSError`, and `ReportError` with the cause."""
    with path.open("rb") as file:
        content = file.read(_SMALL)
        if len(content) == _SMALL:
            if not _JSON_START.match(content):
                raise ReportError("it is not a JSON report")
            if largest and path.stat().st_size > largest:
                raise ReportError(f"it is larger than the limit of {largest // 1_000_000} MB")
            content += file.read()
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        raise ReportError("it is damaged, or is not a JSON report") from None
    return Report.from_dict(data)


def is_report(path: Path) -> bool:
    """Whether `--json` or `--html` of any release wrote this file."""
    try:
        with path.open("rb") as file:
            if _PAGE_START.match(file.read(2000)):
                return True
        read_report(path, largest=None)
    except (OSError, ReportError):
        return False
    return True
