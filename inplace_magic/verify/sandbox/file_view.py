"""The files as a confined run sees them: the real ones, with its own changes laid over them.

A file that is written is first copied into a mirror of the file system, and one that is removed
gets a mark there. All of that is on disk, so that the run's workers have the same view.
"""

import errno
import hashlib
import os
import re
import shutil
import stat
from typing import NamedTuple

from inplace_magic.verify.sandbox.workspace import Scratch

LARGEST_COPY = 1 << 30  # bytes
_MOST_LINKS = 40
_MARK = ".removed-"
_PROCESS_FILES = "/proc/"  # where /dev/stdout leads, through links that only the system can follow


class CannotDivert(Exception):
    """The message can follow "it would"."""


class _Entry(NamedTuple):
    """A name in the view, which need not exist."""

    path: str  # as the program knows it: absolute, and through no link
    copy: str  # its place in the mirror
    is_real: bool  # there is a real one, which has not been removed
    is_copied: bool

    @property
    def location(self) -> str:
        """Where to read it. A folder's copy holds only what has changed."""
        if self.is_real and (not self.is_copied or os.path.isdir(self.path)):
            return self.path
        return self.copy

    @property
    def exists(self) -> bool:
        return self.is_real or self.is_copied

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.location) and not os.path.islink(self.location)


class FileView:
    """Each method takes absolute paths, and raises as the system would."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._hidden = str(scratch.folder), scratch.hidden
        self._mirror = str(scratch.changes / "files")
        self._roots: dict[str, str] = {}  # by their copies
        self.open_folders: dict[int, str] = {}  # by their descriptors

    def as_known(self, location: str) -> str:
        """The path under which the program knows a place in the mirror."""
        for copy, root in self._roots.items():
            if _is_in(location, copy):
                return root + location[len(copy) + 1 :]
        return location

    def is_scratch(self, path: str) -> bool:
        return path == os.devnull or _is_in(os.path.realpath(path), self._scratch)

    def to_read(self, path: str, follow: bool = True) -> str:
        entry = self._find(path, follow)
        return path if entry.path.startswith(_PROCESS_FILES) else entry.location

    def to_change(self, path: str, follow: bool = True) -> str:
        return self._copied(self._find(path, follow), keep=True)

    def to_overwrite(self, path: str, follow: bool = True) -> str:
        return self._copied(self._find(path, follow), keep=False)

    def to_create(self, path: str, follow: bool = False) -> str:
        entry = self._find(path, follow=False)
        if entry.exists:
            raise _error(errno.EEXIST, path)
        return self._copied(entry, keep=False)

    def listing(self, path: str) -> list[os.DirEntry[str]]:
        folder = self._find(path, follow=True)
        with os.scandir(folder.location) as entries:
            found = {entry.name: entry for entry in entries}
        if folder.is_real and (folder.is_copied or self._hidden):
            found = {name: found[name] for name in found if self._is_real(folder, name)}
        if folder.is_real and folder.is_copied:
            with os.scandir(folder.copy) as entries:
                for entry in entries:
                    # A folder that is in both places keeps the identity of the real one.
                    if entry.name not in found or not entry.is_dir(follow_symlinks=False):
                        found[entry.name] = entry
        return [entry for name, entry in found.items() if not name.startswith(_MARK)]

    def remove(self, path: str, is_folder: bool) -> None:
        entry = self._existing(path)
        if entry.is_folder != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.listing(path):
            raise _error(errno.ENOTEMPTY, path)
        self._remove(entry)

    def rename(self, old: str, new: str) -> None:
        moved, replaced = self._existing(old), self._find(new, follow=False)
        if moved.path == replaced.path:
            return
        if _is_in(replaced.path, moved.path):
            raise _error(errno.EINVAL, old)
        if not self._find(os.path.dirname(replaced.path), follow=True).is_folder:
            raise _error(errno.ENOENT, new)
        self._copy_whole(moved)
        if replaced.exists:
            self.remove(new, moved.is_folder)
        os.rename(moved.copy, self.to_create(new))
        self._remove(moved._replace(is_copied=False))

    def _find(self, path: str, follow: bool, links: int = 0) -> _Entry:
        folder, name = os.path.split(path)
        if folder == path:
            copy = self._mirror + re.sub(r"\W", "", path)  # Windows has several roots
            self._roots[copy] = path
            return _Entry(path, copy, True, os.path.lexists(copy))
        parent = self._find(folder, True, links)
        if name in ("", os.curdir) or not parent.exists:
            return parent if parent.exists else self._child(parent, name)
        if name == os.pardir:
            return self._find(os.path.dirname(parent.path), True, links)
        entry = self._child(parent, name)
        if entry.path in self._roots:  # as after `chdir` into a folder that the run has made
            return self._find(self._roots[entry.path], True, links)
        if follow and os.path.islink(entry.location):
            if links > _MOST_LINKS:
                raise _error(errno.ELOOP, path)
            target = os.path.join(parent.path, os.readlink(entry.location))
            return self._find(target, True, links + 1)
        return entry

    def _child(self, parent: _Entry, name: str) -> _Entry:
        path, copy = os.path.join(parent.path, name), os.path.join(parent.copy, name)
        if _is_in(path, self._scratch):
            return _Entry(path, path, False, os.path.lexists(path))
        is_copied = parent.is_copied and os.path.lexists(copy)
        return _Entry(path, copy, self._is_real(parent, name), is_copied)

    def _is_real(self, parent: _Entry, name: str) -> bool:
        path = os.path.join(parent.path, name)
        if not (parent.is_real and os.path.lexists(path)):
            return False
        if parent.is_copied and os.path.lexists(_mark(parent.copy, name)):
            return False
        return not self._is_hidden(path)

    def _is_hidden(self, path: str) -> bool:
        """Whether the user's own run wrote it, and for a folder, all that is in it."""
        own_run = self._hidden
        if own_run is None or path == own_run.cwd or not _is_in(path, own_run.cwd):
            return False
        status = os.lstat(path)
        if status.st_mtime < own_run.time or _is_in(self._scratch, path):
            return False
        if stat.S_ISDIR(status.st_mode):
            return all(self._is_hidden(os.path.join(path, name)) for name in os.listdir(path))
        return True

    def _existing(self, path: str) -> _Entry:
        entry = self._find(path, follow=False)
        if not entry.exists:
            raise _error(errno.ENOENT, path)
        return entry

    def _copied(self, entry: _Entry, *, keep: bool) -> str:
        """Its place in the mirror, ready to be written. `keep` is whether its contents matter."""
        if entry.path == os.devnull or entry.path.startswith(_PROCESS_FILES):
            return os.devnull
        if entry.is_copied:
            return entry.copy
        if not self._find(os.path.dirname(entry.path), follow=True).is_folder:
            raise _error(errno.ENOENT, entry.path)
        os.makedirs(os.path.dirname(entry.copy), exist_ok=True)
        if entry.is_real:
            _copy(entry, keep)
        return entry.copy

    def _copy_whole(self, entry: _Entry) -> None:
        self._copied(entry, keep=True)
        if entry.is_real and entry.is_folder:
            for part in self.listing(entry.path):
                self._copy_whole(self._existing(os.path.join(entry.path, part.name)))

    def _remove(self, entry: _Entry) -> None:
        if entry.is_copied:
            (shutil.rmtree if entry.is_folder else os.remove)(entry.copy)
        if entry.is_real:
            folder, name = os.path.split(entry.copy)
            os.makedirs(folder, exist_ok=True)
            open(_mark(folder, name), "w").close()


def _copy(entry: _Entry, keep: bool) -> None:
    status, name = os.lstat(entry.path), os.path.basename(entry.path)
    if stat.S_ISDIR(status.st_mode):
        os.makedirs(entry.copy, exist_ok=True)
    elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
        raise CannotDivert(f"write to the device or pipe `{name}`")
    elif not keep:
        open(entry.copy, "w").close()
    elif status.st_size > LARGEST_COPY:
        raise CannotDivert(f"change `{name}`, which is too large to copy")
    else:
        shutil.copy2(entry.path, entry.copy, follow_symlinks=False)


def _mark(folder: str, name: str) -> str:
    """A digest, since the name may be as long as a name can be."""
    return os.path.join(folder, _MARK + hashlib.sha256(os.fsencode(name)).hexdigest())


def _is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
