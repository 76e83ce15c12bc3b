"""The processes that a confined run may start: its own workers, and compilers."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.spawn
import os
from collections.abc import Callable, Iterator
from multiprocessing import resource_sharer
from typing import Any

from inplace_magic.capture import RENDEZVOUS, Target
from inplace_magic.verify.sandbox import members
from inplace_magic.verify.sandbox.members import Confinement, Function, Substitute
from inplace_magic.verify.sandbox.workspace import Scratch

# These start only workers, compilers, and programs that describe the machine.
_TRUSTED = (
    "multiprocessing",
    "torch._dynamo",
    "torch._inductor",
    "torch.utils.cpp_extension",
    "triton",
    "ctypes.util",
    "joblib.externals.loky.backend.context",
    "matplotlib.font_manager",
    "numpy.testing",
    "platform",
    "uuid",
)


def starting(_run: Confinement, *_: object) -> str | None:
    return None if _is_trusted() else "start a program"


def signalling(run: Confinement, process: int, number: int) -> str | None:
    is_itself = process == os.getpid() and not run.is_in_kernel
    if number == 0 or is_itself or _is_trusted():
        return None
    return "send a signal to a process"


def substitutes(confine: Callable[[Scratch], object]) -> dict[Target, Substitute]:
    """A worker that is not forked calls `confine` before it imports the program."""

    def with_confinement(run: Confinement, preparation_data: Function, name: str) -> Any:
        return {**preparation_data(name), "confinement": _CalledWhenUnpickled(confine, run.scratch)}

    return {
        Target("multiprocessing.spawn", "get_preparation_data"): with_confinement,
        Target("multiprocessing.context", "_Popen", "ForkServerProcess"): _spawn_instead,
        Target("_posixsubprocess", "fork_exec"): _fork_exec,
        RENDEZVOUS: _alone,
    }


@contextlib.contextmanager
def sockets_in(scratch: Scratch) -> Iterator[None]:
    """`multiprocessing` keeps one folder for its sockets, and one server, for a whole process."""
    settings = vars(multiprocessing.current_process())["_config"]
    before = settings.get("tempdir")
    try:
        settings["tempdir"] = str(scratch.folder)
        yield
    finally:
        settings["tempdir"] = before
        address = vars(resource_sharer)["_resource_sharer"]._address
        if str(address).startswith(str(scratch.folder)):
            resource_sharer.stop()


class _CalledWhenUnpickled:
    def __init__(self, function: Function, *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return self._call


def _is_trusted() -> bool:
    callers = (name for name in members.calling_modules() if name not in ("subprocess", "os"))
    return members.is_within(next(callers, ""), *_TRUSTED)


def _spawn_instead(_run: Confinement, _original: Function, process: Any) -> Any:
    """A fork server would outlive the run, or be older than it and so not confined."""
    return members.calling_back(vars(multiprocessing.context.SpawnProcess)["_Popen"])(process)


def _fork_exec(run: Confinement, original: Function, *args: Any) -> Any:
    """No audit event tells of it."""
    if action := starting(run):
        run.stop(action)
    return original(*args)


def _alone(run: Confinement, _original: Function, *args: Any, **kwargs: Any) -> Any:
    """The store of a process group connects in compiled code, even to itself."""
    from torch import distributed

    _host, _port, _rank, world_size, *_ = args
    if world_size != 1:
        run.stop("join a process group")
    return distributed.HashStore()  # type: ignore[attr-defined]
