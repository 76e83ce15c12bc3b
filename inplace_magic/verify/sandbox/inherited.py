"""What a kernel had before a cell's extra run: open files, connections, queues and loggers.

Using these opens nothing, so neither the audit hook nor the system would notice.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import importlib
import io
import logging
import multiprocessing.connection
import multiprocessing.queues
import os
import queue
import signal
import socket
import stat
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from inplace_magic.capture import Attribute
from inplace_magic.verify.sandbox import members
from inplace_magic.verify.sandbox.members import Confinement, Function, Substitute

_REAL_FILES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
OPEN_FILES = (*_REAL_FILES, io.TextIOBase)
_CHANNELS = (
    socket.socket,
    queue.Queue,
    Executor,
    asyncio.BaseEventLoop,
    multiprocessing.queues.Queue,
    multiprocessing.connection.Connection,
)
_KERNEL = ("ipykernel", "jupyter_client", "zmq", "debugpy")
_STANDARD_STREAMS = (0, 1, 2)
_MOST_DESCRIPTORS = 1024


def substitutes() -> dict[Attribute, Substitute]:
    with contextlib.suppress(ImportError):
        importlib.import_module("joblib")
    found: dict[Attribute, Substitute] = {
        # It keeps one pool for the whole process, which would not survive being stopped.
        Attribute("joblib.parallel", "effective_n_jobs", "LokyBackend"): lambda *_, **_named: 1,
        Attribute("concurrent.futures.process", "shutdown", "ProcessPoolExecutor"): _end_own_pool,
        Attribute("logging", "handle", "Logger"): _nothing,
        Attribute("logging", "close", "FileHandler"): _nothing,
        Attribute("atexit", "register"): _register_at_exit,
        Attribute("signal", "signal"): lambda _run, _set, number, _handler: signal.getsignal(
            number
        ),
        Attribute("builtins", "input"): lambda run, *_: run.stop("ask for input"),
        Attribute("os", "_exit"): _exit,
        Attribute("os", "write"): _write,
        Attribute("concurrent.futures.thread", "submit", "ThreadPoolExecutor"): _submit,
        Attribute("concurrent.futures.thread", "shutdown", "ThreadPoolExecutor"): _shut_down,
    }
    # TensorBoard has no switch, and many a loop logs its loss before it comes to its backward.
    for module in (
        "tensorboard.summary.writer.event_file_writer",
        "tensorboardX.event_file_writer",
    ):
        for name in ("add_event", "flush", "close"):
            found[Attribute(module, name, "EventFileWriter")] = _nothing
    sending = _unless_inherited("send over a connection that was open before")
    for name in ("send", "sendall", "sendfile", "sendmsg", "shutdown"):
        found[Attribute("socket", name, "socket")] = sending
    for name in ("send", "write"):
        found[Attribute("ssl", name, "SSLSocket")] = sending
    handing = _unless_inherited("work with a thread or a process that was running before")
    for module, holder, name in (
        ("queue", "Queue", "put"),
        ("queue", "Queue", "get"),
        ("concurrent.futures.process", "ProcessPoolExecutor", "submit"),
        ("asyncio", "BaseEventLoop", "call_soon_threadsafe"),
        ("multiprocessing.queues", "Queue", "put"),
        ("multiprocessing.connection", "Connection", "_send_bytes"),
    ):
        found[Attribute(module, name, holder)] = handing
    return found


@contextlib.contextmanager
def set_aside(run: Confinement) -> Iterator[None]:
    """What the run writes to a file that is open already is dropped."""
    everything = gc.get_objects()
    kinds = set(map(type, everything))
    watched = {kind for kind in kinds if _is_watched(kind)}
    run.inherited.update((id(held), held) for held in everything if type(held) in watched)
    del everything
    run.open_before.update(filter(None, map(_file_behind, range(_MOST_DESCRIPTORS))))
    with contextlib.ExitStack() as undo:
        undo.callback(run.inherited.clear)
        undo.callback(_end_pools, run)
        spare = undo.enter_context((run.scratch.changes / "spare").open("wb"))
        for held in list(run.inherited.values()):
            if isinstance(held, OPEN_FILES):
                _mute(held, spare.fileno(), undo)
        undo.callback(_restore_handlers, {logger: logger.handlers[:] for logger in _loggers()})
        yield


def _is_watched(kind: type) -> bool:
    # Not `issubclass`, for which an abstract class would remember every type in the process.
    bases = kind.__mro__
    if io.StringIO in bases:
        return False
    return any(base in bases for base in (*OPEN_FILES, *_CHANNELS))


def _mute(file: Any, spare: int, undo: contextlib.ExitStack) -> None:
    try:
        if not file.writable():
            return
    except ValueError:  # it is closed
        return
    replacements: dict[str, Substitute] = {"write": lambda _run, _write, content: len(content)}
    replacements |= dict.fromkeys(("flush", "close", "truncate", "seek"), _nothing)
    with contextlib.suppress(OSError, ValueError):  # it has no descriptor
        if _file_behind(file.fileno()):
            replacements["fileno"] = lambda *_: spare  # NumPy writes through the descriptor
        elif stat.S_ISFIFO(os.fstat(file.fileno()).st_mode) and not _is_console(file):
            replacements["write"] = lambda run, *_: run.stop("write to another program")
    for name, substitute in replacements.items():
        if name in vars(file):  # as IPython does to the kernel's streams, while a cell runs
            undo.callback(setattr, file, name, vars(file)[name])
        else:
            undo.callback(vars(file).pop, name, None)
        vars(file)[name] = members.gate(substitute, getattr(file, name))


def _is_console(file: Any) -> bool:
    """A kernel's stream gives a copy of the descriptor that it has replaced."""
    return file.fileno() in _STANDARD_STREAMS or not isinstance(file, _REAL_FILES)


def _submit(run: Confinement, submit: Function, pool: Any, /, *args: Any, **more: Any) -> Any:
    """To a twin of the pool. Its own threads are not confined, and new ones would stay confined."""
    if pool not in run.pools:
        start = getattr(pool, "_initializer", None), getattr(pool, "_initargs", ())
        run.pools[pool] = ThreadPoolExecutor(pool._max_workers, "", *start)
    return members.calling_back(submit)(run.pools[pool], *args, **more)


def _shut_down(
    run: Confinement, shut_down: Function, pool: Any, /, *args: Any, **more: Any
) -> None:
    if pool in run.pools:
        shut_down(run.pools.pop(pool), *args, **more)


def _end_own_pool(run: Confinement, end: Function, pool: Any, /, *args: Any, **more: Any) -> None:
    if id(pool) not in run.inherited:
        members.calling_back(end)(pool, *args, **more)


def _end_pools(run: Confinement) -> None:
    while run.pools:
        run.pools.popitem()[1].shutdown(wait=False, cancel_futures=True)


def _unless_inherited(action: str) -> Substitute:
    def call(run: Confinement, original: Function, /, channel: Any, *args: Any, **more: Any) -> Any:
        if id(channel) in run.inherited and not members.is_called_by(*_KERNEL):
            run.stop(action)
        return members.calling_back(original)(channel, *args, **more)

    return call


def _nothing(*_: object, **_keywords: object) -> None:
    pass


def _register_at_exit(
    _run: Confinement, register: Function, /, function: Any, *args: Any, **more: Any
) -> Any:
    """A library that the run imports keeps its own."""
    if not members.is_called_by("importlib"):
        return function
    return register(function, *args, **more)


def _exit(run: Confinement, original: Function, status: int) -> None:
    if os.getpid() == run.process:
        run.stop("end the kernel")
    original(status)


def _write(run: Confinement, write: Function, descriptor: int, content: bytes) -> Any:
    return (
        len(content) if _file_behind(descriptor) in run.open_before else write(descriptor, content)
    )


def _file_behind(descriptor: int) -> tuple[int, int] | None:
    """A number alone could be given to a file of the run's."""
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def _loggers() -> list[logging.Logger]:
    named = logging.root.manager.loggerDict.values()
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _restore_handlers(before: dict[logging.Logger, list[logging.Handler]]) -> None:
    """Or the user's later records would go to a file in the scratch folder."""
    for logger in _loggers():
        others = (each for each in logger.handlers if not isinstance(each, logging.FileHandler))
        logger.handlers[:] = before.get(logger, list(others))
