"""The runs that a verdict can ask for. A subclass carries them out, in a shell or in a child."""

from __future__ import annotations

import abc
import functools
import shutil
from dataclasses import replace

from inplace_magic.options import Options
from inplace_magic.verify.coverage import EditCoverage
from inplace_magic.verify.origins import Edits
from inplace_magic.verify.runs import Order, RunResult, StopRule, Unverifiable
from inplace_magic.verify.sandbox.workspace import Workspace

# An edit of a loop can change how many backwards an iteration has, so its run goes on for longer.
FURTHER_BACKWARDS = 20


class Rerunner(abc.ABC):
    """Runs the same code as often as asked, each time from the same state.

    Each method raises `Unverifiable` for a run that cannot be made or trusted.
    """

    subject: str  # what the user calls the code: "cell", "program" or "test"

    def __init__(self, options: Options, stop: StopRule, workspace: Workspace) -> None:
        """`stop` is for the reference run."""
        self._options, self._stop, self._workspace = options, stop, workspace
        self._folder = workspace.new_folder()  # for the true values
        self._cloning = replace(options, deep=True, keep_going=True)

    @abc.abstractmethod
    def _run(self, order: Order, edits: Edits, purpose: str) -> RunResult:
        """`purpose` is a few words for whoever is waiting."""

    @property
    def reference(self) -> RunResult:
        """As written, with each saved tensor cloned. It runs once."""
        if isinstance(self._reference, str):
            raise Unverifiable(self._reference)
        return self._reference

    @functools.cached_property
    def repeated(self) -> RunResult:
        """The reference once more, to see whether the code even agrees with itself."""
        return self._trusted(self._comparing(self._cloning), {}, "to see if it repeats itself")

    @property
    def has_repeated(self) -> bool:
        """Whether `repeated` would cost no further run."""
        return "repeated" in vars(self)

    @functools.cached_property
    def as_written(self) -> RunResult:
        """On plain PyTorch, compared with the reference."""
        return self._trusted(self._comparing(None), {}, "to see how wrong its gradients are")

    def plain(self, edits: Edits) -> RunResult:
        """On plain PyTorch, compared with the reference."""
        return self._trusted(self._comparing(None), edits, _with(edits))

    def cloning(self, edits: Edits) -> RunResult:
        """Like the reference, and compared with it, for code that has further faults."""
        return self._trusted(self._comparing(self._cloning), edits, _with(edits))

    def checked(self, edits: Edits) -> RunResult:
        """Under a check that stops where PyTorch would."""
        options = replace(self._options, keep_going=False)
        return self._trusted(Order(options, self._further()), edits, _with(edits))

    def require_reached(self, edits: Edits, checked: RunResult) -> None:
        """That the new lines of each edit run. `checked` is the run that found no fault in them."""
        if EditCoverage(edits).missed() is None:
            return
        order = Order(None, self._further(), covered=edits)
        missed = self._trusted(order, edits, "to see if the edited lines run").missed
        if missed and checked.effect:
            raise Unverifiable.at_effect(checked.effect)
        if missed:
            raise Unverifiable(f"the {self.subject} does not reach the edit of {missed}")

    @functools.cached_property
    def _reference(self) -> RunResult | str:
        workspace = self._workspace
        try:
            result = self._kept_run()
            may_hide = workspace.own_run and not (workspace.allows_effects or workspace.runs > 1)
            if result.errors or result.effect or not may_hide:
                return result
            # It may have resumed from the checkpoint of the user's own run, or met its folder.
            workspace.hides_own_files = True
            again = self._kept_run()
            workspace.hides_own_files = bool(again.errors)
            return again if again.errors else result
        except Unverifiable as reason:
            return str(reason)

    def _kept_run(self) -> RunResult:
        self.discard_values()
        self._folder.mkdir()
        order = Order(self._cloning, self._stop, keep=self._folder)
        return self._trusted(order, {}, "as written, with saved tensors cloned")

    def discard_values(self) -> None:
        shutil.rmtree(self._folder)

    def _comparing(self, options: Options | None) -> Order:
        latest = self.reference.backwards
        if not self.reference.stopped:
            latest += 1  # one too many is enough to tell
        return Order(options, StopRule(latest), compare=self._folder)

    def _further(self) -> StopRule:
        if self._stop.latest is None:
            return self._stop
        latest = self.reference.backwards + max(self._stop.after, FURTHER_BACKWARDS)
        if self.reference.ran_to_its_end:
            latest += self.reference.backwards
        return StopRule(latest)

    def _trusted(self, order: Order, edits: Edits, purpose: str) -> RunResult:
        result = self._run(order, edits, purpose)
        if result.doubt:
            raise Unverifiable(result.doubt)
        if result.effect and not order.keep and result.backwards < self.reference.last_error:
            raise Unverifiable.at_effect(result.effect)
        return result


def _with(edits: Edits) -> str:
    for text, changes in edits.items():
        return f"with the edit of {text.label}, line {min(edit.line for edit in changes)}"
    return "as written"
