"""One check from its start to its report, for every entry point: capture, diagnose, suggest."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from inplace_magic.errors import UnsupportedTorch
from inplace_magic.options import Options
from inplace_magic.report import Report
from inplace_magic.reporting import (
    UnprovenFixes,
    comparison,
    is_error,
    report_from,
    report_to_verify,
)
from inplace_magic.reporting.comparison import Baseline
from inplace_magic.run.tracebacks import show_if_uncaught
from inplace_magic.source.cells import register_running_shell
from inplace_magic.trace import Fault, Trace

if TYPE_CHECKING:
    from torch import Tensor

    from inplace_magic.capture import Check

_Function = TypeVar("_Function", bound=Callable[..., Any])
_last_report: Report | None = None


class _EndsTheCheck:
    """An `__exit__` that ends the check even if an interrupt comes before its first line.

    No `try` can cover that moment. But `with` looks `__exit__` up before the block, and lets go of
    it only afterwards.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, watcher: Watcher | None, _owner: type) -> Callable[..., None]:
        if watcher is None:
            return self._method
        bound = functools.partial(self._method, watcher)
        if watcher._check is None:
            weakref.finalize(bound, watcher.withdraw).atexit = False
        return bound


class Watcher:
    """One check, as a context manager or a decorator. Its `report` is there once it has ended."""

    _namespace: Mapping[str, Any] | None = None  # in place of the globals around the `with`

    def __init__(
        self,
        options: Options,
        on_finding: Callable[[Report], None] | None = None,
        against: Baseline | None = None,
    ) -> None:
        self._against = against
        self._not_found: frozenset[str] = frozenset()
        self._options = options
        self._on_finding = on_finding
        self._check: Check | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("the report is ready once the check has ended")
        return self._report

    def withdraw(self) -> None:
        """End the check, if it is running, with no report."""
        if self._check is not None:
            self._check.withdraw()
            self._check = None

    def start(self, boundary: CodeType | None = None, namespace: Mapping[str, Any] = {}) -> None:
        """Stacks end at the frame that runs `boundary`. Names are looked for in `namespace` too."""
        if self._check is not None:
            raise RuntimeError("this check is already running: call check() again to nest another")
        register_running_shell()
        on_fault = self._announce if self._on_finding else None
        reached = self._against.parameters if self._against else ()
        check = import_capture().Check(self._options, boundary, namespace, on_fault, reached)
        try:
            self._check, self._report = check, None
            check.start()
        except BaseException:
            self.withdraw()
            raise

    def stop(self) -> Report:
        check = self._check
        if check is not None:
            try:
                trace = check.stop()
            finally:
                self.withdraw()
            self._not_found = trace.not_found
            self._report = remember(self._final_report(trace))
        return self.report

    def compare(self, *, ran_through: bool, same_program: bool = False) -> bool:
        """End the check, and compare its report with the baseline. Says whether it could."""
        report, baseline = self.stop(), self._against
        if baseline is None:
            return False
        can_compare = ran_through and not report.errors and baseline.is_of_the_model(report)
        if can_compare and (same_program or baseline.is_of_the_program(report)):
            self._report = remember(comparison.compared(report, baseline, self._not_found))
            return True
        self._report = remember(comparison.not_compared(report))
        return False

    def explains(self, error: BaseException) -> bool:
        """Whether the running check has met a fault for which PyTorch raises such an error.

        Ask this of the error that ends the checked code. If none has, there is no all-clear.
        """
        if self._check is None:
            return False
        self._check.explain_uncaught(error)
        if not is_autograd_error(error):
            return False
        faults = self._check.so_far().faults
        if any(fault.severity == "error" and fault.traits.raises for fault in faults):
            return True
        self._check.note_unexplained(error)
        return False

    def __enter__(self) -> Watcher:
        caller = sys._getframe(1)
        self.start(caller.f_code, caller.f_globals if self._namespace is None else self._namespace)
        return self

    @_EndsTheCheck
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is not None:
                self.explains(error)
        finally:
            report = self.stop()
        if error is not None and report.errors and is_autograd_error(error):
            diagnosis = f"\n{report}"
            if diagnosis not in getattr(error, "__notes__", []):  # a nested check has added it
                error.add_note(diagnosis)
            show_if_uncaught(diagnosis)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("check() cannot decorate a generator: check the loop that consumes it")

        # Each call gets a check of its own, so that the function may call itself.
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            with _Invocation(self, function):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def checked_coroutine(*args: Any, **kwargs: Any) -> Any:
            with _Invocation(self, function):
                return await function(*args, **kwargs)

        if inspect.iscoroutinefunction(function):
            return cast(_Function, checked_coroutine)
        return cast(_Function, checked)

    def _final_report(self, trace: Trace) -> Report:
        return report_from(trace)

    def _announce(self, trace: Trace) -> None:
        report = report_from(trace)
        if self._on_finding and report.findings:
            self._on_finding(report)


class VerifiableWatcher(Watcher):
    """A check that is started once, and whose fixes may be verified afterwards."""

    trace: Trace  # once it has ended
    unproven = UnprovenFixes()  # of its report
    _are_errors: tuple[bool, ...] = ()  # of the faults so far

    def errors_so_far(self) -> list[Fault]:
        """The distinct errors that the running check has met, in their order."""
        if self._check is None:
            return []
        trace = self._check.so_far()
        fresh = trace.faults[len(self._are_errors) :]
        self._are_errors += tuple(is_error(fault, trace) for fault in fresh)
        return list(itertools.compress(trace.faults, self._are_errors))

    def _final_report(self, trace: Trace) -> Report:
        self.trace = trace
        report, self.unproven = report_to_verify(trace)
        return report


class _Invocation(Watcher):
    """One call of a decorated function, which leaves its report on the decorator."""

    def __init__(self, decorator: Watcher, function: Callable[..., Any]) -> None:
        super().__init__(decorator._options)
        self._namespace = getattr(function, "__globals__", {})  # the caller is our wrapper
        self._decorator = decorator

    def stop(self) -> Report:
        self._decorator._report = report = super().stop()
        return report


def last_report() -> Report | None:
    """The report of the latest check, of any entry point. None before the first."""
    return _last_report


def remember(report: Report) -> Report:
    global _last_report
    _last_report = report
    return report


def report_of(tensor: Tensor) -> Report:
    """A report with no findings that holds this tensor's graph."""
    register_running_shell()
    return report_from(import_capture().trace_of(tensor))


def is_autograd_error(error: BaseException) -> bool:
    """Whether this is one of the errors that a check explains."""
    if "torch" not in sys.modules:
        return False
    try:
        return bool(import_capture().is_autograd_error(error))
    except UnsupportedTorch:
        return False


def import_capture() -> ModuleType:
    """The capture package, imported on first use since it imports torch."""
    import torch

    try:
        from inplace_magic import capture
    except (AttributeError, ImportError) as error:
        raise UnsupportedTorch.lacking(torch.__version__, str(error)) from None
    return capture
