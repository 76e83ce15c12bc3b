"""Tells the errors of two runs apart, by the lines that they blame."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.report import Finding, Report
from inplace_magic.verify.origins import Edits, TextLine, lines_before


@dataclass(frozen=True)
class Blame:
    """One finding, among the errors of the reference run."""

    same: tuple[Finding, ...]  # empty if it did not come back
    others: tuple[Finding, ...]
    own_lines: frozenset[TextLine]
    other_lines: frozenset[TextLine]

    @classmethod
    def of(cls, finding: Finding, report: Report, reference: Report) -> Blame:
        own = blamed_lines(finding, report)
        lines = [blamed_lines(each, reference) for each in reference.errors]
        # The reference goes further than a run that raised, so it can blame more lines for it.
        matching = [each for each in lines if own and each == own]
        if not matching:
            matching = [each for each in lines if each & own]
        same, others = [], []
        for error, its_lines in zip(reference.errors, lines, strict=True):
            if its_lines in matching:
                same.append(error)
            else:
                others.append(error)
        other_lines = frozenset().union(*(each for each in lines if each not in matching))
        return cls(tuple(same), tuple(others), own.union(*matching), other_lines)

    def lines_of(self, edited: Report, edits: Edits) -> list[tuple[Finding, frozenset[TextLine]]]:
        """Each error of an edited run, with the lines as written that it blames."""
        found = []
        for error in edited.errors:
            before = (lines_before(line, edits) for line in blamed_lines(error, edited))
            found.append((error, frozenset().union(*before)))
        return found


def blamed_lines(finding: Finding, report: Report) -> frozenset[TextLine]:
    """Its writes, or else the nearest thing that it has."""
    for role in ("write", "cut", "saved", "needed"):
        labels = [label for label in finding.labels if label.role == role]
        if labels:
            break
    return frozenset((report.sources[each.source].text.strip(), each.line) for each in labels)
