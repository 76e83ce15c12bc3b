"""The runs that a verdict can ask for. A subclass carries them out, in a shell or in a child."""

import abc
import functools
import shutil
from dataclasses import replace

from inplace_magic.options import Options
from inplace_magic.verify.origins import AS_WRITTEN, Edits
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
        self._compared: dict[tuple[Edits, bool], RunResult] = {}

    @abc.abstractmethod
    def _run(self, order: Order, edits: Edits) -> RunResult:
        """Never gives a result with a doubt."""

    @functools.cached_property
    def reference(self) -> RunResult:
        """As written, with each saved tensor cloned."""
        order, workspace = Order(self._cloning, self._stop, keep=self._folder), self._workspace
        result = self._trusted(order, AS_WRITTEN)
        may_hide = workspace.own_run and not (workspace.allows_effects or workspace.runs > 1)
        if result.errors or result.effect or not may_hide:
            return result
        # It may have resumed from the checkpoint of the user's own run, or met its folder.
        workspace.hides_own_files = True
        again = self._trusted(order, AS_WRITTEN)
        workspace.hides_own_files = bool(again.errors)
        return again if again.errors else result

    @property
    def repeated(self) -> RunResult:
        """The reference once more, to see whether the code even agrees with itself."""
        return self.compared(AS_WRITTEN, cloning=True)

    @property
    def has_repeated(self) -> bool:
        """Whether `repeated` would cost no further run."""
        return (AS_WRITTEN, True) in self._compared

    def compared(self, edits: Edits, *, cloning: bool) -> RunResult:
        """With the reference: on plain PyTorch, or cloning too, for code with further faults."""
        if (edits, cloning) not in self._compared:
            self._compared[edits, cloning] = self._trusted(self.comparing(cloning), edits)
        return self._compared[edits, cloning]

    def checked(self, edits: Edits) -> RunResult:
        """Under a check that stops where PyTorch would."""
        options = replace(self._options, keep_going=False)
        return self._trusted(Order(options, self._further()), edits)

    def require_reached(self, edits: Edits, checked: RunResult) -> None:
        """That the new lines of each edit run. `checked` is the run that found no fault in them."""
        added = edits.new_code()
        if not added:
            return
        texts = frozenset(text for lines in added.values() for text, _ in lines)
        ran = self._trusted(Order(None, self._further(), traced=texts), edits).lines_run
        missed = [place for place, lines in added.items() if not lines & ran]
        if missed and checked.effect:
            raise Unverifiable.at_effect(checked.effect)
        if missed:
            raise Unverifiable(f"the {self.subject} does not reach the edit of {missed[0]}")

    def discard_values(self) -> None:
        shutil.rmtree(self._folder)

    def comparing(self, cloning: bool) -> Order:
        latest = self.reference.backwards
        if not self.reference.stopped:
            latest += 1  # one too many is enough to tell
        return Order(self._cloning if cloning else None, StopRule(latest), compare=self._folder)

    def _further(self) -> StopRule:
        if self._stop.latest is None:
            return self._stop
        latest = self.reference.backwards + max(self._stop.after, FURTHER_BACKWARDS)
        if self.reference.ran_to_its_end:
            latest += self.reference.backwards
        return StopRule(latest)

    def _trusted(self, order: Order, edits: Edits) -> RunResult:
        result = self._run(order, edits)
        if result.effect and not order.keep and result.backwards < self.reference.last_error:
            raise Unverifiable.at_effect(result.effect)
        return result
