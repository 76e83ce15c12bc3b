"""A report as a compiler-style diagnostic."""

from collections.abc import Iterable, Iterator, Mapping

from inplace_magic.quantities import counted, format_bytes
from inplace_magic.render import learning
from inplace_magic.render.diff import by_source, hunks
from inplace_magic.render.text.snippet import loop_lines, snippets
from inplace_magic.render.text.style import GUTTER, StyledLine, join, paragraph, visible
from inplace_magic.report import CULPRIT_ROLES, Finding, Fix, Report, Source
from inplace_magic.source.lookup import split_lines

NARROWEST = 40
CHOOSE = "which did you mean? These compute different things, and the first is likelier"
MOST_IDLE = 5  # rows of `learning`
ALARMS = {"error": "bold red", "warning": "bold yellow", "latent": "bold yellow"}

HELP = "bold cyan"
SIGN_STYLES = {"-": "red", "+": "green", " ": ""}


def render_text(report: Report, *, width: int = 88, color: bool = False) -> str:
    """The whole report, with no final newline. Only the lines of a fix can pass `width`."""
    width = max(width, NARROWEST)
    blocks = [
        list(_finding(finding, report, width)) for finding in report.findings + report.warnings
    ]
    blocks.append(list(_footer(report, width)))
    return "\n\n".join(join(block, color) for block in blocks if block)


def _finding(finding: Finding, report: Report, width: int) -> Iterator[StyledLine]:
    alarm, gutter = ALARMS[finding.severity], _gutter(finding)
    lead = [(_rank(report), "bold"), (f"{finding.severity}[{finding.kind}]", alarm), (": ", "bold")]
    yield from paragraph(lead, finding.message, width, "bold", indent=gutter + 1)
    yield from snippets(finding, report.sources, gutter, width, alarm)
    yield from _asides(_facts(finding), gutter, width)
    yield from loop_lines(finding, report.sources, gutter, width)
    yield from _help(finding, report.sources, gutter, width)


def _gutter(finding: Finding) -> int:
    """Room for the largest line number, and a space before it."""
    numbers = [label.end_line or label.line for label in finding.labels]
    for fix in _shown_in_full(finding):
        added = sum(edit.text.count("\n") for edit in fix.edits)
        numbers += [edit.end_line + added for edit in fix.edits]
    return len(str(max(numbers, default=0))) + 1


def _facts(finding: Finding) -> Iterator[tuple[str, str]]:
    yield "tensor", str(finding.tensor or "")
    if not any(finding.reason.rstrip(".") in label.message for label in finding.labels):
        yield "why", finding.reason
    for cause in finding.causes:
        yield "cause", cause.text
    for note in finding.notes:
        yield "note", note
    yield "no edit", finding.why_no_edit
    if finding.count > 1:
        yield "count", f"met {finding.count:,} times"
    if finding.fixes and finding.fixes[0].verdict == "failed":  # any other fix says it better
        yield "advice", finding.advice


def _footer(report: Report, width: int) -> Iterator[StyledLine]:
    if len(report.findings + report.warnings) != 1:
        lead = [(f"{_rank(report)}autograd-check: ", "dim")]
        style = "" if report.findings or report.warnings or report.inconclusive else "dim"
        yield from paragraph(lead, _summary(report), width, style, indent=2)
    if report.backwards and not (report.errors or report.inconclusive):
        yield from _idle(report, width)
    for finding in report.accepted:
        yield from paragraph([("accepted: ", "bold")], _accepted(finding, report), width)
    for note in report.notes:
        yield from paragraph([("note: ", "bold")], note, width)


def _summary(report: Report) -> str:
    if report.findings or report.warnings:
        errors, latent = len(report.errors), len(report.findings) - len(report.errors)
        counts = ((errors, "error"), (len(report.warnings), "warning"), (latent, "latent finding"))
        return " and ".join(counted(count, noun) for count, noun in counts if count)
    return clean_line(report)


def clean_line(report: Report) -> str:
    """For a report with no error and no warning."""
    operations, backwards = counted(report.operations, "op"), report.backwards
    if report.inconclusive:
        return f"no verdict: {'; '.join(report.inconclusive)}"
    if not backwards:
        return f"nothing was tested: autograd recorded {operations}, and no backward ran"
    clean = f"no in-place fault in {operations} and {counted(backwards, 'backward call')}"
    return "; ".join(filter(None, (clean, learning.summary(report), report.comparison)))


def _idle(report: Report, width: int) -> Iterator[StyledLine]:
    rows = learning.idle_rows(report)
    for row in rows[:MOST_IDLE]:
        why = learning.WORDS[row.state].title
        if place := learning.where(report, row.source, row.line):
            why += f" ({place})"
        yield from paragraph([("not learning: ", "bold")], f"`{row.name}`, {why}", width)
    if len(rows) > MOST_IDLE:
        more = f"{len(rows) - MOST_IDLE} more, which the report's `learning` lists"
        yield from paragraph([("not learning: ", "bold")], more, width)


def _accepted(finding: Finding, report: Report) -> str:
    culprits = (label for label in finding.labels if label.role in CULPRIT_ROLES)
    details = [learning.where(report, label.source, label.line) for label in culprits]
    return f"{finding.message} ({'; '.join([*details, counted(finding.count, 'time')])})"


def _rank(report: Report) -> str:
    if report.rank is None:
        return ""
    return f"[rank {report.rank}] "


def _help(
    finding: Finding, sources: Mapping[str, Source], gutter: int, width: int
) -> Iterator[StyledLine]:
    lead, in_full = "help: ", _shown_in_full(finding)
    if finding.advice and not finding.fixes:
        yield from paragraph([(lead, HELP)], finding.advice, width)
    if finding.has_choice:
        yield from paragraph([(lead, HELP)], CHOOSE, width)
        lead = "either: "
    for fix in finding.fixes:
        if fix in in_full:
            yield from paragraph([(lead, HELP)], fix.title, width)
            yield from _edits(fix, finding, sources, gutter)
            yield from _example(fix, gutter)
            facts = {"effect": fix.explanation, "memory": _memory(fix), "verdict": _verdict(fix)}
            yield from _asides(facts.items(), gutter, width)
        else:
            details = "; ".join(filter(None, (_memory(fix), _verdict(fix))))
            title = f"{fix.title} ({details})" if details else fix.title
            yield from paragraph([(lead, HELP)], title, width)
        lead = "  or: "


def _shown_in_full(finding: Finding) -> list[Fix]:
    fixes = finding.fixes
    return [*fixes[:1], *(fix for fix in fixes[1:] if _needs_its_effect(fix, fixes[0]))]


def _needs_its_effect(fix: Fix, best: Fix) -> bool:
    """Local fixes all compute the same. Between any others, the reader has to choose."""
    if best.scope == "choice":
        return fix.scope == "choice"
    return fix.scope == "structural" and (best.scope == "structural" or bool(fix.edits))


def _asides(facts: Iterable[tuple[str, str]], gutter: int, width: int) -> Iterator[StyledLine]:
    """A `= name: prose` line for each that has something to say."""
    for name, prose in facts:
        if prose:
            lead = [(" " * gutter + " = ", GUTTER), (f"{name}: ", "bold")]
            yield from paragraph(lead, prose, width)


def _example(fix: Fix, gutter: int) -> Iterator[StyledLine]:
    if fix.example:
        for text in split_lines(fix.example.rstrip()):
            yield [(" " * (gutter + 3), ""), (visible(text), "green")]


def _edits(
    fix: Fix, finding: Finding, sources: Mapping[str, Source], gutter: int
) -> Iterator[StyledLine]:
    shown = {label.source for label in finding.labels} | {edit.source for edit in fix.edits}
    for key, in_source in sorted(by_source(fix.edits).items()):
        if len(shown) > 1:
            yield [(" " * gutter + "::: ", GUTTER), (visible(sources[key].label), "")]
        for index, hunk in enumerate(hunks(sources[key].text, in_source)):
            if index:
                yield [("...".rjust(gutter + 1), GUTTER)]
            for sign, number, text in hunk:
                margin = f"{number:>{gutter}} "
                yield [(margin, GUTTER), (f"{sign} {visible(text)}", SIGN_STYLES[sign])]


def _memory(fix: Fix) -> str:
    if fix.extra_bytes is None:
        return ""
    if fix.extra_bytes > 0:
        return f"{format_bytes(fix.extra_bytes)} more"
    return "no extra memory"


def _verdict(fix: Fix) -> str:
    if fix.verdict == "not-run" and not fix.verdict_reason:
        return ""
    return ": ".join(filter(None, (fix.verdict.replace("-", " "), fix.verdict_reason)))
