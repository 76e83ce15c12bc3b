"""Judges a run by its values: the losses and gradients of its backwards, and its variables."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from inplace_magic.quantities import counted, first
from inplace_magic.render import learning
from inplace_magic.report import Finding, Fix, Report
from inplace_magic.verify.origins import AS_WRITTEN, Edits, TextLine
from inplace_magic.verify.rerunner import Rerunner
from inplace_magic.verify.runs import Difference, RunResult, Unverifiable

MOST_LOSSES = 3


@dataclass(frozen=True)
class Verdict:
    """What a fix is told."""

    answer: Literal["not-run", "verified", "failed"]
    reason: str
    largest_difference: float | None = None
    clean_run: RunResult | None = None  # the reason goes on to say what that has learned

    def given_to(self, fix: Fix) -> Fix:
        reason = self.reason
        if self.clean_run:
            if fix.scope == "choice":
                reason = reason.replace("the true ones", "the code as written")
                reason = _with_losses(reason, self.clean_run)
            reason = learning.with_caveats(reason, self.clean_run.report)
        told = replace(fix, verdict=self.answer, verdict_reason=reason)
        return replace(told, largest_difference=self.largest_difference)


def _with_losses(reason: str, result: RunResult) -> str:
    """A run's first losses tell the two sides of a choice apart."""
    series = list(result.losses.values())[:MOST_LOSSES]
    if not series:
        return reason
    if len(series) > 1:
        courses = "; ".join(map(_course, series))
        return f"{reason}. The losses, in the order of their backwards, are {courses}"
    (values,) = series
    during = f" over {counted(len(values), 'backward')}" if len(values) > 1 else ""
    return f"{reason}. The loss is {_course(values)}{during}"


def _course(values: list[float]) -> str:
    first, last = f"{values[0]:.4g}", f"{values[-1]:.4g}"
    if len(values) == 1:
        return first
    return f"always {first}" if len(set(values)) == 1 else f"{first} and then {last}"


def verdict_on(result: RunResult, rerunner: Rerunner, change: str = "this edit") -> Verdict:
    """For a run that was compared with the reference. Raises `Unverifiable`."""
    true, subject = rerunner.reference, rerunner.subject
    if ending := _other_ending(result, rerunner):
        return Verdict("failed", f"with {change} the {subject} {ending}")
    found = differences_in(result, rerunner)
    largest = max([result.largest_rounding, *(each.size for each in found)])
    if found:
        return Verdict("failed", describe(found[0]), largest if math.isfinite(largest) else None)
    reason = "values and gradients match the true ones"
    stopped, effect = true.stopped or result.stopped, result.effect or true.effect
    if stopped:
        reason += f" in {first(min(true.backwards, result.backwards), 'backward')}"
    if result.differences and _rounds_differently(rerunner):
        exact = (gap for gap in result.differences if not gap.is_estimate)
        largest = max([largest, *(gap.size for gap in exact if gap.is_of_a_backward)])
        reason += f", within the rounding of half precision, by which the {subject} itself varies"
    reason += f", largest difference {largest:.2g}"
    if true.failure and not stopped:
        reason += f", up to where the {subject} raises, with {change} or without, {true.failure}"
    if effect:
        reason += f"; the extra run was stopped {effect}, and what runs later was not compared"
    elif stopped:
        reason += "; what runs later was not compared"
    return Verdict("verified", reason, largest, true)


def differences_in(result: RunResult, rerunner: Rerunner) -> list[Difference]:
    """Those that can be blamed on the run: named tensors first, and then the earliest."""
    if not result.differences:
        return []
    require_same_values(rerunner)
    # Variables that differ in each run, such as a timing, or a `torch.empty`.
    unsteady = {each.what for each in rerunner.repeated.differences if not each.is_of_a_backward}
    found = [each for each in result.differences if each.what not in unsteady]
    if _rounds_differently(rerunner):
        found = [each for each in found if not each.may_be_rounding]
    named = sorted((each for each in found if each.is_variable), key=lambda each: -each.size)
    return named + [each for each in found if not each.is_variable]


def require_same_side_values(result: RunResult, edits: Edits, rerunner: Rerunner) -> None:
    """Raises `Unverifiable`, and fails no edit, since a duration can repeat itself by chance."""
    if result.effect or rerunner.reference.effect:  # the two were stopped at different lines
        return
    true = rerunner.reference.side_values
    changed = [what for what in true if result.side_values.get(what, true[what]) != true[what]]
    changed = [what for what in changed if rerunner.repeated.side_values.get(what) == true[what]]
    if changed:  # a plain run is also faster, and takes less memory
        alike = rerunner.compared(edits, cloning=True).side_values
        changed = [what for what in changed if alike.get(what) != true[what]]
    if changed:
        raise Unverifiable(f"the gradients match, but with this edit {changed[0]} changes")


def require_same_values(rerunner: Rerunner) -> None:
    """Raises `Unverifiable` for code that does not agree with itself."""
    require_same_ending(rerunner)
    unsteady = (each for each in rerunner.repeated.differences if each.is_of_a_backward)
    if not all(difference.may_be_rounding for difference in unsteady):
        raise Unverifiable(
            f"the {rerunner.subject} gives other gradients each time, even from the same state"
        )


def _rounds_differently(rerunner: Rerunner) -> bool:
    """As when a kernel in half precision adds in a varying order."""
    return any(difference.is_of_a_backward for difference in rerunner.repeated.differences)


def require_same_ending(rerunner: Rerunner) -> None:
    """Before an edit is blamed: an earlier run may have left a file that changes the next."""
    true, again = rerunner.reference, rerunner.repeated
    if again.effect:  # a thread's can come a little sooner or later
        return
    if again.failure and not true.failure:
        raise Unverifiable(f"when it runs once more, the {rerunner.subject} raises {again.failure}")
    if again.backwards != true.backwards or bool(again.failure) != bool(true.failure):
        raise Unverifiable(f"the {rerunner.subject} ends in another way each time that it runs")


def describe(difference: Difference) -> str:
    if math.isinf(difference.size):
        return f"{difference.what} is missing, or has another shape, dtype or range"
    if difference.is_estimate:
        return f"{difference.what} is off by about {difference.size:.2g} in norm"
    return f"{difference.what} is off by up to {difference.size:.2g}"


def _other_ending(result: RunResult, rerunner: Rerunner) -> str | None:
    """How the run ended, if the reference did not end that way."""
    true, failure = rerunner.reference, result.failure
    as_many = result.backwards == true.backwards or (true.stopped and result.stopped)
    if result.effect or (as_many and str(failure) == str(true.failure)):
        return None
    if failure and failure.is_autograd_error and not true.failure:
        return f"raises {failure}"
    if true.failure and result.backwards >= true.backwards:
        raise Unverifiable(
            f"even with saved tensors cloned, the {rerunner.subject} raises {true.failure}"
        )
    require_same_ending(rerunner)
    if failure:
        return f"raises {failure}"
    if result.backwards > true.backwards:
        return f"runs more than {counted(true.backwards, 'backward')}"
    return f"runs {counted(result.backwards, 'backward')}, and not {true.backwards:,}"


class Blame:
    """The lines of one finding, and those of the reference run's other errors."""

    def __init__(self, finding: Finding, report: Report, reference: Report) -> None:
        own = blamed_lines(finding, report)
        blamed = [(error, blamed_lines(error, reference)) for error in reference.errors]
        # The reference goes further than a run that raised, so it can blame more lines for it.
        has_twin = any(lines == own for _, lines in blamed)
        self.messages: set[str] = set()  # empty if it did not come back
        self.own_lines, self.other_lines = set(own), set[TextLine]()
        self.has_other_writes = False
        for error, lines in blamed:
            if lines & own and (lines == own or not has_twin):
                self.messages.add(error.message)
                self.own_lines |= lines
            else:
                self.other_lines |= lines
                self.has_other_writes |= error.traits.has_true_gradient


def blamed_lines(finding: Finding, report: Report, edits: Edits = AS_WRITTEN) -> set[TextLine]:
    """Its writes, or else the nearest thing that it has, as they were before these edits."""
    for role in ("write", "cut", "saved", "needed"):
        if lines := lines_with_role(role, finding, report):
            break
    return set().union(*map(edits.as_written, lines))


def lines_with_role(role: str, finding: Finding, report: Report) -> frozenset[TextLine]:
    labels = (label for label in finding.labels if label.role == role)
    return frozenset((report.sources[label.source].text.strip(), label.line) for label in labels)
