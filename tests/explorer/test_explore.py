"""`explore()` and `show()` in a shell and in a kernel, without a browser."""

import dataclasses
import gc
import json
import weakref

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from nbconvert import HTMLExporter

import inplace_magic
from inplace_magic.explorer import explore, show
from inplace_magic.report import Graph, ReportError
from tests.entry_points.helpers import SILENT
from tests.explorer.browser import ROOT
from tests.explorer.models import rnn
from tests.explorer.samples import two_faults

WIDGET = "application/vnd.jupyter.widget-view+json"


def ask(widget, **message):
    """The widget's reply to its front end."""
    replies = []
    widget.send = replies.append
    widget._handle_custom_msg(message, [])
    return replies[0]


def test_opens_a_report_its_data_and_its_file_alike(tmp_path):
    report, path = two_faults(), tmp_path / "report.json"
    path.write_text(json.dumps(report.to_dict()))
    scenes = [explore(x).opening["scene"] for x in (report, report.to_dict(), path, str(path))]
    assert "relu" in scenes[0]["svg"]
    assert scenes == scenes[:1] * 4


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        (b'{"format": 1, "sources": {', "damaged"),
        (b"\xff\xfe\xfd", "damaged"),
        (b"[]", "not an inplace-magic report"),
        (b'{"format": 1, "sources": {}, "findings": [{"kind": 3}]}', "damaged"),
        (b'{"format": 4, "sources": {}, "findings": []}', "upgrade"),
    ],
)
def test_refuses_a_damaged_or_newer_file(tmp_path, content, refusal):
    (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(ReportError, match=refusal):
        explore(tmp_path / "report.json")


def test_refuses_other_things_by_name():
    with pytest.raises(TypeError, match="not Linear"):
        explore(torch.nn.Linear(1, 1))


def test_says_why_a_tensor_has_no_graph():
    with pytest.raises(ValueError, match="does not require grad"):
        explore(torch.ones(3))


def test_draws_a_leaf_and_an_unchecked_graph():
    leaf = torch.ones(3, requires_grad=True)
    assert len(explore(leaf).opening["scene"]["nodes"]) == 1
    assert "sigmoid" in explore(leaf.sigmoid()).opening["scene"]["svg"]


def test_the_widget_holds_no_tensor():
    def build():
        weight = torch.ones(3, requires_grad=True)
        with inplace_magic.check():
            loss = weight.exp().sum()
        return explore(loss), weakref.ref(weight)

    widget, alive = build()
    gc.collect()
    assert alive() is None
    assert "exp" in widget.opening["scene"]["svg"]


def test_a_request_that_fails_is_answered_all_the_same():
    reply = ask(explore(two_faults()), id="a", method="listing", source=7)
    assert reply["id"] == "a"
    assert "could not answer" in reply["error"]


def test_verify_explains_itself_for_a_report_that_cannot_be_run_again():
    assert "--verify" in ask(explore(two_faults()), method="verify", finding=0, fix=0)["error"]


def test_the_diagnosis_is_shown_even_if_drawing_raises(shell, capsys):
    with pytest.raises(KeyError):
        show(dataclasses.replace(two_faults(), graph=Graph(two_faults().graph.boxes[:1])))
    assert "h += skip" in capsys.readouterr().out


@pytest.fixture(scope="module")
def executed():
    data = two_faults().to_dict()
    cells = [
        f"from inplace_magic import Report, explorer; report = Report.from_dict({data})",
        "explorer.show(report)",
        "explorer.explore(report)",
        "explorer.show(Report())",
        "report",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    return NotebookClient(notebook, resources={"metadata": {"path": str(ROOT)}}).execute()


@pytest.mark.parametrize("cell", [1, 2], ids=["show", "explore"])
def test_a_notebook_gets_the_static_copy_and_then_the_widget(executed, cell):
    static, live = (output.data for output in executed.cells[cell].outputs)
    assert "h += skip" in static["text/plain"]
    assert "data:image/svg+xml" in static["text/html"]
    assert WIDGET in live


def test_a_clean_report_is_only_its_line(executed):
    (output,) = executed.cells[3].outputs
    assert output.text.startswith("autograd-check: nothing was tested")


def test_no_widget_is_made_for_a_report_as_a_value(executed):
    (output,) = executed.cells[4].outputs
    assert set(output.data) == {"text/plain", "text/html"}


def test_nbconvert_keeps_the_static_report(executed):
    page, _ = HTMLExporter().from_notebook_node(executed)
    assert page.count('<img alt="The autograd graph"') == 3


@pytest.mark.slow
def test_static_shows_the_text_and_the_picture_and_leaves_no_widget_state():
    cells = ["%load_ext inplace_magic", "%%autograd_check --static\n" + SILENT]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": str(ROOT)}}).execute()
    (output,) = notebook.cells[1].outputs
    assert set(output.data) == {"text/plain", "text/html"}
    assert "gate.data.mul_(2)" in output.data["text/plain"]
    assert "data:image/svg+xml" in output.data["text/html"]
    assert "widgets" not in notebook.metadata


@pytest.mark.parametrize(
    "metadata", [{"cellId": "a"}, {"colab": {"cell_id": "a"}}], ids=["Jupyter", "Colab"]
)
def test_running_a_cell_again_closes_its_earlier_widget(shell, metadata):
    widgets = [explore(two_faults()) for _ in range(3)]
    for widget, run in zip(widgets, ("first", "second", "second"), strict=True):
        shell.parent_header = {"msg_id": run, "metadata": metadata}
        widget.replace_earlier_runs()
    assert [widget.comm is None for widget in widgets] == [True, False, False]


def test_the_backward_keeps_its_input_when_the_cell_is_run_again(run_cell):
    for _ in range(2):
        for cell in rnn(6):
            run_cell(cell)
        *_, loss, backward = inplace_magic.last_report().graph.boxes
        assert (backward.kind, backward.inputs) == ("backward", (loss.id,))


def test_only_the_last_op_of_an_expression_gets_its_variable(check_cell):
    report = check_cell("""
        layer = torch.nn.TransformerEncoderLayer(4, 1, 4)
        y = layer(torch.ones(2, 4))
        y.exp().mul_(2).sum().backward()
    """)
    assert [box.op for box in report.graph.boxes if box.variable == "y"] == ["layer_norm"]
