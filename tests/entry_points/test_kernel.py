"""The magic in a real Jupyter kernel."""

import nbclient
import nbformat
import pytest

from tests.entry_points.helpers import BROKEN, labelled, read_report

pytestmark = pytest.mark.slow


def test_a_kernel_awaits_shows_the_report_and_fails_the_cell(tmp_path):
    cells = [
        "def spoil(t):\n    t *= 2",
        "%load_ext inplace_magic",
        "%%autograd_check -q\nimport asyncio\nawait asyncio.sleep(0, 'awaited')",
        "%%autograd_check --json r.json\n" + BROKEN.replace("gate *= 2", "spoil(gate)"),
        "print('never')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="inplace operation"):
        client.execute()
    _, _, awaited, broken, after = notebook.cells
    assert [output.data["text/plain"] for output in awaited.outputs] == ["'awaited'"]
    static, widget = (output.data for output in broken.outputs if "data" in output)
    assert "error[saved-mutated]" in static["text/plain"]
    assert "inplace-magic" in static["text/html"]
    assert "application/vnd.jupyter.widget-view+json" in widget
    assert after.outputs == []
    assert labelled(read_report(tmp_path / "r.json")) == [("In[1]", 2, "t *= 2")]
