"""What a check found, as plain frozen data, and its JSON, with the table of each kind's traits.

A report holds no tensor and no frame, so keeping one keeps no graph alive. Every field added
after format 1 needs a default, so that stored reports still open.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, assert_never

Kind = Literal[
    "saved-mutated",
    "leaf-write",
    "view-write",
    "freed-graph",
    "silent",
    "no-gradient",
    "wrong-step",
    "non-finite",
]
CULPRIT_ROLES = ("write", "cut", "step", "source")
STEP_ROLES = ("saved", *CULPRIT_ROLES, "mask", "needed")  # of the labels that are numbered
State = Literal[
    "learns", "frozen", "no-grad", "cut", "unused", "not-called", "not-stepped", "zero", "unknown"
]

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT = 3

Severity = Literal["error", "latent", "warning"]
# A "choice" is one of a finding's first two fixes, which compute different things.
Scope = Literal["local", "structural", "choice"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What sets one kind apart: how it behaves, and then what the explorer says of it."""

    raises: bool  # PyTorch raises for an error of this kind. If not, only we can fail a test
    why_no_true_gradient: str | None  # None if cloning the saved tensors would give one
    culprit: Literal["write", "cut", "step", "source"]  # the role of the line to blame
    stand_ins: tuple[str, ...] = ()  # the roles that take its place, if that line is a library's

    lead: str  # before the message of an error
    chip: str  # what happened. `{}` is the tensor's name
    nameless: str = "tensor"  # in the chip, where there is no one name
    spoiled: str = "overwritten"  # on the box that saved the tensor
    write: str  # on the box that wrote
    sign: str = "✎"  # before those words
    arrow: str = "overwrites"

    @property
    def fails_when_caught(self) -> bool:
        """Whether the exit status is 1 even so. Programs try a backward to probe for a graph."""
        return self.culprit == "write"

    @property
    def has_true_gradient(self) -> bool:
        return self.why_no_true_gradient is None


def traits_of(kind: Kind) -> Traits:
    match kind:
        case "saved-mutated":
            return Traits(
                raises=True,
                why_no_true_gradient=None,
                culprit="write",
                stand_ins=("carried",),
                lead="Broken backward",
                chip="{} overwritten",
                write="in-place write",
            )
        case "leaf-write":
            return Traits(
                raises=True,
                why_no_true_gradient="PyTorch refuses the write",
                culprit="write",
                lead="Write to a leaf",
                chip="{} is a leaf",
                write="write to a leaf",
            )
        case "view-write":
            return Traits(
                raises=True,
                why_no_true_gradient="PyTorch refuses the write",
                culprit="write",
                lead="Write not allowed",
                chip="{} cannot be written to",
                write="forbidden write",
            )
        case "freed-graph":
            return Traits(
                raises=True,
                why_no_true_gradient="backward raises",
                culprit="write",
                stand_ins=("carried", "saved", "caller"),
                lead="Graph already freed",
                chip="graph freed",
                spoiled="freed",
                write="freed the graph",
                arrow="frees",
            )
        case "silent":
            return Traits(
                raises=False,
                why_no_true_gradient=None,
                culprit="write",
                stand_ins=("carried",),
                lead="Silently wrong gradient",
                chip="{} changed unnoticed",
                spoiled="changed",
                write="unnoticed write",
            )
        case "no-gradient":
            return Traits(
                raises=True,
                why_no_true_gradient="backward raises",
                culprit="cut",
                lead="Missing gradient",
                chip="{} gets no gradient",
                nameless="part of the graph",
                write="gradient stops",
                sign="✂",
            )
        case "wrong-step":
            return Traits(
                raises=False,
                why_no_true_gradient="it is the step that is wrong",
                culprit="step",
                stand_ins=("caller",),
                lead="Wrong step",
                chip="{} is stepped wrongly",
                nameless="model",
                write="step",
            )
        case "non-finite":
            return Traits(
                raises=False,
                why_no_true_gradient="the gradient is that of the code as written",
                culprit="source",
                lead="NaN or infinity",
                chip="{} is not finite",
                nameless="a value",
                write="not finite from here",
                sign="∞",
            )
        case _:
            assert_never(kind)


class ReportError(ValueError):
    """The data is not a report that this version can read."""


@dataclass(frozen=True, slots=True)
class Source:
    """A cell as typed, or a file. Its text is whole until the report is stored."""

    label: str
    text: str
    path: str | None = None  # None for a cell
    library: bool = False  # part of an installed package
    cell_id: str | None = None  # the notebook's id of the cell, where the front end sent one
    excerpt: bool = False  # lines have been left empty
    classes: tuple[tuple[str, int, int], ...] = ()  # an excerpt's, with their first and last lines


@dataclass(frozen=True, slots=True)
class StackEntry:
    """One frame. Torch's own files are not embedded in a report, so they have no `source`."""

    label: str
    line: int
    function: str
    code: str = ""
    library: bool = False
    source: str | None = None


@dataclass(frozen=True, slots=True)
class Label:
    """A place in the code. Lines count from 1, columns are characters from 0, end excluded."""

    role: str  # saved, write, read, cut, step, needed, caller, made, alias, carried, suspect, also
    source: str
    line: int
    end_line: int | None = None
    column: int | None = None  # None when only the line is certain
    end_column: int | None = None
    message: str = ""
    box: int | None = None
    stack: tuple[StackEntry, ...] = ()  # outermost first


@dataclass(frozen=True, slots=True, order=True)
class Edit:
    """Replaces the whole lines `line` to `end_line` with `text`. An empty text deletes them."""

    source: str
    line: int
    end_line: int
    text: str


@dataclass(frozen=True, slots=True)
class Fix:
    """One way to repair a finding: edits, or advice with an example."""

    title: str
    scope: Scope
    verdict: Literal["not-run", "verified", "failed"] = "not-run"
    edits: tuple[Edit, ...] = ()
    explanation: str = ""  # what it does to the values, or to what is learned
    example: str = ""  # code in the user's names, for advice that has no edit
    extra_bytes: int | None = None
    verdict_reason: str = ""
    largest_difference: float | None = None
    assumption: str = ""  # the last sentence of `explanation`, until a run has shown it to hold
    removes_write: bool = False  # as a maintainer would, where other edits add a clone
    keeps_values: bool = False  # of a choice: the one that computes what the code does as written

    def proven(self) -> Fix:
        explanation = self.explanation.removesuffix(self.assumption).rstrip()
        return replace(self, explanation=explanation, assumption="")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's shape, dtype and device, without its values."""

    shape: tuple[int, ...]
    dtype: str
    device: str

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        if self.device != "cpu":
            text += f" on {self.device}"
        return text


@dataclass(frozen=True, slots=True)
class Moment:
    """One entry in a tensor's timeline of versions, or in the order of a training loop."""

    role: str
    text: str
    version: int | None = None
    source: str | None = None
    line: int | None = None


@dataclass(frozen=True, slots=True)
class Cause:
    """A recognised pattern behind a finding. `name` is for programs, and `text` for people."""

    name: str
    text: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault. In its prose, `backticks` mark code."""

    kind: Kind
    severity: Severity
    message: str
    labels: tuple[Label, ...]  # in the order the events happened
    fixes: tuple[Fix, ...] = ()  # best first
    count: int = 1
    variable: str | None = None
    tensor: TensorInfo | None = None
    reason: str = ""  # why backward needs the tensor, or why torch refuses the write
    advice: str = ""  # what to do, in one sentence
    causes: tuple[Cause, ...] = ()
    notes: tuple[str, ...] = ()
    timeline: tuple[Moment, ...] = ()
    damaged: tuple[int, ...] = ()  # every box whose saved tensor this fault spoiled
    true_gradient: bool = False  # --keep-going gave backward the values as they were saved
    loop: tuple[Moment, ...] = ()  # the forwards, backwards and steps that led to it, in order
    # For `silent`: how far off the saving op's gradient is, relative to the true one, if measured.
    gradient_error: float | None = None
    why_no_edit: str = ""  # one sentence, where none of `fixes` has an edit

    @property
    def has_choice(self) -> bool:
        return [fix.scope for fix in self.fixes[:2]] == ["choice", "choice"]

    @property
    def traits(self) -> Traits:
        return traits_of(self.kind)

    def main_label(self, sources: Mapping[str, Source]) -> Label | None:
        """The line to look at first. A trainer's own backward or step is not what must change."""
        culprits = [label for label in self.labels if label.role in CULPRIT_ROLES]
        own = [label for label in self.labels if not sources[label.source].library]
        stand_ins = [label for role in self.traits.stand_ins for label in own if label.role == role]
        ranked = [label for label in culprits if label in own] + stand_ins + culprits
        return next(iter(ranked or self.labels), None)


def numbered(finding: Finding) -> list[tuple[Label, int | None]]:
    """Each label, with its number if it is a step of the story."""
    steps = itertools.count(1)
    return [(label, next(steps) if label.role in STEP_ROLES else None) for label in finding.labels]


@dataclass(frozen=True, slots=True)
class SavedTensor:
    """A tensor that a box keeps for backward."""

    name: str  # autograd's name for the slot, such as `self` or `result`
    state: Literal["intact", "overwritten", "freed", "offloaded"]
    tensor: TensorInfo | None = None
    storage: int | None = None  # equal for tensors that share memory
    storage_bytes: int = 0
    parameter: bool = False  # one, frozen or not, or any leaf that requires grad, or a view of one
    extent: tuple[int, int] | None = None  # from its first byte in the storage to past its last
    keeps_storage: bool = False  # an op made the storage, so this keeps all of that alive


@dataclass(frozen=True, slots=True)
class Box:
    """One call that the user made, with all of the autograd nodes behind it."""

    id: int
    kind: Literal["op", "input", "write", "backward"]  # `write` has no autograd node
    op: str
    inputs: tuple[int, ...] = ()
    variable: str | None = None
    tensor: TensorInfo | None = None
    node: str | None = None
    parameters: tuple[str, ...] = ()
    module: str = ""  # the dotted nn.Module path, such as `model.layer1.0.conv1`
    source: str | None = None
    line: int | None = None
    callers: tuple[tuple[str, int], ...] = ()  # source and line outside torch, outermost first
    iteration: tuple[int, ...] = ()  # of each loop around it, outermost first, from 1
    saved: tuple[SavedTensor, ...] = ()


@dataclass(frozen=True, slots=True)
class Graph:
    """Boxes roughly in forward order. A box's `id` is its index."""

    boxes: tuple[Box, ...]
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class BackwardLine:
    """A line that calls backward, and the parameters that its gradient reaches."""

    source: str
    line: int
    parameters: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class StepLine:
    """A line that steps an optimizer, and where the gradients that it uses come from."""

    source: str
    line: int
    parameters: tuple[str, ...] = ()  # those that had a gradient
    backwards: tuple[int, ...] = ()  # indices into the backward lines


@dataclass(frozen=True, slots=True)
class LineFlows:
    """Who learns from what, by the first few runs of each line."""

    backwards: tuple[BackwardLine, ...] = ()
    steps: tuple[StepLine, ...] = ()


@dataclass(frozen=True, slots=True)
class LearningRow:
    """The parameters of one model that are in the same state, by the same line."""

    name: str  # such as `encoder.layers.0-11`
    parameters: tuple[str, ...]
    state: State
    source: str | None = None
    line: int | None = None
    size: int = 0  # the count of their elements


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """The outcome of one check."""

    sources: dict[str, Source] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()  # errors first
    accepted: tuple[Finding, ...] = ()  # deliberate writes, counted and not raised as alarms
    notes: tuple[str, ...] = ()
    graph: Graph | None = None
    flags: tuple[str, ...] = ()
    operations: int = 0  # calls that autograd recorded
    backwards: int = 0
    rank: int | None = None
    flows: LineFlows = LineFlows()
    inconclusive: tuple[str, ...] = ()  # why a lack of findings would be no all-clear
    warnings: tuple[Finding, ...] = ()  # PyTorch raised nothing, and the author may have meant it
    comparison: str = ""  # with an earlier, failing run, if no parameter has lost its gradient
    learning: tuple[LearningRow, ...] = ()
    steps: int = 0  # of optimizers
    was_stored: bool = field(default=False, compare=False)  # `from_dict` has read it

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data, with only the source lines that it needs.

        One that was read from such data loses nothing, even if an earlier release stored more.
        """
        from inplace_magic.render.excerpts import for_storing

        report = self if self.was_stored else for_storing(self)
        data = _adapter().dump_python(report, mode="json", exclude={"was_stored"})
        return {"format": FORMAT, **data}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Read what `to_dict` wrote. Raises `ReportError` for damaged or newer data."""
        from pydantic import ValidationError

        _check_format(data)
        try:
            report = _adapter().validate_python({**data, "was_stored": True})
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise ReportError(f"the report is damaged: {where}: {first['msg']}") from None
        _check_references(report)
        return report

    def __repr__(self) -> str:
        errors = len(self.errors)
        warnings = f", {len(self.warnings)} warnings" if self.warnings else ""
        return f"<Report: {errors} errors{warnings}, {len(self.findings) - errors} latent>"

    def __str__(self) -> str:
        from inplace_magic.render.text import render_text

        return render_text(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from inplace_magic.render.html import mime_bundle

        return mime_bundle(self)


@functools.cache
def _adapter() -> TypeAdapter[Report]:
    from pydantic import TypeAdapter

    return TypeAdapter(Report)


def _check_format(data: object) -> None:
    if not isinstance(data, Mapping) or type(data.get("format")) is not int:
        raise ReportError("this is not an inplace-magic report: it has no format number")
    if data["format"] > FORMAT:
        raise ReportError(
            f"the report has format {data['format']}, and this version reads format {FORMAT}: "
            "upgrade inplace-magic to open it"
        )
    if data["format"] < 1 or not {"sources", "findings"} <= data.keys():
        raise ReportError("the report is damaged: it needs format 1, sources and findings")


def cited_lines(report: Report) -> set[tuple[str | None, int | None]]:
    """The source and the line of each box, label, moment, edit, flow and row."""
    boxes = report.graph.boxes if report.graph else ()
    citing: list[Any] = [*boxes, *report.learning, *report.flows.backwards, *report.flows.steps]
    for finding in report.findings + report.warnings + report.accepted:
        citing += finding.labels + finding.timeline + finding.loop
        citing += [edit for fix in finding.fixes for edit in fix.edits]
    callers = {caller for box in boxes for caller in box.callers}
    return {(part.source, part.line) for part in citing} | callers


def _check_references(report: Report) -> None:
    boxes, flows = report.graph.boxes if report.graph else (), report.flows
    box_ids = [box_id for box in boxes for box_id in box.inputs]
    for finding in report.findings + report.warnings + report.accepted:
        box_ids += [label.box for label in finding.labels if label.box is not None]
        box_ids += finding.damaged
    if any(not 0 <= at < len(flows.backwards) for step in flows.steps for at in step.backwards):
        raise ReportError("the report is damaged: a step refers to a backward that its flows lack")
    for source, line in cited_lines(report):
        if source is not None and (source not in report.sources or line is None or line < 1):
            raise ReportError(f"the report is damaged: it has no line {line} of {source!r}")
    misnumbered = any(box.id != index for index, box in enumerate(boxes))
    if misnumbered or any(not 0 <= box_id < len(boxes) for box_id in box_ids):
        raise ReportError("the report is damaged: it refers to a box that its graph lacks")
