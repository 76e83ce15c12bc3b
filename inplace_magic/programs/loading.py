"""Reads the file that the command line names, as a script or as a notebook."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from inplace_magic.bad_file import BadFile
from inplace_magic.programs.program import Program
from inplace_magic.programs.script import Module, Script

MEGABYTE = 1_000_000
LARGEST_SCRIPT = 10 * MEGABYTE
LARGEST_NOTEBOOK = 200 * MEGABYTE  # mostly stored outputs, which are read and dropped


@dataclass(frozen=True)
class Command:
    """The program that the command line names, with its arguments."""

    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def open(self, content: bytes | None = None) -> Program:
        """Ready to run, with `content` in place of its file's if given. Raises `BadFile`."""
        if self.is_module:
            return Module(self.name, list(self.arguments))
        return open_program(self.name, list(self.arguments), content)


def open_program(name: str, arguments: list[str], content: bytes | None = None) -> Program:
    """A script or a notebook, ready to run. Raises `BadFile`."""
    # A browser saves a notebook as `a.ipynb.txt`, or as `a.json`.
    is_notebook = name.lower().removesuffix(".txt").endswith((".ipynb", ".json"))
    if content is None:
        content = _read(name, LARGEST_NOTEBOOK if is_notebook else LARGEST_SCRIPT)
    if is_notebook:
        from inplace_magic.programs.notebook import Notebook  # scripts start without IPython

        return Notebook(name, content, arguments)
    return Script(name, content, arguments)


def _read(name: str, limit: int) -> bytes:
    try:
        with Path(name).open("rb") as file:
            content = file.read(limit + 1)
    except FileNotFoundError:
        raise BadFile(f"cannot read {name}: there is no such file") from None
    except IsADirectoryError:
        raise BadFile(f"cannot run {name}: it is a folder; for a package, use -m") from None
    except OSError as error:
        raise BadFile(f"cannot read {name}: {error.strerror}") from None
    if len(content) > limit:
        raise BadFile(f"cannot run {name}: it is larger than the limit of {limit // MEGABYTE} MB")
    return content
