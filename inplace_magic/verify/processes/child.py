"""The child process: it carries out one job, and leaves its reply beside it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import random
import signal
import sys
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

from inplace_magic.errors import BadFile, UnsupportedTorch
from inplace_magic.run.late_start import LateStart, after_import
from inplace_magic.run.program import Failure, exit_code_of
from inplace_magic.run.script import Command
from inplace_magic.run.terminal import announce_silent_fault, flush
from inplace_magic.run.termination import before_termination
from inplace_magic.run.watcher import import_capture
from inplace_magic.trace import Trace
from inplace_magic.verify.processes import jobs, serving
from inplace_magic.verify.processes.jobs import Job, Reply
from inplace_magic.verify.processes.serving import FileServer

if TYPE_CHECKING:
    from inplace_magic.verify.observed import ObservedRun

_PR_SET_PDEATHSIG = 1


def main(folder: Path) -> None:
    if sys.platform == "linux":  # a parent that is killed must not leave an endless run behind
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        if (folder / jobs.AT_IMPORT).exists():
            _import_ahead(jobs.load(folder / jobs.AT_IMPORT))
            os.read(0, 1)
        Child(jobs.load(folder / jobs.JOB), folder).run()
    except (BadFile, UnsupportedTorch) as error:
        jobs.save(Reply(refusal=str(error)), folder / jobs.REPLY)


def _import_ahead(variables: dict[str, str]) -> None:
    """Torch sees these variables, and the program sets them again itself."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    gc.disable()  # imports leave no garbage, and looking for it takes a sixth of their time
    import_capture()  # it says in one line if this torch will not do
    for name in ("observed", "sandbox.confining", "processes.program_state"):
        importlib.import_module(f"inplace_magic.verify.{name}")
    gc.freeze()
    gc.enable()
    for name in variables:
        del os.environ[name]
    os.environ.update(before)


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
        if scratch := self._job.order.scratch:
            from inplace_magic.verify.sandbox.confining import confine_process

            confine_process(scratch)
        if isinstance(target, Command):
            self._run_program(target)
        else:
            import pytest

            from inplace_magic.verify.processes.pytest_child import OnlyOneTest

            self._seed()
            plugin = OnlyOneTest(target, self.begin, self.end)
            pytest.main(target.arguments_in(self._folder), plugins=[plugin])

    def begin(self, boundary: CodeType, namespace: Mapping[str, Any]) -> None:
        from inplace_magic.verify.observed import ObservedRun

        on_finding = announce_silent_fault if self._is_first else None
        self._namespace = namespace
        self._run = ObservedRun(self._job.order, self._stop, on_finding)
        self._run.start(boundary, namespace)

    def end(self, failure: Failure | None) -> None:
        from inplace_magic.verify.processes.program_state import variables_of

        assert self._run is not None
        if not self._is_first:
            self._run.add_variables(variables_of(self._namespace))
            flush(sys.__stdout__)  # it is compared, and a child that is slow to exit is killed
        result = self._run.finish(failure)
        result.doubt = result.doubt or self._server.doubt()
        # The report has the graph, and only a rerun's trace is read.
        result.trace = Trace() if self._is_first else replace(result.trace, graph=None)
        self._reply.result = result
        jobs.save(self._reply, self._folder / jobs.REPLY)

    def _run_program(self, command: Command) -> None:
        program, reply = command.open(self._server.content_for(command.path)), self._reply
        reply.cells = program.cells
        serving.before_each_read(self._reads_input)
        undo, environment = contextlib.ExitStack(), dict(os.environ)

        def start() -> None:
            reply.at_import = dict(os.environ.items() - environment.items())
            self._seed()
            self.begin(program.boundary, program.namespace)
            if self._job.child_checks:
                undo.enter_context(self._job.child_checks.applied())
                undo.enter_context(import_capture().rank_observed(self._has_joined))

        late = LateStart(start)
        with undo:
            if self._is_first:
                reply.seeds.python = random.getstate()
                undo.enter_context(before_termination(lambda: self._terminated(late)))
                undo.enter_context(after_import("numpy.random", self._note_numpy_seed))
            failure = late.run(program, self._explains)
            late.ensure()
        if os.getpid() != self._process:  # a child that the program forked has reached the end
            sys.exit(exit_code_of(failure))
        self.end(failure)

    def _has_joined(self, _rank: int) -> None:
        if sys.modules["torch.distributed"].get_world_size() > 1:  # it has started other ranks
            self._reply.obstacle = jobs.ONE_RANK

    def _explains(self, error: BaseException) -> bool:
        return self._run is not None and self._run.explains(error)

    def _terminated(self, late: LateStart) -> None:
        self._reply.terminated = True
        late.ensure()
        self.end(None)

    def _note_numpy_seed(self) -> None:
        """As a list, so that the parent need not import NumPy to pass it on."""
        name, keys, *rest = sys.modules["numpy.random"].get_state()
        self._reply.seeds.numpy = name, keys.tolist(), *rest

    def _seed(self) -> None:
        import_capture()  # it says in one line if this torch will not do
        if self._job.seeds is None:
            self._reply.seeds.torch = sys.modules["torch"].initial_seed()
        else:
            from inplace_magic.verify.processes.program_state import start_from

            start_from(self._job.seeds)

    def _reads_input(self) -> None:
        self._reply.obstacle = jobs.READS_INPUT
        if not self._is_first and os.getpid() == self._process:
            # It must not go on to act on an answer that nobody gave.
            refusal = f"the program cannot be run again: {jobs.READS_INPUT}"
            jobs.save(Reply(refusal=refusal), self._folder / jobs.REPLY)
            _exit_at_once()

    def _stop(self) -> NoReturn:
        """An exception could be caught, and the program could then go on for ever."""
        try:
            self.end(None)
        except BaseException:
            traceback.print_exc()
        _exit_at_once()


def _exit_at_once() -> NoReturn:
    try:
        with contextlib.suppress(ValueError, AttributeError):  # on another thread, or on Windows
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or a DataLoader raises for its workers
        for worker in multiprocessing.active_children():
            worker.terminate()
        flush(sys.stdout, sys.stderr, sys.__stdout__)
    finally:
        os._exit(0)
