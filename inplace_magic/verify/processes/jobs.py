"""What the parent asks of a child, and what comes back. Both pass through a private folder."""

import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inplace_magic.run.script import Command
from inplace_magic.run.spawned import ChildChecks
from inplace_magic.source.lookup import Document
from inplace_magic.verify.runs import Order, RunResult

JOB, REPLY, AT_IMPORT = "job", "reply", "at-import"
READS_INPUT = "it reads standard input, which cannot be given to it a second time"
ONE_RANK = "it is one rank of a distributed run, which cannot be run again by itself"


@dataclass(frozen=True)
class OneTest:
    """A test, and the arguments of a pytest that collects it."""

    arguments: list[str]
    path: Path
    names: tuple[str, ...]  # of its classes, and its own
    has_cache: bool

    def arguments_in(self, folder: Path) -> list[str]:
        """Each run needs its own folder, or it would read what one with other edits has cached."""
        # pytest's own importer, which rewrites assertions, would read the files from disk.
        ours = ["--assert=plain", f"--basetemp={folder / 'temp'}"]
        if self.has_cache:
            ours += "-o", f"cache_dir={folder / 'cache'}"
        at = self.arguments.index("--") if "--" in self.arguments else len(self.arguments)
        return self.arguments[:at] + ours + self.arguments[at:]


@dataclass
class Seeds:
    """Where the global generators start. A state that is None starts from the seed 0."""

    torch: int = 0
    python: Any = None
    numpy: Any = None


@dataclass(frozen=True)
class Job:
    """One run."""

    target: Command | OneTest
    order: Order
    seeds: Seeds | None = None  # None for the first run, which is the user's own
    files: Mapping[Path, bytes] = field(default_factory=dict)  # by their resolved paths
    child_checks: ChildChecks | None = None  # for what a first run spawns


@dataclass
class Reply:
    """What a child found."""

    result: RunResult = field(default_factory=RunResult)
    cells: dict[str, int] = field(default_factory=dict)  # a notebook's, as `Program` has them
    printed: str = ""  # the start of a rerun's standard output, which the parent adds
    # The rest is only for the first run.
    seconds: float = 0  # that it took, which the parent adds
    terminated: bool = False  # by a SIGTERM
    seeds: Seeds = field(default_factory=Seeds)  # its own, so that a rerun meets the same faults
    at_import: dict[str, str] = field(default_factory=dict)  # the variables that it had set by then
    obstacle: str = ""  # why it cannot be run again
    refusal: str = ""  # why it could not be run


class _Pickler(pickle.Pickler):
    """Leaves out what a document has worked out, except the tree that its places point into."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Document:
            return NotImplemented
        arguments = value.key, value.source, value.compiled, value.typed_lines
        return Document, arguments, {"tree": value.tree}


def save(message: Job | Reply | Mapping[str, str], path: Path) -> None:
    """The file appears whole or not at all."""
    partial, limit = path.with_suffix(".partial"), sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10_000))  # a long chain of `elif` is a deep tree
    try:
        with partial.open("wb") as file:
            _Pickler(file).dump(message)
    finally:
        sys.setrecursionlimit(limit)
    partial.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None
