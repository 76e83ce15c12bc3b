"""Which threads belong to a confined run, and how one of them is stopped."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NoReturn

from inplace_magic.source import lookup
from inplace_magic.verify.sandbox.file_view import CannotDivert, FileView
from inplace_magic.verify.sandbox.workspace import Scratch

Function = Callable[..., Any]
# What a confined thread does in place of a call. It is given the confinement, the original,
# and the arguments.
Substitute = Function


class Stopped(SystemExit):
    """It passes `except Exception`, and ends a thread or a worker without a traceback."""


@dataclass(eq=False)
class Confinement:
    """One confined run, in one process."""

    scratch: Scratch
    files: FileView
    is_in_kernel: bool  # the process is the user's, and goes on afterwards
    inherited: dict[int, object] = field(default_factory=dict)  # a kernel's channels, by their ids
    open_before: set[tuple[int, int]] = field(default_factory=set)  # its files: device and inode
    pools: dict[Executor, Executor] = field(default_factory=dict)  # the twin of each of its pools
    has_ended: bool = False
    process: int = field(default_factory=os.getpid)

    def stop(self, action: str) -> NoReturn:
        """`action` can follow "it would", and must hold no secret: a report stores it."""
        with unconfined():
            effect = f"before {_running_line()} would {action}"
            if not self.has_ended:
                self.scratch.note_effect(effect)
        raise Stopped(f"autograd-check stopped a thread of its extra run {effect}")


class _ThisThread(threading.local):
    is_unconfined = False


_this_thread = _ThisThread()
# A thread that outlives its run stays here, so that it cannot write later.
_members: weakref.WeakKeyDictionary[threading.Thread, Confinement] = weakref.WeakKeyDictionary()
_running: list[Confinement] = []


def current() -> Confinement | None:
    if _this_thread.is_unconfined:
        return None
    thread = threading.current_thread()
    # Compiled code started it, as autograd does to run backward and its hooks on a device.
    if _running and isinstance(thread, threading._DummyThread):
        return _running[-1]
    return _members.get(thread)


@contextlib.contextmanager
def joined(confinement: Confinement) -> Iterator[None]:
    """This thread belongs to the run for the length of the block."""
    thread = threading.current_thread()
    try:
        _running.append(confinement)
        _members[thread] = confinement
        yield
    finally:
        _members.pop(thread, None)
        _running.clear()
        confinement.has_ended = True


def start_as_member(confinement: Confinement, start: Function, thread: threading.Thread) -> None:
    _members[thread] = confinement
    start(thread)


def gate(substitute: Substitute, original: Function) -> Function:
    """Wraps a function so that only confined threads get the substitute.

    A module that is imported during a run can keep a gate for good, so it belongs to no one run.
    """

    @functools.wraps(original)
    def gated(*args: Any, **kwargs: Any) -> Any:
        confinement = current()
        if confinement is None or confinement.has_ended:
            return original(*args, **kwargs)
        try:
            with unconfined():
                return substitute(confinement, original, *args, **kwargs)
        except CannotDivert as action:
            confinement.stop(str(action))
        except OSError as error:
            if isinstance(error.filename, str):
                error.filename = confinement.files.as_known(error.filename)
            raise

    return gated


def calling_back(function: Function) -> Function:
    """For a function of the program's that a substitute calls."""

    def confined(*args: Any, **kwargs: Any) -> Any:
        with unconfined(False):
            return function(*args, **kwargs)

    return confined


def calling_modules() -> Iterator[str]:
    """The names of the modules that are running on this thread, innermost first, less ours."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__", "")
        if not is_within(name, "inplace_magic"):
            yield name


def is_called_by(*packages: str) -> bool:
    """By a library's own doing: the kernel that runs a cell is further out than the cell."""
    for module in calling_modules():
        if module == "__main__" or is_within(module, *packages):
            return module != "__main__"
    return False


def is_within(module: str, *packages: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


@contextlib.contextmanager
def unconfined(is_unconfined: bool = True) -> Iterator[None]:
    """Our own work on the files needs the real functions."""
    before = _this_thread.is_unconfined
    try:
        _this_thread.is_unconfined = is_unconfined
        yield
    finally:
        _this_thread.is_unconfined = before


def _running_line() -> str:
    """The user's innermost. A library's thread has none, and is named by its package."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if lookup.origin_of(frame.f_code.co_filename) == "user":
            place = lookup.locate(frame.f_code, frame.f_lasti)
            if place.document:
                return f"line {place.line} of {place.label}"
    for module in calling_modules():
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names:
            return f"`{package}`"
    return "a thread"
