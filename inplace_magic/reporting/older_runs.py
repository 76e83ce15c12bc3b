"""Notices a finding that comes from an older run of a cell, and names the cells to run again."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType

from inplace_magic.diagnose.wording import in_words
from inplace_magic.report import Cause, Finding, Fix, Report, Source
from inplace_magic.source.cell_history import History, Run, Step
from inplace_magic.source.lookup import document_of
from inplace_magic.source.written_files import writer_of


@dataclass(frozen=True)
class _Replaced:
    """A statement that a later run has taken the place of."""

    step: Step
    older: Run
    newer: Run


class OlderRuns:
    """Sets one report against the history of the shell that made it."""

    def __init__(self, report: Report, history: History, namespace: Mapping[str, object]) -> None:
        self._report, self._history, self._namespace = report, history, namespace

    def explained(self) -> Report:
        """The report, with advice in place of each fix for lines that are gone."""
        findings = tuple(map(self._with_writers, map(self._explained, self._report.findings)))
        return dataclasses.replace(self._report, findings=findings)

    def after_an_edit(self, finding: Finding) -> dict[str, list[Source]]:
        """For each cell that the finding cites or edits, the cells to run once it is edited."""
        places = (*_places(finding), *_edited_by(*finding.fixes))
        edited = {key: self._run_for(key) for key, _ in places}
        makers = self._makers(finding)
        return {
            key: [each.source for each in self._history.to_run_again([run, *makers])]
            for key, run in edited.items()
            if run is not None and self._history.latest(run).source.text == run.source.text
        }

    def _with_writers(self, finding: Finding) -> Finding:
        keys = dict.fromkeys(edit.source for fix in finding.fixes for edit in fix.edits)
        cells, notes = [run.source for run in self._history.runs], list(finding.notes)
        for file in map(self._report.sources.__getitem__, keys):
            if file.path and (cell := writer_of(file, cells)):
                notes.append(
                    f"{cell.label} writes {file.label}, so make the edit in that cell. Then "
                    "restart the kernel and run the cells, since Python imports a file only once."
                )
        return dataclasses.replace(finding, notes=tuple(notes))

    def _explained(self, finding: Finding) -> Finding:
        fixes = tuple(fix for fix in finding.fixes if not self._first_replaced(_edited_by(fix)))
        ran = self._first_replaced(_places(finding))
        replaced = ran or self._first_replaced(_edited_by(*finding.fixes))
        if replaced is None:
            return dataclasses.replace(finding, fixes=fixes)
        outdated = self._outdated(replaced)
        names = self._history.variables_from(outdated)
        if not (ran or names):
            return dataclasses.replace(finding, fixes=fixes)
        advice = self._advice(finding, replaced, outdated)
        cause = Cause("older-run", f"{_what_happened(replaced, names)} {advice}")
        causes = (cause, *finding.causes)
        if len(fixes) < len(finding.fixes):  # the user has made a choice among them already
            fixes = ()
        return dataclasses.replace(
            finding, causes=causes, advice=advice, fixes=fixes, why_no_edit=""
        )

    def _advice(self, finding: Finding, replaced: _Replaced, outdated: set[Step]) -> str:
        history = self._history
        *runs, _ = history.to_run_again(self._makers(finding), outdated)
        if not runs or any(outdated.intersection(run.steps) for run in runs):
            old = replaced.older.source.label
            return f"Make anew whatever was made with {old}, and then run this cell."
        labels = ", ".join(run.source.label for run in runs)
        return f"Run again, in this order: {labels}, and then this cell."

    def _outdated(self, replaced: _Replaced) -> set[Step]:
        if not replaced.step.is_definition:
            return set(replaced.older.steps)
        (name,) = replaced.step.binds
        current = ast.dump(self._history.latest_binding[name].statement)
        return {
            step
            for run in self._history.runs
            for step in run.steps
            if step.is_definition and name in step.binds and ast.dump(step.statement) != current
        }

    def _makers(self, finding: Finding) -> list[Run]:
        """The cells that built the spoiled graph. No edit elsewhere gives its old values back."""
        runs: dict[str, list[Run]] = {}
        for label in finding.labels:
            outermost = [entry.source for entry in label.stack if entry.source] or [label.source]
            if run := self._run_for(outermost[0]):
                runs.setdefault(label.role, []).append(run)
        makers = runs.get("saved", [])
        was_saved = finding.traits.has_true_gradient and not makers
        if was_saved and finding.variable and "write" in runs:  # saved in an unchecked cell
            maker = self._history.maker(finding.variable, runs["write"][0])
            makers = [maker] if maker else []
        return [run for run in makers if self._history.latest(run).number == run.number]

    def _first_replaced(self, places: Iterable[tuple[str, int]]) -> _Replaced | None:
        return next(filter(None, (self._replaced(*place) for place in places)), None)

    def _replaced(self, key: str, line: int) -> _Replaced | None:
        history, older = self._history, self._run_for(key)
        if older is None or older is history.checked:
            return None
        step = next((step for step in older.steps if _holds(step.statement, line)), None)
        if step is None:
            return None
        text = ast.dump(step.statement)
        if not step.is_definition:
            newer = history.latest(older)
            if any(ast.dump(step.statement) == text for step in newer.steps):
                return None
            return _Replaced(step, older, newer)
        (name,) = step.binds
        current = history.latest_binding[name]
        if not current.is_definition or ast.dump(current.statement) == text:
            return None
        if _was_defined_by(self._namespace.get(name), older):  # the later cell failed before it
            return None
        return _Replaced(step, older, history.run_of(current))

    def _run_for(self, key: str) -> Run | None:
        return self._history.run_for(self._report.sources.get(key))


def _places(finding: Finding) -> Iterator[tuple[str, int]]:
    """The lines that are known to have run."""
    for label in finding.labels:
        yield label.source, label.line
        for entry in label.stack:
            if entry.source:
                yield entry.source, entry.line


def _edited_by(*fixes: Fix) -> list[tuple[str, int]]:
    return [(edit.source, edit.line) for fix in fixes for edit in fix.edits]


def _holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _was_defined_by(value: object, run: Run) -> bool:
    members = [value]
    if isinstance(value, type):
        members = list(vars(value).values())
    for member in members:
        if isinstance(member, FunctionType):
            document = document_of(member.__code__)
            if document and document.has_the_text_of(run.document):
                return True
    return False


def _what_happened(replaced: _Replaced, names: list[str]) -> str:
    older, newer = replaced.older.source.label, replaced.newer.source.label
    origin = f"{older}, an older run of the cell that is now {newer}"
    if replaced.step.is_definition:
        (name,) = replaced.step.binds
        origin = f"the `{name}` of {older}, which {newer} has replaced"
    if not names:
        return f"This fault comes from {origin}."
    verb = "comes" if len(names) == 1 else "come"
    return f"{in_words(names)} still {verb} from {origin}."
