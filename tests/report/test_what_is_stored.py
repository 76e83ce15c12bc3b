"""A stored report holds only the lines that it needs, and replaces only a report."""

import base64
import gzip
import json
import os
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inplace_magic
from inplace_magic import Report
from inplace_magic.errors import BadFile
from inplace_magic.render.html import mime_bundle, render_page
from inplace_magic.render.payload.builder import PayloadBuilder
from inplace_magic.report import Edit, Finding, Fix, Label, Source
from inplace_magic.run import files
from inplace_magic.run.files import ReportFiles, read_baseline
from tests.entry_points.helpers import BROKEN, REPAIRED, run, validate

GAP = "\n" * 3
KEY = f'{GAP}key = "not-a-real-key"{GAP}\n'
HELPERS = f"""\
import torch{KEY}
class Gate(torch.nn.Module):
    def forward(self, x):
        gate = x.sigmoid()
        gate *= 2
        return gate{KEY}"""
LOOP = f"""\
import torch
maker, judge = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)
make_opt, judge_opt = (torch.optim.SGD(m.parameters(), 0.1) for m in (maker, judge))
score = judge(maker(torch.randn(4, 3))).mean()
score.backward(retain_graph=True)
judge_opt.step(){KEY}
(-score).backward()
make_opt.step()
"""


def unpacked(text):
    """With what it holds in base64, gzipped or not."""
    for encoded in re.findall(r"(?:H4sI|PHN2Z)[\w+/=]+", text.replace("\\u002b", "+")):
        content = base64.b64decode(encoded)
        text += (gzip.decompress(content) if encoded.startswith("H4sI") else content).decode()
    return text


def stored_forms(report):
    widget = inplace_magic.explore(report)
    forms = report.to_dict(), mime_bundle(report), widget.get_state()
    export = widget._answer({"method": "json"})
    return [unpacked(text) for text in (*map(json.dumps, forms), export, render_page(report))]


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        (f"import gates{KEY}gates.Gate()(x).sum().backward()", "gate = gate * 2"),
        (LOOP, "judge_opt.step()"),
        (f"y = x * 2{KEY}y.sum().backward()", ""),
    ],
)
def test_no_stored_form_has_a_line_that_the_report_does_not_need(
    cell, shown, run_cell, check_cell, tmp_path, monkeypatch
):
    (tmp_path / "gates.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gates", raising=False)
    run_cell("x = torch.ones(2, requires_grad=True)")
    report = check_cell(cell)
    assert any("real-key" in source.text for source in report.sources.values())
    for text in stored_forms(report):
        assert "real-key" not in text
        assert shown in text or "clone" in text
    validate(report.to_dict())
    assert str(Report.from_dict(report.to_dict())) == str(report)


def test_a_clean_report_holds_its_backward_and_step_lines(run_cell, check_cell):
    run_cell("w = torch.ones(2, requires_grad=True)\nopt = torch.optim.SGD([w])")
    report = check_cell("loss = w.sum()\nloss.backward()\nkey = 1\nopt.step()")
    (source,) = report.to_dict()["sources"].values()
    assert source["text"].split("\n") == ["", "", "loss.backward()", "", "opt.step()"]


def test_search_still_knows_the_classes_of_a_stored_report(check_cell):
    report = check_cell(HELPERS + "Gate()(torch.ones(2, requires_grad=True)).sum().backward()")
    index = PayloadBuilder(Report.from_dict(report.to_dict())).index()
    assert index == PayloadBuilder(report).index() and ["Gate"] in [x["classes"] for x in index]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.sets(st.integers(1, 40), min_size=1, max_size=4), st.sets(st.integers(1, 40), max_size=3))
def test_an_excerpt_reads_as_the_whole_and_has_only_near_lines(labelled, edited):
    text = "\n".join(f"line_{number} = 0" for number in range(1, 41))
    labels = tuple(Label("write", "a", line) for line in sorted(labelled))
    fix = Fix("fix", "structural", edits=tuple(Edit("a", line, line, "pass") for line in edited))
    report = Report({"a": Source("a.py", text)}, (Finding("silent", "error", "", labels, (fix,)),))
    reopened = Report.from_dict(report.to_dict())
    assert str(reopened) == str(report)
    for number, line in enumerate(reopened.sources["a"].text.split("\n"), 1):
        is_near = any(abs(number - cited) <= 2 for cited in labelled | edited)
        assert line == (f"line_{number} = 0" if is_near else "")


@pytest.mark.parametrize("flag", ["html", "json"])
@pytest.mark.parametrize(
    "content",
    [
        b'{"lr": 0.1}',
        b'{"format": 1, "sources": {"train": "a.csv"}}',
        b"import torch",
        b"<!DOCTYPE html>",
    ],
)
def test_a_file_that_is_no_report_is_kept(tmp_path, flag, content):
    (path := tmp_path / "mine").write_bytes(content)
    with pytest.raises(BadFile, match=r"will not replace .*mine: it is not a report"):
        ReportFiles.checked(**{"html": None, "json": None, flag: str(path)})


def test_our_own_files_are_replaced_and_named(tmp_path, capsys):
    names = str(tmp_path / "r.html"), str(tmp_path / "r.json")
    for operations in (1, 2):
        assert ReportFiles.checked(*names).write(Report(operations=operations))
    assert files.read_report(tmp_path / "r.json").operations == 2
    said = capsys.readouterr().err
    assert all(f"wrote {name}" in said for name in names)


def test_a_file_that_appears_during_the_run_or_has_a_ranks_name_is_kept(tmp_path, capsys):
    files = ReportFiles.checked(None, str(tmp_path / "r.json"))
    for name, rank in (("r.json", None), ("r.rank1.json", 1)):
        (tmp_path / name).write_text("results")
        assert not files.write(Report(), rank)
        assert (tmp_path / name).read_text() == "results"
    assert capsys.readouterr().err.count("will not replace") == 2


@pytest.mark.slow
def test_the_baseline_is_kept_under_any_name_and_can_be_compared_with(tmp_path):
    def check(text, *flags):
        (tmp_path / "train.py").write_text(text)
        return run(sys.executable, "-m", "inplace_magic", *flags, "train.py", cwd=tmp_path)

    assert "wrote r.json" in check(KEY + BROKEN, "--json", "r.json").stderr
    os.link(tmp_path / "r.json", tmp_path / "same.json")
    done = check(REPAIRED, "--against", "r.json", "--json", "same.json")
    assert done.returncode == 2 and "--against compares with it" in done.stderr
    assert "the same parameters" in check(KEY + REPAIRED, "--against", "r.json").stderr


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"PK\x03\x04", "not a JSON report"), (b'{"format": 3, "sources": ', "limit of 500 MB")],
)
def test_a_huge_baseline_is_refused_without_being_read(tmp_path, start, cause):
    with (tmp_path / "big").open("wb") as file:
        file.write(start)
        file.truncate(1 << 40)  # sparse, and more than any memory
    with pytest.raises(BadFile, match=cause):
        read_baseline(str(tmp_path / "big"))
