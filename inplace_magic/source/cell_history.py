"""Which run of which cell gave each variable, and so which cells must run again after a change."""

from __future__ import annotations

import ast
import difflib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inplace_magic.report import Source
from inplace_magic.search import reachable
from inplace_magic.source import flow, syntax
from inplace_magic.source.cells import MAGIC, Cell
from inplace_magic.source.flow import Definition

MOST_RUNS = 1000

_ONLY_SHOW = ("print", "display")
# What these read is looked up at each pass, so it is no part of an instance.
_RUN_LATER = ("forward", "__call__")

_ALIKE = 0.7  # the share of equal lines from which a text counts as an earlier draft of a cell


@dataclass(frozen=True, eq=False)
class Step:
    """One top-level statement. It is read from the text, so a branch counts as taken."""

    run: Run
    statement: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]  # before it binds them itself
    reads_when_called: frozenset[str] = frozenset()  # for a function or a class
    changes_what_it_reads: bool = False

    @property
    def is_definition(self) -> bool:
        return isinstance(self.statement, Definition)


def _definition(run: Run, statement: Definition) -> Step:
    members = statement.body if isinstance(statement, ast.ClassDef) else [statement]
    now = [*statement.decorator_list, *getattr(statement, "bases", ())]
    later: set[str] = set()
    for member in members:
        if not isinstance(member, syntax.Function):
            now.append(member)
            continue
        now += (member.args, *member.decorator_list)
        if member is statement or member.name not in _RUN_LATER:
            body = ast.Module(member.body, [])
            own = {*syntax.every_parameter(member), *flow.binds(body)}
            later |= {path.root for path in flow.reads(body) | flow.binds(body)} - own
    reads = frozenset(path.root for node in now for path in flow.reads(node))
    return Step(run, statement, frozenset({statement.name}), reads, frozenset(later))


def _plain(run: Run, statement: ast.stmt) -> Step:
    binds = frozenset(path for path in flow.binds(statement) if path.owner is None)
    taken = flow.read_before_bound([statement, *flow.statements_in(statement)])
    reads = frozenset(path.root for path in taken)
    changes = any(map(_has_an_effect, ast.walk(statement)))
    return Step(run, statement, binds, reads, changes_what_it_reads=changes)


def _has_an_effect(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return getattr(node.value.func, "id", "") not in _ONLY_SHOW
    return False


class Run:
    """One run of a cell."""

    def __init__(self, cell: Cell) -> None:
        self._cell, self.document = cell, cell.document
        self.source, self.number = cell.document.source, cell.document.number

    @functools.cached_property
    def steps(self) -> list[Step]:
        """An import gives the same module each time it runs, so it is no step."""
        steps = []
        for document in (self.document, *(part.document for part in self._cell.fragments)):
            statements = document.tree.body if document.tree else []
            for statement in statements:
                if isinstance(statement, Definition):
                    steps.append(_definition(self, statement))
                elif not isinstance(statement, ast.Import | ast.ImportFrom):
                    steps.append(_plain(self, statement))
        return steps

    @functools.cached_property
    def body(self) -> tuple[str, ...]:
        lines = (line.strip() for line in self.document.lines)
        return tuple(line for line in lines if line and not line.startswith(f"%%{MAGIC}"))


_run_of_cell = functools.lru_cache(MOST_RUNS)(Run)


class History:
    """The latest runs of a shell's cells, which end with the checked one.

    They are parsed only for a question that needs it, and a fault within one cell raises none.
    """

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.runs = list(map(_run_of_cell, cells[-MOST_RUNS:]))
        self.checked = self.runs[-1]

    @functools.cached_property
    def latest_binding(self) -> dict[str, Step]:
        return {name: step for run in self.runs for step in run.steps for name in step.binds}

    def run_for(self, source: Source | None) -> Run | None:
        if source is None or source.path is not None:
            return None
        return next((run for run in self.runs if run.source.label == source.label), None)

    def steps_of_cell(self, run: Run) -> set[Step]:
        """Of all its runs."""
        runs = (each for each in self.runs if self.latest[each] is self.latest[run])
        return {step for each in runs for step in each.steps}

    def maker(self, name: str, reader: Run) -> Run | None:
        """The other cell that made the value which a run found in this variable."""
        step = self._inputs_of(reader).get(name)
        while step is not None and self.latest[step.run] is self.latest[reader]:
            step = self._inputs[step].get(name)
        return step.run if step else None

    def variables_from(self, steps: Iterable[Step]) -> list[str]:
        """Those that the checked cell takes from other cells, and that derive from these steps."""
        derived = self._derived_from(steps)
        inputs = self._inputs_of(self.checked)
        names = [name for name, step in inputs.items() if step in derived]
        return sorted(name for name in names if not inputs[name].is_definition)

    def to_run_again(self, edited: Iterable[Run], outdated: Iterable[Step] = ()) -> list[Run]:
        """The latest runs of the cells to run again, in order, with the checked cell last.

        `edited` cells must run again themselves. `outdated` steps have been replaced already, so
        only what derives from them must.
        """
        outdated, chosen = set(outdated), set(edited)
        while True:
            # A cell that runs again makes all of its variables anew, and not only the stale one.
            remade = {step for run in chosen for step in self.steps_of_cell(run)}
            stale = self._derived_from(outdated | remade)
            more = chosen | {step.run for step in self._needed(stale) - outdated}
            # A cell that has run again since, on fresh values, is up to date.
            more = {run for run in more if run in chosen or stale & set(self.latest[run].steps)}
            more = {run for run in more if self.latest[run] is not self.checked}
            if more <= chosen:
                break
            chosen |= more
        ordered = [self.latest[run] for run in sorted(chosen, key=self._place_in_order)]
        return [*(run for run in dict.fromkeys(ordered) if run is not self.checked), self.checked]

    @functools.cached_property
    def _inputs(self) -> dict[Step, dict[str, Step]]:
        """For each step, the one that last bound each variable that it or its callees read."""
        inputs, bound = {}, dict[str, Step]()

        def read_by_callee(name: str) -> Iterable[str]:
            return bound[name].reads_when_called if name in bound else ()

        for run in self.runs:
            for step in run.steps:
                names = set(reachable(step.reads, read_by_callee))
                inputs[step] = {name: bound[name] for name in names if name in bound}
                bound.update(dict.fromkeys(step.binds, step))
        return inputs

    def _inputs_of(self, run: Run) -> dict[str, Step]:
        """What it takes from earlier runs."""
        pairs = (pair for step in run.steps for pair in self._inputs[step].items())
        return {name: step for name, step in pairs if step.run is not run}

    def _derived_from(self, steps: Iterable[Step]) -> set[Step]:
        derived = set(steps)
        for step, inputs in self._inputs.items():
            if not derived.isdisjoint(inputs.values()):
                derived.add(step)
        return derived

    def _needed(self, stale: set[Step]) -> set[Step]:
        """The stale steps that made what the checked cell uses, or that changed it afterwards."""

        def needed_with(step: Step) -> set[Step]:
            steps = stale.intersection(self._inputs[step].values())
            if not step.is_definition:
                readers = (other for other in stale if step in self._inputs[other].values())
                steps.update(reader for reader in readers if reader.changes_what_it_reads)
            return steps

        read = stale.intersection(self._inputs_of(self.checked).values())
        return set(reachable(read, needed_with))

    def _place_in_order(self, run: Run) -> tuple[int, int]:
        """A cell goes after those that it reads from, also if they have run again since."""

        def read_by(reader: Run) -> set[Run]:
            makers = {self.latest[step.run] for step in self._inputs_of(reader).values()}
            return makers - {self.latest[run]}

        return len(set(reachable([run], read_by))), run.number

    @functools.cached_property
    def latest(self) -> dict[Run, Run]:
        """The last run of the same cell. Where the front end sent no id, that is known by text."""
        by_id = {run.source.cell_id: run for run in self.runs if run.source.cell_id}
        by_text = {run.body: run for run in self.runs}
        latest = {}
        for run in self.runs:
            twin = by_text[run.body]
            latest[run] = by_id.get(run.source.cell_id or twin.source.cell_id or "", twin)
            if not latest[run].source.cell_id and _are_alike(run.body, self.checked.body):
                latest[run] = self.checked
        return latest


def _are_alike(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    if set(one).isdisjoint(other):
        return False
    return difflib.SequenceMatcher(None, one, other).ratio() >= _ALIKE
