"""Sends the functions that take a path through the run's view of the files."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from inplace_magic.capture import MAP_FILE, PATH_READERS, PATH_WRITERS, Attribute
from inplace_magic.verify.sandbox.effects import WRITE_FLAGS
from inplace_magic.verify.sandbox.file_view import CannotDivert, FileView
from inplace_magic.verify.sandbox.members import Confinement, Function, Substitute, calling_back

Locate = Callable[[FileView, str, bool], str]  # a method of the view, such as `to_read`
_PATHS = (str, bytes, os.PathLike)


def substitutes() -> dict[Attribute, Substitute]:
    # Only a module that has been imported can be changed, and these two are small.
    for name in ("sqlite3", "safetensors"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    found: dict[Attribute, Substitute] = {
        Attribute("builtins", "open"): _open,
        Attribute("os", "open"): _open_descriptor,
        Attribute("os", "listdir"): _listdir,
        Attribute("os", "scandir"): _Listing,
        Attribute("os", "getcwd"): lambda run, getcwd: run.files.as_known(getcwd()),
        Attribute("os", "lstat"): _located(FileView.to_read, follow=False),
        Attribute("os", "readlink"): _located(FileView.to_read, follow=False),
        Attribute("os", "symlink"): _located(FileView.to_create, 1, "dst"),
        Attribute("os", "link"): _link,
        Attribute("os", "remove"): _remove,
        Attribute("os", "unlink"): _remove,
        Attribute("os", "rmdir"): _rmdir,
        Attribute("os", "rename"): _rename,
        Attribute("os", "replace"): _rename,
        Attribute("tempfile", "gettempdir"): lambda run, _: str(run.scratch.folder),
        Attribute("sqlite3", "connect"): _connect,
        MAP_FILE: _map_file,
        Attribute("safetensors", "safe_open"): _located(FileView.to_read, 0, "filename"),
        Attribute("safetensors", "serialize_file"): _located(FileView.to_overwrite, 1, "filename"),
    }
    for name in ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr"):
        found[Attribute("os", name)] = _located(FileView.to_read)
    for name in ("chmod", "chown", "chflags", "utime", "truncate", "setxattr", "removexattr"):
        found[Attribute("os", name)] = _located(FileView.to_change)
    for name in ("mkdir", "mkfifo", "mknod"):
        found[Attribute("os", name)] = _located(FileView.to_create)
    if sys.version_info[:2] == (3, 13):  # whose `Path.glob` keeps these in a class
        for name in ("scandir", "lstat"):
            found[Attribute("glob", name, "_StringGlobber")] = found[Attribute("os", name)]
    if os.name == "nt":  # where these do not call `os.stat`
        for name in ("exists", "isdir", "isfile"):
            found[Attribute("os.path", name)] = _located(FileView.to_read)
    for target, position in PATH_READERS.items():
        found[target] = _located(FileView.to_read, position, "filename")
    for target, position in PATH_WRITERS.items():
        found[target] = _located(FileView.to_overwrite, position, "filename")
    return found


def _located(
    locate: Locate, position: int = 0, keyword: str = "path", *, follow: bool = True
) -> Substitute:
    """For a function that only needs another path."""

    def call(run: Confinement, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(given, _PATHS):
            path = _absolute(run.files, given, kwargs.pop("dir_fd", None))
            location = locate(run.files, path, kwargs.get("follow_symlinks", follow))
            if position < len(args):
                args = (*args[:position], location, *args[position + 1 :])
            else:
                kwargs[keyword] = location
        return original(*args, **kwargs)

    return call


def _absolute(files: FileView, given: Any, dir_fd: int | None = None) -> str:
    if isinstance(given, int):
        return _open_folder(files, given)
    path = os.fsdecode(given)
    if not path:
        os.stat(path)  # which raises
    if os.path.isabs(path):
        return path
    return os.path.join(os.getcwd() if dir_fd is None else _open_folder(files, dir_fd), path)


def _open_folder(files: FileView, descriptor: int) -> str:
    """`shutil.rmtree` works through these."""
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    path = files.open_folders.get(descriptor)
    if path and os.path.samestat(os.fstat(descriptor), os.stat(files.to_read(path))):
        return path
    raise CannotDivert("work in a folder through a descriptor that it did not open")


def _open(
    run: Confinement, original: Function, /, file: Any, *args: Any, opener: Any = None, **more: Any
) -> Any:
    """Through an opener, so that the file keeps the name that it was given."""

    def open_in_view(path: Any, flags: int) -> int:
        return _open_descriptor(run, os.open, path, flags, 0o666)

    return original(file, *args, opener=calling_back(opener) if opener else open_in_view, **more)


def _open_descriptor(
    run: Confinement,
    original: Function,
    /,
    path: Any,
    flags: int,
    mode: int = 0o777,
    *,
    dir_fd: int | None = None,
) -> int:
    path, locate = _absolute(run.files, path, dir_fd), run.files.to_read
    if flags & os.O_CREAT and flags & os.O_EXCL:
        locate = run.files.to_create
    elif flags & os.O_TRUNC:
        locate = run.files.to_overwrite
    elif flags & WRITE_FLAGS:
        locate = run.files.to_change
    descriptor: int = original(locate(path, not flags & getattr(os, "O_NOFOLLOW", 0)), flags, mode)
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        run.files.open_folders[descriptor] = path
    return descriptor


def _listdir(run: Confinement, original: Function, /, path: Any = None) -> list[Any]:
    return [entry.name for entry in _Listing(run, original, path)]


class _Listing(contextlib.AbstractContextManager["_Listing"], Iterator["_Listed"]):
    """The substitute for `os.scandir`."""

    def __init__(self, run: Confinement, _original: Function, /, path: Any = None) -> None:
        path = os.curdir if path is None else path
        folder = "" if isinstance(path, int) else os.fspath(path)
        entries = run.files.listing(_absolute(run.files, path))
        self._entries = (_Listed(entry, folder) for entry in entries)

    def __next__(self) -> _Listed:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _Listed:
    """An `os.DirEntry`, under the path that the program knows."""

    def __init__(self, entry: os.DirEntry[str], folder: Any) -> None:
        self._entry = entry
        self.name: Any = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


def _remove(run: Confinement, _: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
    run.files.remove(_absolute(run.files, path, dir_fd), is_folder=False)


def _rmdir(run: Confinement, _: Function, /, path: Any, *, dir_fd: int | None = None) -> None:
    run.files.remove(_absolute(run.files, path, dir_fd), is_folder=True)


def _rename(run: Confinement, _original: Function, /, src: Any, dst: Any, **folders: int) -> None:
    run.files.rename(*_both_paths(run.files, src, dst, folders))


def _link(run: Confinement, original: Function, /, src: Any, dst: Any, **folders: int) -> None:
    old, new = _both_paths(run.files, src, dst, folders)
    original(run.files.to_change(old), run.files.to_create(new))


def _both_paths(files: FileView, src: Any, dst: Any, folders: dict[str, int]) -> tuple[str, str]:
    old = _absolute(files, src, folders.get("src_dir_fd"))
    return old, _absolute(files, dst, folders.get("dst_dir_fd"))


def _map_file(
    run: Confinement, original: Function, /, filename: str, shared: bool = False, nbytes: int = 0
) -> Any:
    locate = run.files.to_change if shared else run.files.to_read
    return original(locate(_absolute(run.files, filename)), shared, nbytes)


def _connect(
    run: Confinement, original: Function, /, database: Any, *args: Any, **more: Any
) -> Any:
    name = os.fsdecode(database)
    if name in ("", ":memory:"):
        return original(database, *args, **more)
    if name.startswith("file:"):  # the audit hook reads such an address
        return calling_back(original)(database, *args, **more)
    return original(run.files.to_change(_absolute(run.files, name)), *args, **more)
