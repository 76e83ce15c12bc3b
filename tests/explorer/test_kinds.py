"""The explorer's words for each kind of finding."""

import typing

import pytest

from inplace_magic.render.payload.builder import PayloadBuilder
from inplace_magic.report import Finding, Kind, Label, Report, Source

LEADS_AND_CHIPS = {
    "saved-mutated": ("Broken backward", "gate overwritten"),
    "leaf-write": ("Write to a leaf", "gate is a leaf"),
    "view-write": ("Write not allowed", "gate cannot be written to"),
    "freed-graph": ("Graph already freed", "graph freed"),
    "silent": ("Silently wrong gradient", "gate changed unnoticed"),
    "no-gradient": ("Missing gradient", "gate gets no gradient"),
    "wrong-step": ("Wrong step", "gate is stepped wrongly"),
    "non-finite": ("NaN or infinity", "gate is not finite"),
}


@pytest.mark.parametrize("kind", typing.get_args(Kind))
def test_each_kind_has_its_own_lead_and_chip(kind):
    report = Report(findings=(Finding(kind, "error", "message", (), variable="gate"),))
    (shown,) = PayloadBuilder(report).summary()["findings"]
    assert (shown["lead"], shown["chip"]) == LEADS_AND_CHIPS[kind]


@pytest.mark.parametrize(
    ("labels", "chip"),
    [
        ((Label("write", "trainer", 812), Label("carried", "own", 5)), "graph freed · line 5"),
        ((Label("write", "trainer", 812), Label("write", "own", 7)), "graph freed · line 7"),
        ((Label("saved", "own", 3),), "graph freed"),
    ],
)
def test_a_chip_names_the_line_that_the_text_points_at(labels, chip):
    sources = {"trainer": Source("trainer.py", "", library=True), "own": Source("train.py", "")}
    report = Report(sources, (Finding("freed-graph", "error", "message", labels),))
    (shown,) = PayloadBuilder(report).summary()["findings"]
    assert shown["chip"] == chip
