"""Checks the children of `torch.multiprocessing.spawn`, each as one rank.

A child prints its own report and writes its own files, as under torchrun, since its parent may be
gone by then. It also leaves a copy in a private folder, from which the parent takes its exit status
and its patch.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.report import Report
from inplace_magic.run import termination
from inplace_magic.run.files import ReportFiles, replace_file
from inplace_magic.run.terminal import Announcer
from inplace_magic.run.tracebacks import drop_outer_frames
from inplace_magic.run.watcher import Watcher, import_capture

_STARTED, _REPORT = ".started", ".report"
_CHILD = "spawned process"


@dataclass(frozen=True)
class ChildReports:
    """What became of the processes that a program spawned."""

    missing: int = 0  # those that were started, and have left no report
    reports: tuple[Report, ...] = ()  # by rank, and without their graphs
    all_written: bool = True

    def added_to(self, parent: Report) -> Report:
        """The parent's report, which must not read as an all-clear for its children."""
        doubts, notes = [], []
        ranks = dict.fromkeys(f"rank {child.rank}" for child in self.reports if child.errors)
        if ranks:
            doubts.append(f"an error was found in the spawned process of {', '.join(ranks)}")
        if self.missing:
            doubts.append(
                f"{counted(self.missing, _CHILD)} had left no report when the program ended"
            )
        if self.reports:
            notes.append(f"{counted(len(self.reports), _CHILD)} reported separately, by rank.")
        return replace(
            parent, inconclusive=(*parent.inconclusive, *doubts), notes=(*parent.notes, *notes)
        )

    def say_it_all(self, parent: Report) -> bool:
        """Whether the parent only launched them, so that its report would add nothing."""
        has_news = parent.backwards or parent.findings or parent.warnings or parent.accepted
        return bool(self.reports) and not (has_news or self.missing)

    def first_with_error(self, parent: Report) -> Report:
        """Ranks run the same code, so one report gives the patch for all."""
        for report in (parent, *self.reports):
            if report.errors:
                return report if report is parent else replace(report, rank=parent.rank)
        return parent


@dataclass(frozen=True)
class ChildChecks:
    """How to check the children. It is pickled into each of them."""

    options: Options
    files: ReportFiles
    folder: Path | None
    owner: int  # the id of the process that made the folder

    @classmethod
    def prepared(cls, options: Options, files: ReportFiles) -> ChildChecks:
        """Call `collect` once the program has ended."""
        rank = os.environ.get("RANK", "")
        if rank.isdigit() and "WORLD_SIZE" in os.environ:
            files = files.tagged(f"rank{rank}")  # the children of two ranks have the same numbers
        return cls(options, files, _private_folder(), os.getpid())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Check the children that are started within this block."""
        with import_capture().spawned_through(self.run, self._note_started):
            yield

    def collect(self) -> ChildReports:
        """What the children have left so far. It removes the folder."""
        if self.folder is None or os.getpid() != self.owner:
            return ChildReports()
        started = len(list(self.folder.glob(f"*{_STARTED}")))
        left = [pickle.loads(path.read_bytes()) for path in self.folder.glob(f"*{_REPORT}")]
        shutil.rmtree(self.folder, ignore_errors=True)
        reports = sorted((report for report, _ in left), key=lambda report: report.rank)
        missing = max(started - len(reports), 0)
        return ChildReports(missing, tuple(reports), all(written for _, written in left))

    def run(self, function: Callable[..., object], index: int, *arguments: Any) -> None:
        """In the child, in place of its function."""
        process, announcer = os.getpid(), Announcer()
        ranks = [index]  # the last one counts: it gets another when it joins a process group

        def announce(report: Report) -> None:
            announcer.early(replace(report, rank=ranks[-1]))

        def finish(*notes: str) -> None:
            if os.getpid() != process:  # a process that it forked has reached the end
                return
            # Torch has a child sent SIGINT when its parent dies.
            with termination.signals_handled(termination.ignore, "SIGTERM", "SIGINT"):
                report = watcher.stop()
                report = replace(report, rank=ranks[-1], notes=(*report.notes, *notes))
                announcer.final(report)
                self._leave(report, self._files_for(ranks[-1]).write(report))

        watcher = Watcher(self.options, announce)
        try:
            with (
                self.applied(),
                import_capture().rank_observed(ranks.append),
                termination.before_termination(lambda: finish(termination.NOTE)),
            ):
                watcher.start(ChildChecks.run.__code__, getattr(function, "__globals__", {}))
                try:
                    function(index, *arguments)
                except BaseException as error:
                    watcher.explains(error)
                    raise
                finally:
                    finish()
        except BaseException as error:
            # Torch puts the traceback into the error that it raises in the parent.
            drop_outer_frames(error, __file__)
            raise

    def _files_for(self, rank: int) -> ReportFiles:
        """A program that spawns again must not overwrite the reports of the first time."""
        tag, numbers = f"rank{rank}", itertools.count(2)
        while not self._claim(tag):
            tag = f"rank{rank}.{next(numbers)}"
        return self.files.tagged(tag)

    def _leave(self, report: Report, written: bool) -> None:
        content = pickle.dumps((replace(report, graph=None), written))
        if self.folder is not None:
            with contextlib.suppress(OSError):  # the folder is gone if the parent has ended
                # In one step, so that the parent never reads half of it.
                replace_file(self.folder / f"{uuid.uuid4().hex}{_REPORT}", content)

    def _note_started(self, count: int) -> None:
        for _ in range(count):
            self._claim(f"{uuid.uuid4().hex}{_STARTED}")

    def _claim(self, name: str) -> bool:
        """Make an empty file. False only if it is there already."""
        try:
            if self.folder is not None:
                (self.folder / name).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _private_folder() -> Path | None:
    chosen = tempfile.tempdir
    try:
        return Path(tempfile.mkdtemp(prefix="autograd-check-")).absolute()
    except OSError:
        return None  # torch cannot spawn without a temporary folder either
    finally:
        tempfile.tempdir = chosen  # the program may yet set TMPDIR
