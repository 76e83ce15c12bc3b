"""Reads the file that the command line names, and runs a script or a module as `python` does."""

from __future__ import annotations

import builtins
import codecs
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from inplace_magic.errors import BadFile
from inplace_magic.run.program import Failure, IsExplained, Program
from inplace_magic.run.tracebacks import drop_outer_frames, print_traceback
from inplace_magic.source import lookup

MEGABYTE = 1_000_000
LARGEST_SCRIPT = 10 * MEGABYTE
LARGEST_NOTEBOOK = 200 * MEGABYTE  # mostly stored outputs, which are read and dropped


class Script:
    """A file or a module in a new `__main__`, which stays for threads, `atexit` and pickle."""

    def __init__(self, command: Command, content: bytes | None) -> None:
        """`content` is None for a module."""
        self._command, self._content = command, content
        self._module = types.ModuleType("__main__")
        self.namespace: dict[str, Any] = vars(self._module)
        self.namespace["__builtins__"] = builtins
        if sys.version_info < (3, 14):  # since then, Python makes it only when it is asked for
            self.namespace["__annotations__"] = {}
        self.boundary = Script.run.__code__
        self.cells: dict[str, int] = {}

    def run(self, is_explained: IsExplained) -> Failure | None:
        sys.modules["__main__"] = self._module
        if "__mp_main__" in sys.modules:
            # A spawned worker's classes come back under this name. `multiprocessing` gave it to
            # the `__main__` that it found on import, which was ours.
            sys.modules["__mp_main__"] = self._module
        try:
            code = self._load_module() if self._content is None else self._load_file(self._content)
            _keep_text(code)
            exec(code, self.namespace)
        except BadFile:
            raise
        except BaseException as error:
            if not isinstance(error, SystemExit):
                short = is_explained(error)
                drop_outer_frames(error, __file__)
                print_traceback(error, short=short)
            return Failure.of(error)
        return None

    def _set_arguments(self, first: str, folder: str) -> None:
        sys.argv = [first, *self._command.arguments]
        if not sys.flags.safe_path:
            sys.path[0] = folder

    def _load_file(self, content: bytes) -> types.CodeType:
        path = self._command.path
        self._set_arguments(self._command.name, os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        self.namespace.update(__file__=path, __cached__=None, __loader__=loader)
        return compile(content, path, "exec", dont_inherit=True)

    def _load_module(self) -> types.CodeType:
        name = self._command.name
        self._set_arguments("-m", os.getcwd())
        # The search of `python -m`, which pdb and trace call too. No public name gives it.
        search = runpy._get_module_details  # type: ignore[attr-defined]
        try:
            _, spec, code = search(name, BadFile)
        except BadFile as reason:
            raise BadFile(f"cannot run the module {name}: {reason}") from None
        sys.argv[0] = spec.origin or name
        self.namespace.update(__file__=spec.origin, __cached__=spec.cached, __spec__=spec)
        self.namespace.update(__loader__=spec.loader, __package__=spec.parent)
        return cast(types.CodeType, code)


def _check_text(name: str, content: bytes) -> None:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadFile(f"cannot run {name}: Python does not read UTF-16; save it as UTF-8")
    if b"\0" in content:
        raise BadFile(f"cannot run {name}: it has null bytes, so it is not Python source")
    try:
        importlib.util.decode_source(content)
    except (SyntaxError, UnicodeError, LookupError) as error:
        cause = f"its text cannot be decoded ({error})"
        raise BadFile(f"cannot run {name}: {cause}; save it as UTF-8") from None


def _keep_text(code: types.CodeType) -> None:
    """People edit a script while it trains. Its lines must be the ones that are running."""
    if document := lookup.document_of(code):
        filename = code.co_filename
        lookup.resolvers.append(lambda other: document if other.co_filename == filename else None)


@dataclass(frozen=True)
class Command:
    """The program that the command line names, with its arguments."""

    name: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @property
    def path(self) -> str:
        """As `python` spells it."""
        return os.path.join(os.getcwd(), self.name)

    def open(self, content: bytes | None = None) -> Program:
        """Ready to run, with `content` in place of its file's if given. Raises `BadFile`."""
        name = self.name
        if self.is_module:
            return Script(self, None)
        # A browser saves a notebook as `a.ipynb.txt`, or as `a.json`.
        is_notebook = name.lower().removesuffix(".txt").endswith((".ipynb", ".json"))
        if content is None:
            content = _read(name, LARGEST_NOTEBOOK if is_notebook else LARGEST_SCRIPT)
        if is_notebook:
            from inplace_magic.run.notebook import Notebook  # scripts start without IPython

            return Notebook(name, content, self.arguments)
        _check_text(name, content)
        return Script(self, content)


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
