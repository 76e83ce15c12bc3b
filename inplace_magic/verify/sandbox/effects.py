"""The audit hook, which stops a confined run before an effect that was not diverted.

A hook cannot be removed. For any other thread, and once the run has ended, it does nothing.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import multiprocessing.spawn
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import resource_sharer
from typing import Any

from inplace_magic.capture import RENDEZVOUS, Attribute
from inplace_magic.verify.sandbox import members
from inplace_magic.verify.sandbox.members import Confinement, Function, Substitute
from inplace_magic.verify.sandbox.workspace import Scratch

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# It is given the event's arguments, and says what the run would do. None lets that pass.
Rule = Callable[..., str | None]
_THIS_MACHINE = (None, "", "localhost", "127.0.0.1", "0.0.0.0", "::", "::1")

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


@functools.cache
def listen() -> None:
    rules = _rules()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in rules:
            return
        run = members.current()
        if run and (action := rules[event](run, *arguments)):
            run.stop(action)

    sys.addaudithook(audit)


def _rules() -> dict[str, Rule]:
    rules: dict[str, Rule] = {
        "open": _opening,
        "os.rename": lambda run, old, new, *_: _changing(run, old) or _changing(run, new),
        "os.link": lambda run, old, new, *_: _changing(run, old) or _changing(run, new),
        "os.symlink": lambda run, _target, link, *_: _changing(run, link),
        "_winapi.CopyFile2": lambda run, _old, new, *_: _changing(run, new),
        "sqlite3.connect": _opening_database,
        "socket.bind": _binding,
        "socket.connect": _connecting,
        "socket.sendto": _connecting,
        "socket.sendmsg": _connecting,
        "socket.getaddrinfo": _looking_up,
        "socket.gethostbyname": _looking_up,
        "syslog.syslog": lambda *_: "write to the system's log",
        "webbrowser.open": lambda *_: "open a browser",
        "os.kill": signalling,
        "os.killpg": signalling,
    }
    changes = "chflags chmod chown mkdir remove removexattr rmdir setxattr truncate utime"
    for name in changes.split():
        rules[f"os.{name}"] = _changing
    for name in ("exec", "forkpty", "posix_spawn", "spawn", "startfile", "system"):
        rules[f"os.{name}"] = starting
    rules["subprocess.Popen"] = rules["_winapi.CreateProcess"] = starting
    for name in ("CreateKey", "DeleteKey", "DeleteValue", "SetValue"):
        rules[f"winreg.{name}"] = lambda *_: "change the registry"
    return rules


def _opening(run: Confinement, path: Any, _mode: object, flags: int) -> str | None:
    return _changing(run, path) if flags & WRITE_FLAGS else None


def _changing(run: Confinement, path: Any, *_: object) -> str | None:
    """Through a function that was not replaced, such as one that a class has kept."""
    if isinstance(path, int):  # a descriptor, whose opening was seen
        return None
    name = os.fsdecode(path)
    with members.unconfined():
        if run.files.is_scratch(name):
            return None
    return f"change `{os.path.basename(name)}`"


def _opening_database(run: Confinement, database: Any) -> str | None:
    name, _, query = os.fsdecode(database).removeprefix("file:").partition("?")
    if name in ("", ":memory:") or {"mode=ro", "mode=memory"} & set(query.split("&")):
        return None
    return _changing(run, name)


def _binding(run: Confinement, _socket: object, address: Any) -> str | None:
    is_a_file = isinstance(address, str) and address[:1] not in ("", "\0")
    return _changing(run, address) if is_a_file else None


def _connecting(run: Confinement, _socket: object, address: Any) -> str | None:
    if address is None:  # the socket is connected already
        return None
    if isinstance(address, tuple):
        # On Windows, a pair of sockets is a connection of the process to itself.
        functions = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if getattr(socket.socketpair, "__code__", None) in functions:
            return None
        return f"connect to {address[0]}"
    # A DataLoader's workers hand their tensors over in this way.
    if members.is_within(next(members.calling_modules()), "multiprocessing"):
        return None
    return "connect to another program"


def _looking_up(_run: Confinement, host: Any, *_: object) -> str | None:
    name = host.decode() if isinstance(host, bytes) else host
    if name in _THIS_MACHINE or name == socket.gethostname():
        return None
    return f"connect to {name}"


def starting(_run: Confinement, *_: object) -> str | None:
    """The processes that a confined run may start: its own workers, and compilers."""
    return None if _is_trusted() else "start a program"


def signalling(run: Confinement, process: int, number: int) -> str | None:
    is_itself = process == os.getpid() and not run.is_in_kernel
    if number == 0 or is_itself or _is_trusted():
        return None
    return "send a signal to a process"


def substitutes(confine: Callable[[Scratch], object]) -> dict[Attribute, Substitute]:
    """A worker that is not forked calls `confine` before it imports the program."""

    def with_confinement(run: Confinement, preparation_data: Function, name: str) -> Any:
        return {**preparation_data(name), "confinement": CalledWhenUnpickled(confine, run.scratch)}

    return {
        Attribute("multiprocessing.spawn", "get_preparation_data"): with_confinement,
        Attribute("multiprocessing.context", "_Popen", "ForkServerProcess"): _spawn_instead,
        Attribute("_posixsubprocess", "fork_exec"): _fork_exec,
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


class CalledWhenUnpickled:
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
