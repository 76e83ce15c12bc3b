"""Which run of which cell gave each variable, and so which cells must run again after a change."""

from __future__ import annotations

import ast
import difflib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from inplace_magic.report import Source
from inplace_magic.source import flow, syntax
from inplace_magic.source.cells import MAGIC, REMEMBERED_CELLS
from inplace_magic.source.flow import Definition
from inplace_magic.source.lookup import Document

_ONLY_SHOW = ("print", "display")
# What these read is looked up at each pass, so it is no part of an instance.
_RUN_LATER = ("forward", "__call__")

_ALIKE = 0.7  # the share of equal lines from which a text counts as an earlier draft of a cell


@dataclass(frozen=True, eq=False)
class Step:
    """One top-level statement. It is read from the text, so a branch counts as taken."""

    statement: ast.stmt
    binds: frozenset[str]
    reads: frozenset[str]  # before it binds them itself
    reads_when_called: frozenset[str] = frozenset()  # for a function or a class
    changes_what_it_reads: bool = False

    @property
    def is_definition(self) -> bool:
        return isinstance(self.statement, Definition)


@functools.lru_cache(2 * REMEMBERED_CELLS)
def _steps_in(document: Document) -> list[Step]:
    """An import gives the same module each time it runs, so it is no step."""
    steps = []
    statements = document.tree.body if document.tree else []
    for statement in statements:
        if isinstance(statement, Definition):
            steps.append(_definition(statement))
        elif not isinstance(statement, ast.Import | ast.ImportFrom):
            steps.append(_plain(statement))
    return steps


def _definition(statement: Definition) -> Step:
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
    return Step(statement, frozenset({statement.name}), reads, frozenset(later))


def _plain(statement: ast.stmt) -> Step:
    binds = frozenset(path for path in flow.binds(statement) if path.owner is None)
    taken = flow.read_before_bound([statement, *flow.statements_in(statement)])
    reads = frozenset(path.root for path in taken)
    changes = any(map(_has_an_effect, ast.walk(statement)))
    return Step(statement, binds, reads, changes_what_it_reads=changes)


def _has_an_effect(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return getattr(node.value.func, "id", "") not in _ONLY_SHOW
    return False


@dataclass(eq=False)
class Run:
    """One run of a cell."""

    document: Document
    steps: list[Step] = field(default_factory=list)

    @property
    def source(self) -> Source:
        return self.document.source

    @property
    def number(self) -> int:
        return self.document.number


class History:
    """The runs of a shell's cells, which end with the checked one."""

    def __init__(self, runs: Sequence[Sequence[Document]]) -> None:
        """Each run is its cell, followed by the parts of it that magics such as `%%time` ran."""
        self.runs = [Run(documents[0]) for documents in runs]
        self.checked = self.runs[-1]
        self.latest_binding: dict[str, Step] = {}
        self._run_of: dict[Step, Run] = {}
        self._inputs: dict[Step, dict[str, Step]] = {}
        for run, documents in zip(self.runs, runs, strict=True):
            for document in documents:
                for step in _steps_in(document):
                    self._add(step, run)
        self._latest = self._latest_runs()

    def run_for(self, source: Source | None) -> Run | None:
        if source is None or source.path is not None:
            return None
        return next((run for run in self.runs if run.source.label == source.label), None)

    def run_of(self, step: Step) -> Run:
        return self._run_of[step]

    def latest(self, run: Run) -> Run:
        """The last run of the same cell."""
        return self._latest[run]

    def steps_of_cell(self, run: Run) -> set[Step]:
        """Of all its runs."""
        runs = (each for each in self.runs if self.latest(each) is self.latest(run))
        return {step for each in runs for step in each.steps}

    def maker(self, name: str, reader: Run) -> Run | None:
        """The other cell that made the value which a run found in this variable."""
        step = self._inputs_of(reader).get(name)
        while step is not None and self.latest(self.run_of(step)) is self.latest(reader):
            step = self._inputs[step].get(name)
        return self._run_of.get(step) if step else None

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
            more = chosen | {self.run_of(step) for step in self._needed(stale) - outdated}
            # A cell that has run again since, on fresh values, is up to date.
            more = {run for run in more if run in chosen or stale & set(self.latest(run).steps)}
            more = {run for run in more if self.latest(run) is not self.checked}
            if more <= chosen:
                break
            chosen |= more
        ordered = [self.latest(run) for run in sorted(chosen, key=self._place_in_order)]
        return [*(run for run in dict.fromkeys(ordered) if run is not self.checked), self.checked]

    def _add(self, step: Step, run: Run) -> None:
        inputs: dict[str, Step] = {}
        waiting = list(step.reads)
        while waiting:
            name = waiting.pop()
            if name not in inputs and name in self.latest_binding:
                inputs[name] = self.latest_binding[name]
                waiting += inputs[name].reads_when_called
        run.steps.append(step)
        self._run_of[step], self._inputs[step] = run, inputs
        self.latest_binding.update(dict.fromkeys(step.binds, step))

    def _inputs_of(self, run: Run) -> dict[str, Step]:
        """What it takes from earlier runs."""
        pairs = (pair for step in run.steps for pair in self._inputs[step].items())
        return {name: step for name, step in pairs if self.run_of(step) is not run}

    def _derived_from(self, steps: Iterable[Step]) -> set[Step]:
        derived = set(steps)
        for step, inputs in self._inputs.items():
            if not derived.isdisjoint(inputs.values()):
                derived.add(step)
        return derived

    def _needed(self, stale: set[Step]) -> set[Step]:
        """The stale steps that made what the checked cell uses, or that changed it afterwards."""
        needed: set[Step] = set()
        waiting = list(self._inputs_of(self.checked).values())
        while waiting:
            step = waiting.pop()
            if step in needed or step not in stale:
                continue
            needed.add(step)
            waiting += self._inputs[step].values()
            if not step.is_definition:
                readers = (each for each in stale if step in self._inputs[each].values())
                waiting += (reader for reader in readers if reader.changes_what_it_reads)
        return needed

    def _place_in_order(self, run: Run) -> tuple[int, int]:
        """A cell goes after those that it reads from, also if they have run again since."""
        return len(self._cells_behind(run)), run.number

    def _cells_behind(self, run: Run) -> set[Run]:
        seen, waiting = {self.latest(run)}, [run]
        while waiting:
            for step in self._inputs_of(waiting.pop()).values():
                latest = self.latest(self.run_of(step))
                if latest not in seen:
                    seen.add(latest)
                    waiting.append(latest)
        return seen

    def _latest_runs(self) -> dict[Run, Run]:
        """Where the front end sent no id, a cell is known by its text."""
        by_id = {run.source.cell_id: run for run in self.runs if run.source.cell_id}
        bodies = {run: _body(run.document) for run in self.runs}
        by_text = {body: run for run, body in bodies.items()}
        latest = {}
        for run, body in bodies.items():
            twin = by_text[body]
            latest[run] = by_id.get(run.source.cell_id or twin.source.cell_id or "", twin)
            if not latest[run].source.cell_id and _are_alike(body, bodies[self.checked]):
                latest[run] = self.checked
        return latest


@functools.lru_cache(2 * REMEMBERED_CELLS)
def _body(document: Document) -> tuple[str, ...]:
    lines = (line.strip() for line in document.lines)
    return tuple(line for line in lines if line and not line.startswith(f"%%{MAGIC}"))


def _are_alike(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    if set(one).isdisjoint(other):
        return False
    return difflib.SequenceMatcher(None, one, other).ratio() >= _ALIKE
