"""A report that a release wrote opens whole in every later one. Never regenerate `stored/`."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inplace_magic import Report, ReportError
from inplace_magic.render.payload.builder import PayloadBuilder

STORED = Path(__file__).parent / "stored"
LOOP = "format_1_training_loop"


def stored(name="format_1"):
    return json.loads((STORED / f"{name}.json").read_text())


def leaves(data, path=()):
    parts = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in parts:
        nested = isinstance(value, dict | list)
        yield from leaves(value, (*path, key)) if nested else [((*path, key), value)]


@pytest.mark.parametrize("name", [path.stem for path in sorted(STORED.iterdir())])
def test_a_stored_report_loses_nothing(name):
    report = Report.from_dict(stored(name))
    assert set(leaves(stored(name) | {"format": 3})) <= set(leaves(report.to_dict()))
    payloads = PayloadBuilder(report)
    for index in range(len(report.sources)):
        assert None not in payloads.listing(index, whole=True)["lines"]


def test_stored_reports_still_read_as_they_did():
    first, second = (str(Report.from_dict(stored(name))) for name in ("format_1", "format_2"))
    assert "gate = gate * 2" in first and "verified" in first
    assert "error[no-gradient]" in second and "self.encoder(x).detach()" in second


def test_a_stored_report_keeps_its_flows_its_loop_and_its_structural_edit():
    report = Report.from_dict(stored(LOOP))
    assert report.flows.steps[0].backwards == (0,)
    assert "updates `disc`, from line 7" in str(report) and "-     opt_d.step()" in str(report)


@pytest.mark.parametrize("damage", [{"backwards": [9]}, {"source": "gone"}, {"line": 0}])
def test_flows_that_refer_to_nothing_are_refused(damage):
    data = stored(LOOP)
    data["flows"]["steps"][0].update(damage)
    with pytest.raises(ReportError, match="damaged"):
        Report.from_dict(data)


def test_fields_of_a_later_release_are_passed_over():
    data = stored()
    data["added"] = data["findings"][0]["added"] = 1
    assert Report.from_dict(data) == Report.from_dict(stored())


def test_the_fixed_fields_alone_make_a_report():
    labels = [{"role": "write", "source": "a", "line": 1}]
    finding = {"kind": "silent", "severity": "error", "message": "oh", "labels": labels}
    sources = {"a": {"label": "In[1]", "text": "y.data += 1"}}
    assert "y.data += 1" in str(
        Report.from_dict({"format": 1, "sources": sources, "findings": [finding]})
    )


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [(name, path) for name in ("format_1", LOOP) for path, _ in leaves(stored(name))]
    ),
    st.sampled_from([None, -1, 0, 10**6, "", "<b>", [], {}]),
)
def test_a_damaged_report_is_refused_or_can_be_shown(place, value):
    name, path = place
    data = inner = stored(name)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    try:
        report = Report.from_dict(data)
    except ReportError:
        return
    assert str(report) and PayloadBuilder(report).summary()


@pytest.mark.parametrize("number", [4, 99])
def test_a_newer_format_is_refused_with_what_to_do(number):
    with pytest.raises(ReportError, match="upgrade inplace-magic"):
        Report.from_dict({**stored(), "format": number})
