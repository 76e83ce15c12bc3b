"""Notices a finding that comes from an older run of a cell, and names the cells to run again."""

import ast
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType

from inplace_magic.diagnose.wording import in_words
from inplace_magic.report import Cause, Finding, Fix, Report, Source
from inplace_magic.source.cell_history import History, Run, Step
from inplace_magic.source.lookup import document_of
from inplace_magic.source.written_files import writer_of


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
            if run is not None and self._history.latest[run].source.text == run.source.text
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
        cause = Cause("older-run", f"{self._what_happened(replaced, names)} {advice}")
        causes = (cause, *finding.causes)
        if len(fixes) < len(finding.fixes):  # the user has made a choice among them already
            fixes = ()
        return dataclasses.replace(
            finding, causes=causes, advice=advice, fixes=fixes, why_no_edit=""
        )

    def _what_happened(self, replaced: Step, names: list[str]) -> str:
        label, newer = replaced.run.source.label, self._history.latest[replaced.run]
        origin = f"{label}, an older run of the cell that is now {newer.source.label}"
        if replaced.is_definition:
            (name,) = replaced.binds
            newer = self._history.latest_binding[name].run
            origin = f"the `{name}` of {label}, which {newer.source.label} has replaced"
        if not names:
            return f"This fault comes from {origin}."
        verb = "comes" if len(names) == 1 else "come"
        return f"{in_words(names)} still {verb} from {origin}."

    def _advice(self, finding: Finding, replaced: Step, outdated: set[Step]) -> str:
        *runs, _ = self._history.to_run_again(self._makers(finding), outdated)
        if not runs or any(outdated.intersection(run.steps) for run in runs):
            old = replaced.run.source.label
            return f"Make anew whatever was made with {old}, and then run this cell."
        labels = ", ".join(run.source.label for run in runs)
        return f"Run again, in this order: {labels}, and then this cell."

    def _outdated(self, replaced: Step) -> set[Step]:
        if not replaced.is_definition:
            return set(replaced.run.steps)
        (name,) = replaced.binds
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
        return [run for run in makers if self._history.latest[run].number == run.number]

    def _first_replaced(self, places: Iterable[tuple[str, int]]) -> Step | None:
        """The first statement at these lines whose place a later run has taken."""
        for key, line in places:
            run = self._run_for(key)
            if run is None or run is self._history.checked:
                continue
            step = next((step for step in run.steps if _holds(step.statement, line)), None)
            if step and self._is_replaced(step):
                return step
        return None

    def _is_replaced(self, step: Step) -> bool:
        run, text = step.run, ast.dump(step.statement)
        if not step.is_definition:
            return all(ast.dump(new.statement) != text for new in self._history.latest[run].steps)
        (name,) = step.binds
        current = self._history.latest_binding[name]
        if not current.is_definition or ast.dump(current.statement) == text:
            return False
        # The later cell may have failed before it.
        return not _was_defined_by(self._namespace.get(name), run)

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
