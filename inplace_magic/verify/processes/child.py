"""The child process: it carries out one job, and leaves its reply beside it."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

from inplace_magic.errors import BadFile, UnsupportedTorch
from inplace_magic.run.program import Failure
from inplace_magic.run.script import Command, Script
from inplace_magic.run.terminal import announce_silent_fault
from inplace_magic.run.termination import before_termination
from inplace_magic.run.watcher import import_capture
from inplace_magic.verify.processes import jobs, serving
from inplace_magic.verify.processes.jobs import Job, Reply
from inplace_magic.verify.processes.serving import FileServer

if TYPE_CHECKING:
    from inplace_magic.verify.observed import ObservedRun

_PR_SET_PDEATHSIG = 1


def main(folder: Path) -> None:
    if sys.platform == "linux":  # a parent that is killed must not leave an endless run behind
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    child = Child(jobs.load(folder / jobs.JOB), folder)
    try:
        child.run()
    except (BadFile, UnsupportedTorch) as error:
        jobs.save(Reply(refusal=str(error)), folder / jobs.REPLY)


class Child:
    """Runs the job's program or test. A test's plugin calls `begin` and `end` itself."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._process = job, folder, os.getpid()
        self._reply, self._server = Reply(), FileServer(job.files)
        self._run: ObservedRun | None = None
        self._namespace: Mapping[str, Any] = {}
        self._is_first = job.seeds is None

    def run(self) -> None:
        target = self._job.target
        self._server.install()
        if scratch := self._job.order.scratch:
            import_capture()  # it says in one line if this torch will not do
            from inplace_magic.verify.sandbox.confining import confine_process

            confine_process(scratch)
        if isinstance(target, Command):
            self._run_program(target)
        else:
            from inplace_magic.verify.processes.pytest_child import run_test

            self._seed()
            run_test(target, self._folder, self.begin, self.end)

    def begin(self, boundary: CodeType, namespace: Mapping[str, Any]) -> None:
        from inplace_magic.verify.observed import ObservedRun

        on_finding = announce_silent_fault if self._is_first else None
        self._namespace = namespace
        self._run = ObservedRun(self._job.order, boundary, namespace, self._stop, on_finding)
        self._run.start()

    def end(self, failure: Failure | None) -> None:
        from inplace_magic.verify.processes.program_state import variables_of

        assert self._run is not None
        if not self._is_first:
            self._run.add_variables(variables_of(self._namespace))
        result = self._run.finish(failure)
        result.doubt = result.doubt or self._server.doubt()
        if self._is_first:
            result.trace = None
        elif result.trace:
            result.trace = replace(result.trace, graph=None)  # the report has it
        self._reply.result = result
        jobs.save(self._reply, self._folder / jobs.REPLY)

    def _run_program(self, command: Command) -> None:
        content = None
        if not command.is_module:
            content = self._server.content_for(command.name)
        program, reply = command.open(content), self._reply
        if isinstance(program, Script):
            self._server.python_for(program.path)
        reply.cells = program.cells
        serving.before_each_read(self._reads_input)
        self._seed()
        self.begin(program.boundary, program.namespace)
        assert self._run is not None
        outcome = None
        try:
            with contextlib.ExitStack() as stack:
                if self._job.child_checks:
                    stack.enter_context(self._job.child_checks.applied())
                if self._is_first:
                    stack.enter_context(before_termination(self._terminated))
                outcome = program.run(self._run.explains)
        except KeyboardInterrupt:
            reply.interrupted = True
        reply.outcome = outcome if outcome is None or type(outcome) is int else _plain(outcome)
        if os.getpid() != self._process:  # a child that the program forked has reached the end
            sys.exit(reply.outcome)
        self.end(program.failure)

    def _terminated(self) -> None:
        self._reply.interrupted = self._reply.terminated = True
        self.end(None)

    def _seed(self) -> None:
        import_capture()  # it says in one line if this torch will not do
        from inplace_magic.verify.processes import program_state as seeds

        if self._job.seeds is None:
            self._reply.seeds = seeds.as_they_are()
        else:
            seeds.start_from(self._job.seeds)

    def _reads_input(self) -> None:
        self._reply.reads_input = True
        if not self._is_first and os.getpid() == self._process:
            # It must not go on to act on an answer that nobody gave.
            jobs.save(self._reply, self._folder / jobs.REPLY)
            _exit_at_once()

    def _stop(self) -> NoReturn:
        """An exception could be caught, and the program could then go on for ever."""
        try:
            self.end(None)
        except BaseException:
            traceback.print_exc()
        _exit_at_once()


def _plain(outcome: object) -> int | str:
    """The parent cannot read an object of the program's own classes."""
    return int(outcome) if isinstance(outcome, int) else str(outcome)


def _exit_at_once() -> NoReturn:
    try:
        with contextlib.suppress(ValueError, AttributeError):  # on another thread, or on Windows
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a DataLoader raises for its workers
        for worker in multiprocessing.active_children():
            worker.terminate()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()  # type: ignore[union-attr]
    finally:
        os._exit(0)
