"""Starts a program's check when the program itself imports torch.

Torch and NumPy read variables such as `OMP_NUM_THREADS` once, as they are imported, and scripts set
them in their first lines.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from inplace_magic.errors import UnsupportedTorch
from inplace_magic.run.program import Failure, IsExplained, Program


class LateStart:
    """Calls `start` once, on the thread that calls `run`."""

    def __init__(self, start: Callable[[], None]) -> None:
        self._start: Callable[[], None] | None = start
        self._process = os.getpid()
        self._refusal: UnsupportedTorch | None = None
        self._waiting = contextlib.ExitStack()

    def run(self, program: Program, is_explained: IsExplained) -> Failure | None:
        """Raises `UnsupportedTorch`."""
        try:
            with self._waiting:
                self._waiting.enter_context(_torch_before_any_thread())
                self._waiting.enter_context(after_import("torch", self._start_or_exit))
                return program.run(is_explained)
        except KeyboardInterrupt as interrupt:
            return Failure.of(interrupt)
        finally:
            if self._refusal:
                raise self._refusal

    def ensure(self) -> None:
        """For a program that has ended, perhaps without torch. Raises `UnsupportedTorch`."""
        self._waiting.close()
        start, self._start = self._start, None
        if start is not None and os.getpid() == self._process:
            with _outside_any_task():
                start()

    def _start_or_exit(self) -> None:
        try:
            self.ensure()
        except UnsupportedTorch as refusal:
            self._refusal = refusal
            raise SystemExit from None


@contextlib.contextmanager
def after_import(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """At once if the module is there already."""
    finder = _Listener(name, callback)
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


class _Listener:
    """A finder that leaves the finding to the others, and hears when the module has run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback
        self._is_asking = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        try:
            self._is_asking = True
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        loader: Any = spec and spec.loader
        if loader is None:
            return spec

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._callback()

        loader.exec_module = exec_module
        return spec


@contextlib.contextmanager
def _torch_before_any_thread() -> Iterator[None]:
    """Or a new thread might be the one to import it, and a check covers only its own."""
    threads: Any = threading.Thread
    original = threads.start

    def start(thread: threading.Thread) -> None:
        if threads.start is not start:  # somebody has wrapped it, or it was bound earlier
            original(thread)
            return
        threads.start = original
        importlib.import_module("torch")
        threads.start(thread)  # which by now is the check's

    threads.start = start
    try:
        yield
    finally:
        if threads.start is start:
            threads.start = original


@contextlib.contextmanager
def _outside_any_task() -> Iterator[None]:
    """A check that began in an asyncio task would leave out the tasks that have their own."""
    with contextlib.ExitStack() as undo:
        if asyncio := sys.modules.get("asyncio"):
            undo.callback(asyncio._set_running_loop, asyncio._get_running_loop())
            asyncio._set_running_loop(None)
        yield
