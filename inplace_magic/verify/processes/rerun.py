"""Runs a program or a test again, each time in a new process."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from inplace_magic.errors import Unpatchable
from inplace_magic.options import Options
from inplace_magic.run.patch import Overlay
from inplace_magic.run.script import Command
from inplace_magic.verify import side_values
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.processes.jobs import READS_INPUT, Job, OneTest, Seeds
from inplace_magic.verify.processes.launch import Unseen
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.sandbox.workspace import Workspace

# A run that no longer comes to a backward would never be stopped. It gets this long, plus a
# multiple of the slowest run so far, which may have ended at its first fault.
LEAST_SECONDS = 600
TIMES_THE_SLOWEST = 20


@dataclass
class Children:
    """Starts the reruns of one program or test, all alike."""

    target: Command | OneTest
    options: Options
    seeds: Seeds
    unseen: Unseen
    workspace: Workspace
    progress: Callable[[str], None]  # is given one line, before the first run
    slowest: float  # in seconds

    @property
    def subject(self) -> str:
        return "program" if isinstance(self.target, Command) else "test"

    def run(self, order: Order, overlay: Overlay) -> RunResult:
        """Raises `Unverifiable`."""
        if not self.workspace.runs:
            self.progress(f"verifying: the {self.subject} runs a few more times")
        order = replace(order, scratch=self.workspace.for_next_run())
        job, began = Job(self.target, order, self.seeds, overlay.files), time.monotonic()
        seconds = LEAST_SECONDS + TIMES_THE_SLOWEST * self.slowest
        reply = self.unseen.run(job, seconds)
        self.slowest = max(self.slowest, time.monotonic() - began)
        overlay.cells.update(reply.cells)
        if reply.reads_input:
            raise Unverifiable(f"the {self.subject} cannot be run again: {READS_INPUT}")
        if reply.result.effect and reply.result.doubt:  # it has not come to the edited file
            raise Unverifiable.at_effect(reply.result.effect)
        if reply.refusal or reply.result.doubt:
            raise Unverifiable(reply.refusal or reply.result.doubt)
        if isinstance(self.target, Command):  # what a test's child prints is pytest's own
            reply.result.side_values |= side_values.printed(reply.printed)
        return reply.result


class ProcessRerunner(Rerunner):
    """To it, "as written" is the files with `overlay` laid over them."""

    def __init__(self, children: Children, overlay: Overlay, stop: StopRule) -> None:
        super().__init__(children.options, stop, children.workspace)
        self.subject, self.overlay = children.subject, overlay
        self._children = children
        self._compared: dict[object, RunResult] = {}

    def patched(self, overlay: Overlay, *, cloning: bool) -> RunResult:
        """With a later overlay, compared with the reference."""
        order = self._comparing(self._cloning if cloning else None)
        return self._run_once(order, overlay)

    def _run(self, order: Order, edits: Edits, purpose: str) -> RunResult:
        try:
            overlay = self.overlay.with_edits(edits)
        except Unpatchable as reason:
            raise Unverifiable(str(reason)) from None
        return self._run_once(order, overlay)

    def _run_once(self, order: Order, overlay: Overlay) -> RunResult:
        """A patch with one fix in it has been run already."""
        if order.compare is None:
            return self._children.run(order, overlay)
        key = order, frozenset(overlay.files.items())
        if key not in self._compared:
            self._compared[key] = self._children.run(order, overlay)
        return self._compared[key]
