"""What one more run is asked to do, and what it gives. All of it can pass between processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from inplace_magic.options import Options
from inplace_magic.quantities import counted
from inplace_magic.report import Report
from inplace_magic.reporting import UnprovenFixes
from inplace_magic.run.program import Failure
from inplace_magic.trace import Trace
from inplace_magic.verify.origins import TextLine
from inplace_magic.verify.sandbox.workspace import Scratch

AFTER_FAULT = 10  # backwards that a program goes on for after its last new error


class Unverifiable(Exception):
    """A fix cannot be judged. The message is the reason for the verdict `not-run`."""

    @classmethod
    def at_effect(cls, effect: str) -> Unverifiable:
        return cls(
            f"the extra run was stopped too soon, {effect}. To let the extra runs write, connect "
            "and start programs, add --allow-effects"
        )


@dataclass(frozen=True)
class StopRule:
    """After which backward a run is stopped. The default lets it end by itself."""

    latest: int | None = None
    errors: int | None = None  # stop sooner, once this many distinct errors have been met
    earliest: int = 0  # but not before this backward
    after: int = AFTER_FAULT  # and never within this many backwards of a new error
    least_seconds: float = 0  # that a run without an error is given, whatever `latest` says

    def is_due(self, backwards: int, errors: int, last_error: int, seconds: float) -> bool:
        if self.errors is not None and errors:
            if backwards < last_error + self.after:
                return False
            if errors >= self.errors and backwards >= self.earliest:
                return True
        return (
            self.latest is not None and backwards >= self.latest and seconds >= self.least_seconds
        )


@dataclass(frozen=True)
class Order:
    """What to do in one run."""

    options: Options | None = None  # of its check. None for plain PyTorch
    stop: StopRule = StopRule()
    keep: Path | None = None  # the folder to keep its values in, as the true ones
    compare: Path | None = None  # the folder of true values to compare its own with
    traced: frozenset[str] = frozenset()  # the stripped texts of which to note the lines that run
    scratch: Scratch | None = None  # None for a run that may have outside effects


class Difference(NamedTuple):
    """A value or a gradient that is further from the true one than rounding explains."""

    what: str  # words that can stand in a sentence
    size: float
    relative: float  # to the largest true value
    is_gradient: bool
    is_variable: bool  # as opposed to a loss or a gradient of one backward
    is_estimate: bool = False  # only a summary of the true tensor was kept
    may_be_rounding: bool = False  # of a coarser dtype on the way, as under autocast

    @property
    def is_of_a_backward(self) -> bool:
        return self.is_gradient or not self.is_variable


@dataclass
class RunResult:
    """What one run gave. The report and the trace of a plain run are empty."""

    failure: Failure | None = None
    backwards: int = 0
    stopped: bool = False  # by its `StopRule`, or before an effect
    effect: str = ""  # that effect, as `Scratch` words it
    errors: int = 0  # distinct ones that its check met
    last_error: int = 0  # the backward by whose end it had met them all
    report: Report = field(default_factory=Report)
    unproven: UnprovenFixes = field(default_factory=UnprovenFixes)
    trace: Trace = field(default_factory=Trace)
    differences: list[Difference] = field(default_factory=list)  # from the true values
    largest_rounding: float = 0.0  # of the differences that were forgiven
    side_values: dict[str, str] = field(default_factory=dict)  # see `side_values.py`
    losses: dict[int, list[float]] = field(default_factory=dict)  # the first, by call stack
    fault_unread: bool = False  # a backward met a new spoiled tensor, and gave nothing to keep
    overflowed: bool = False  # some spoiled tensor was met by no backward with finite gradients
    has_own_check: bool = False  # it was to be plain, and the code itself started a check
    lines_run: set[TextLine] = field(default_factory=set)  # of the traced texts
    doubt: str = ""  # why none of this can be trusted

    @property
    def ran_to_its_end(self) -> bool:
        return not (self.stopped or self.failure)

    @property
    def ending(self) -> str:
        """Words that can follow "the program"."""
        if self.report.errors:
            return f"still has a fault: {self.report.errors[0].message}"
        if self.failure:
            return f"has no in-place fault until it raises {self.failure}"
        words = "runs clean"
        if self.stopped:
            words += f" for {counted(self.backwards, 'backward')}"
        if self.effect:
            words += f", until it is stopped {self.effect}"
        return words
