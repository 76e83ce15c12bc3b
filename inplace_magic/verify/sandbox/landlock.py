"""Linux's Landlock, through which the system itself refuses a write or a connection.

It binds compiled code too, and needs no privilege. It holds for the calling thread and for what
that starts, and can never be lifted. It lets `chmod` and `utime` pass.
"""

import contextlib
import ctypes
import functools
import glob
import os
import struct
import sys
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38

# Each right, by the version of Landlock that brought it.
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_FILE_RIGHTS = {1: _WRITE_FILE | _REMOVE_AND_MAKE, 2: 1 << 13, 3: _TRUNCATE}
_NETWORK_RIGHTS = {4: 1 << 1, 10: 1 << 3}  # to connect by TCP, and to send by UDP
_SCOPES = {6: 1 << 1}  # to signal another process

# Drivers open their devices for writing, and CUDA fails to start unless it can name its threads.
_DEVICES = [
    "/dev/null",
    "/dev/zero",
    "/dev/nvidia*",
    "/dev/dri",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/accel*",
    "/proc/self/task",
]
_SHARED_MEMORY = "/dev/shm"


def is_available() -> bool:
    # Under the first version, no file can be moved to another folder.
    return _version() >= 2


def restrict(scratch: Path) -> None:
    """From now on this thread can write only there, to shared memory and to an accelerator."""
    if not is_available():
        return
    handled = [_known(rights) for rights in (_FILE_RIGHTS, _NETWORK_RIGHTS, _SCOPES)]
    attributes = struct.pack("=QQQ", *handled)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        _allow(ruleset, str(scratch), handled[0])
        with contextlib.suppress(OSError):
            _allow(ruleset, _SHARED_MEMORY, handled[0])
        for device in (path for pattern in _DEVICES for path in glob.glob(pattern)):
            with contextlib.suppress(OSError):
                _allow(ruleset, device, handled[0] & (_WRITE_FILE | _TRUNCATE))
        _libc().prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _known(rights: dict[int, int]) -> int:
    return sum(bits for since, bits in rights.items() if since <= _version())


@functools.cache
def _version() -> int:
    """0 where there is no Landlock."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    return 0


def _call(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = _libc().syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
