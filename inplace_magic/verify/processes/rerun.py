"""Runs a program or a test again, each time in a new process."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from inplace_magic.errors import Unpatchable
from inplace_magic.options import Options
from inplace_magic.run.patch import Overlay
from inplace_magic.run.script import Command
from inplace_magic.verify import side_values
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.processes.jobs import Job, OneTest, Reply
from inplace_magic.verify.processes.launch import Unseen
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.sandbox.workspace import Workspace

# A run that no longer comes to a backward would never be stopped. It gets this long, plus a
# multiple of the slowest run so far, which may have ended at its first fault.
LEAST_SECONDS = 600
TIMES_THE_SLOWEST = 20
# Most of a short run goes into importing torch, so children are started before they are needed.
MOST_AHEAD = 2


@dataclass
class Children:
    """Starts the reruns of one program or test, all alike."""

    target: Command | OneTest
    options: Options
    workspace: Workspace
    cwd: Path
    progress: Callable[[str], None]  # is given one line, before the first run
    first: Reply  # of the user's own run
    _slowest: float = 0  # of the reruns, in seconds
    _waiting: list[Unseen] = field(default_factory=list)
    _compared: dict[object, RunResult] = field(default_factory=dict)

    @property
    def subject(self) -> str:
        return "program" if isinstance(self.target, Command) else "test"

    def run(self, order: Order, overlay: Overlay) -> RunResult:
        """Raises `Unverifiable`."""
        key = order, frozenset(overlay.files.items())
        if key in self._compared:  # a patch with one fix in it has been run already
            return self._compared[key]
        if not self.workspace.runs:
            self.progress(f"verifying: the {self.subject} runs a few more times")
        while len(self._waiting) <= min(MOST_AHEAD, (os.cpu_count() or 1) - 1):
            self._waiting.append(Unseen(self.workspace, self.cwd, self.first.at_import))
        order = replace(order, scratch=self.workspace.for_next_run())
        job, began = Job(self.target, order, self.first.seeds, overlay.files), time.monotonic()
        slowest = max(self._slowest, self.first.seconds)
        reply = self._waiting.pop(0).run(job, LEAST_SECONDS + TIMES_THE_SLOWEST * slowest)
        self._slowest = max(slowest, time.monotonic() - began)
        overlay.cells.update(reply.cells)
        result = reply.result
        if result.effect and result.doubt:  # it has not come to the edited file
            raise Unverifiable.at_effect(result.effect)
        if reply.refusal or result.doubt:
            raise Unverifiable(reply.refusal or result.doubt)
        if isinstance(self.target, Command):  # what a test's child prints is pytest's own
            result.side_values |= side_values.printed(reply.printed)
        if order.compare:
            self._compared[key] = result
        return result


class ProcessRerunner(Rerunner):
    """To it, "as written" is the files with `overlay` laid over them."""

    def __init__(self, children: Children, overlay: Overlay, stop: StopRule) -> None:
        super().__init__(children.options, stop, children.workspace)
        self.subject, self.overlay, self._children = children.subject, overlay, children

    def _run(self, order: Order, edits: Edits) -> RunResult:
        try:
            return self._children.run(order, self.overlay.with_edits(edits.by_source))
        except Unpatchable as reason:
            raise Unverifiable(str(reason)) from None
