"""Who learns, in words: for the clean line, for a verdict, and for the Learning view."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from inplace_magic.quantities import counted, in_backticks, listed
from inplace_magic.report import LearningRow, Report, State
from inplace_magic.source.lookup import split_lines

MOST_NAMED = 3
_IN_PART = " (in part)"


_GREEN, _AMBER, _SLATE = "#17642a", "#8a5300", "#54585f"  # under white type, in any theme


class StateWords(NamedTuple):
    """What is said of the parameters in one state."""

    title: str
    meaning: str
    colour: str = _AMBER


# In the order of the Learning view, where what is likeliest a mistake comes first.
WORDS: dict[State, StateWords] = {
    "cut": StateWords("cut off", "It runs, but its way to the loss is cut."),
    "not-stepped": StateWords("not stepped", "It gets a gradient, which no step uses."),
    "zero": StateWords("zero gradient", "Its gradient was all zero whenever the check looked."),
    "unused": StateWords("result unused", "It runs, but its result reaches no loss."),
    "unknown": StateWords("no gradient", "It got no gradient, and the check did not see why."),
    "not-called": StateWords("not called", "It took no part in a forward pass."),
    "no-grad": StateWords("grad mode off", "It runs only with grad mode off.", _SLATE),
    "frozen": StateWords("frozen", "It does not require grad.", _SLATE),
    "learns": StateWords("learns", "A step updates it with its gradient.", _GREEN),
}
_REACHED = StateWords("gets a gradient", "A backward reaches it, and no step ran.", _GREEN)
_IN_DOUBT = StateWords("gets a gradient", "It may learn nothing, while values are not finite.")


def words_for(row: LearningRow, report: Report) -> StateWords:
    if row.state != "learns":
        return WORDS[row.state]
    if _is_not_finite(report):
        return _IN_DOUBT
    return WORDS[row.state] if was_updated(report) else _REACHED


def _is_not_finite(report: Report) -> bool:
    return any(warning.kind == "non-finite" for warning in report.warnings)


def was_updated(report: Report) -> bool:
    """By an optimizer, or by hand. Without that, a row that learns has the line of a backward."""
    backwards = {(backward.source, backward.line) for backward in report.flows.backwards}
    learners = (row for row in report.learning if row.state == "learns")
    return bool(report.steps) or any((row.source, row.line) not in backwards for row in learners)


def in_order(report: Report) -> list[LearningRow]:
    order = list(WORDS)
    return sorted(report.learning, key=lambda row: order.index(row.state))


def idle_rows(report: Report) -> list[LearningRow]:
    return [row for row in in_order(report) if row.state != "learns"]


def names_of(parameters: Iterable[str], report: Report) -> list[str]:
    """Those of the rows that hold them, or of a model that has several such rows and no other."""
    wanted = set(parameters)
    by_model: dict[str, list[LearningRow]] = defaultdict(list)
    for row in report.learning:
        by_model[row.name.partition(".")[0].removesuffix(_IN_PART)].append(row)
    names = []
    for model, rows in by_model.items():
        whole = [row for row in rows if wanted.issuperset(row.parameters)]
        if any(not wanted.isdisjoint(row.parameters) for row in rows if row not in whole):
            names.append(f"{model}{_IN_PART}")
        elif len(whole) == len(rows) > 1:
            names.append(model)
        else:
            names += (row.name for row in whole)
    return names


def summary(report: Report) -> str:
    """How much learns, as a clause. Empty if the run has met no parameter."""
    learners = [row for row in report.learning if row.state == "learns"]
    count, total = _count(learners), _count(report.learning)
    if not total:
        return ""
    one, many, ending = "gets a gradient", "get a gradient", ""
    if _is_not_finite(report):
        ending = ", but some values are not finite"
    elif not was_updated(report):
        ending = ", and no step ran"
    else:
        one, many = "learns", "learn"
    if not count:
        return f"no parameter {one}"
    if total == 1:
        return f"the one parameter tensor {one}{ending}"
    if count == total:
        every = "both" if total == 2 else f"all {total:,}"
        return f"{every} parameter tensors {many}{ending}"
    share = _share(sum(row.size for row in learners), sum(row.size for row in report.learning))
    return f"{count:,} of {total:,} parameter tensors {one if count == 1 else many}{share}{ending}"


def where(report: Report, source: str | None, line: int | None) -> str:
    return f"{report.sources[source].label}, line {line}" if source else ""


def code_at(report: Report, source: str | None, line: int | None) -> str:
    if not (source and line):
        return ""
    return "".join(split_lines(report.sources[source].text)[line - 1 : line]).strip()


def with_caveats(verdict: str, report: Report) -> str:
    """A run can be free of errors, and still not learn."""
    rows = idle_rows(report)
    named = [f"`{row.name}` ({WORDS[row.state].title})" for row in rows[:MOST_NAMED]]
    if len(rows) > MOST_NAMED:
        named.append(counted(_count(rows[MOST_NAMED:]), "more tensor"))
    if named:
        verdict += f". In that run {listed(named)} {'does' if len(named) == 1 else 'do'} not learn"
    if report.warnings:
        verdict += f". That run has a warning: {report.warnings[0].message}"
    return verdict


def losses_of_steps(report: Report) -> str:
    """Which backwards feed each step, as a clause. Empty if no step has had a gradient."""
    clauses = []
    for step in report.flows.steps:
        backwards = (report.flows.backwards[index] for index in step.backwards)
        codes = dict.fromkeys(code_at(report, line.source, line.line) for line in backwards)
        names = names_of(step.parameters, report)
        if codes and names:
            clauses.append(f"the step of {in_backticks(names)} uses {in_backticks(codes)}")
    return "; ".join(dict.fromkeys(clauses))


def _count(rows: Iterable[LearningRow]) -> int:
    return sum(len(row.parameters) for row in rows)


def _share(part: int, whole: int) -> str:
    if not 0 < part < whole:
        return ""
    percent = 100 * part / whole
    if percent > 99:
        return " (over 99% of the values)"
    return f" ({percent:.2g}% of the values)" if percent >= 0.01 else " (under 0.01% of the values)"
