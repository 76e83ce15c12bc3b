"""The audit hook, which stops a confined run before an effect that was not diverted.

A hook cannot be removed. For any other thread, and once the run has ended, it does nothing.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any

from inplace_magic.verify.sandbox import children, members
from inplace_magic.verify.sandbox.members import Confinement

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# It is given the event's arguments, and says what the run would do. None lets that pass.
Rule = Callable[..., str | None]
_THIS_MACHINE = (None, "", "localhost", "127.0.0.1", "0.0.0.0", "::", "::1")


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
        "os.kill": children.signalling,
        "os.killpg": children.signalling,
    }
    changes = "chflags chmod chown mkdir remove removexattr rmdir setxattr truncate utime"
    for name in changes.split():
        rules[f"os.{name}"] = _changing
    for name in ("exec", "forkpty", "posix_spawn", "spawn", "startfile", "system"):
        rules[f"os.{name}"] = children.starting
    rules["subprocess.Popen"] = rules["_winapi.CreateProcess"] = children.starting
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
    if members.unconfined_call(run.files.is_scratch, name):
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
