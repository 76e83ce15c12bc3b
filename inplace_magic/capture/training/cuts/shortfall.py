"""A gradient that was seen not to arrive, before its lines and names are worked out."""

from __future__ import annotations

from dataclasses import dataclass

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.evidence import lines
from inplace_magic.capture.evidence.at_fault import Evidence
from inplace_magic.capture.evidence.parameters import numbers_in
from inplace_magic.capture.training.cuts import located
from inplace_magic.capture.training.cuts.blame import Verdict
from inplace_magic.capture.training.cuts.drawing import Drawing
from inplace_magic.capture.training.cuts.grad_mode import Switch
from inplace_magic.report import Severity
from inplace_magic.trace import Cut, NoGradient, Symptom


@dataclass
class Shortfall:
    """It holds no tensor and no node, so it can wait for the end of the check."""

    symptom: Symptom
    verdict: Verdict
    backward: Call | None = None
    step: Call | None = None
    steps: int = 0
    forced_at: Call | None = None
    grad_mode_is_off: bool = False  # at a backward whose forward was not followed
    switch: Switch | None = None
    was_followed: bool = True

    @property
    def severity(self) -> Severity:
        return "error" if self.symptom in ("no-graph", "unused", "unreduced") else "warning"

    def to_fault(
        self, evidence: Evidence, names: dict[int, str], paths: dict[str, int]
    ) -> NoGradient:
        verdict, drawing = self.verdict, Drawing(evidence, names)
        cuts: list[Cut] = []
        for culprit in verdict.culprits:
            cut = located.locate(culprit, evidence.names)
            cuts.append(drawing.cut(culprit, cut, verdict.parameters))
        needed = None
        if self.backward is not None:
            if self.grad_mode_is_off:
                cuts.append(located.grad_mode_at(self.backward, self.switch, evidence.names))
            needed = lines.locate(self.backward, evidence.names)
            needed = drawing.backward(self.backward, needed, verdict.loss)
        return NoGradient(
            severity=self.severity,
            needed=needed,
            symptom=self.symptom,
            cuts=tuple(cuts),
            suspects=tuple(located.locate(each, evidence.names) for each in verdict.suspects),
            parameters=frozenset(numbers_in(verdict.parameters)),
            names={x: names[x] for x in numbers_in(verdict.parameters) if x in names},
            others=tuple(x for x in paths if not verdict.parameters >> paths[x] & 1),
            step=evidence.mention(self.step),
            steps=self.steps,
            forced_at=evidence.mention(self.forced_at),
            was_followed=self.was_followed,
        )
