"""Report files: never left half written, replacing only reports, and read again for `--against`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from inplace_magic.errors import BadFile
from inplace_magic.report import Report, ReportError
from inplace_magic.reporting.comparison import Baseline
from inplace_magic.run.terminal import never_fatal, say
from inplace_magic.source.lookup import short_path

LARGEST = 500_000_000  # bytes
# Another tool may have sorted or encoded a report anew. A file of up to this size is read to see.
_SMALL = 10_000_000
_JSON_START = re.compile(rb'\{\s*"format":\s*\d+,\s*"sources":')
_PAGE_START = re.compile(rb"<!DOCTYPE html>.{,1000}<title>Autograd check</title>", re.DOTALL)


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="Write the report as one web page.")
    parser.add_argument("--json", metavar="FILE", help="Write the report as JSON.")


@dataclass(frozen=True)
class ReportFiles:
    """Where to write a report. The paths are absolute, since the program may change folder."""

    html: Path | None = None
    json: Path | None = None
    baseline: Path | None = None  # the report that this run is compared with

    @classmethod
    def checked(cls, html: str | None, json: str | None, against: str | None = None) -> ReportFiles:
        """Raises `BadFile` now, before a long run whose report would be lost."""
        baseline = Path(against).expanduser().absolute() if against else None
        files = cls(_writable(html, baseline), _writable(json, baseline), baseline)
        if files.html and files.json and files.html.resolve() == files.json.resolve():
            raise BadFile(f"cannot write {html}: --html and --json name the same file")
        return files

    def tagged(self, tag: str) -> ReportFiles:
        """The files of another process: `report.json` becomes `report.TAG.json`."""
        html, json = (path and _tagged(path, tag) for path in (self.html, self.json))
        return replace(self, html=html, json=json)

    def write(
        self, report: Report, rank: int | None = None, tell: Callable[[str], object] = say
    ) -> bool:
        """Whether all went well. A failure is told in one line, and stops no other file."""
        files = self if rank is None else self.tagged(f"rank{rank}")
        written = 0
        for path, render in ((files.json, _as_json), (files.html, _as_html)):
            if path is None:
                continue
            with never_fatal(f"write {path}"):
                if _save(path, render(report), self.baseline):
                    written += 1
                    tell(f"wrote {short_path(str(path))}")
        return written == bool(self.json) + bool(self.html)


def _as_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=1) + "\n"


def _as_html(report: Report) -> str:
    from inplace_magic.render.html import render_page  # Jinja and Graphviz are slow to import

    return render_page(report)


def _writable(name: str | None, baseline: Path | None) -> Path | None:
    if name is None:
        return None
    try:
        path = Path(name).expanduser().absolute()
        if path.suffix in (".py", ".ipynb"):
            raise BadFile(f"will not write a report to {name}: that is a name for code")
        if path.is_dir() or name.endswith(("/", os.sep)):
            raise BadFile(f"cannot write {name or repr(name)}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise BadFile(f"cannot write {name}: it is read-only")
        if why := _why_kept(path, baseline):
            raise BadFile(f"will not replace {name}: {why}")
        if not _is_device(path):
            with _scratch_beside(path.resolve()) as scratch:
                scratch.touch()
    except FileNotFoundError:
        raise BadFile(f"cannot write {name}: its folder does not exist") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise BadFile(f"cannot write {name}: {getattr(error, 'strerror', error)}") from None
    return path


def _why_kept(path: Path, baseline: Path | None) -> str | None:
    """Why this file must not be replaced, if so."""
    if not path.is_file() or not path.stat().st_size:
        return None
    if baseline and baseline.exists() and path.samefile(baseline):
        return "--against compares with it. Give the new report another name"
    if not _is_report(path):
        return "it is not a report that this version can read. Choose another name, or delete it"
    return None


def _tagged(path: Path, tag: str) -> Path:
    if _is_device(path):
        return path
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def _save(path: Path, text: str, baseline: Path | None) -> bool:
    content = text.encode(errors="backslashreplace")
    try:
        # Again, since a rank's name is new, and the program may have made the file meanwhile.
        if why := _why_kept(path, baseline):
            say(f"will not replace {path}: {why}")
            return False
        if _is_device(path):
            path.write_bytes(content)
        else:
            replace_file(path.resolve(), content)
    except OSError as error:
        say(f"cannot write {path}: {error.strerror}")
        return False
    return True


def replace_file(path: Path, content: bytes) -> None:
    with _scratch_beside(path) as scratch:
        with scratch.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, scratch)
        scratch.replace(path)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _is_device(path: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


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


def _is_report(path: Path) -> bool:
    """Whether `--json` or `--html` of any release wrote this file."""
    try:
        with path.open("rb") as file:
            if _PAGE_START.match(file.read(2000)):
                return True
        read_report(path, largest=None)
    except (OSError, ReportError):
        return False
    return True


def read_baseline(name: str) -> Baseline:
    """Raises `BadFile` now, before a run that could not be compared."""
    try:
        baseline = Baseline.of(read_report(Path(name).expanduser()))
    except OSError as error:
        raise BadFile(f"cannot read {name}: {error.strerror}") from None
    except ReportError as error:
        raise BadFile(f"cannot compare with {name}: {error}") from None
    if baseline is None:
        raise BadFile(
            f"cannot compare with {name}: it has no flows, since no backward of that run reached a "
            "parameter that has a name, or an older version wrote it. Run the failing program "
            "again with --json"
        )
    return baseline
