"""Reading notebooks as people save them, and writing report files."""

import contextlib
import json
import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inplace_magic.errors import BadFile
from inplace_magic.report import Report
from inplace_magic.run.files import ReportFiles
from inplace_magic.run.notebook import code_cells
from tests.entry_points.helpers import notebook_json, read_report

CODE = "größe = 1\ngröße += 1"
OLD_CELL = {"cell_type": "code", "input": CODE, "language": "python", "outputs": []}
COLAB_CELL = {
    "cell_type": "code",
    "source": CODE.splitlines(True),
    "metadata": {"id": "x1", "colab": {"height": 35}, "outputId": "a"},
    "outputs": [{"output_type": "stream", "text": ["hi"], "metadata": {"tags": []}}],
}
NOTEBOOKS = {
    "plain": notebook_json(CODE).encode(),
    "bom and crlf": notebook_json(CODE).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": notebook_json(CODE).encode("utf-16"),
    "colab": notebook_json(COLAB_CELL, metadata={"colab": {"provenance": []}}).encode(),
    "later minor version": notebook_json(CODE, nbformat_minor=99).encode(),
    **{
        f"nbformat {version}": json.dumps(
            {"nbformat": version, "metadata": {"name": ""}, "worksheets": [{"cells": [OLD_CELL]}]}
        ).encode()
        for version in (2, 3)
    },
}


@pytest.mark.parametrize("form", NOTEBOOKS)
def test_every_form_of_a_notebook_gives_the_same_code(form):
    assert [cell.source for cell in code_cells("a.ipynb", NOTEBOOKS[form])] == [CODE]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "the file is empty"),
        ("[1]", "not a notebook"),
        (notebook_json({"cell_type": "Code", "source": CODE}), "unknown type 'Code'"),
        (notebook_json(CODE, nbformat=5), "nbformat 5 is not supported"),
        (notebook_json(CODE, metadata={"kernelspec": {"language": "R"}}), "its language is R"),
    ],
)
def test_a_notebook_that_cannot_run_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadFile, match=rf"a\.ipynb: .*{cause}"):
        code_cells("a.ipynb", text.encode())


keys = st.sampled_from(
    ["cells", "worksheets", "metadata", "nbformat", "source", "cell_type", "tags"]
)
leaves = st.none() | st.integers(0, 5) | st.just("code")
shapes = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))


@pytest.mark.slow
@settings(derandomize=True, max_examples=200, deadline=None)
@given(keys, shapes, st.booleans())
def test_damage_to_a_notebook_gives_code_or_a_refusal_and_never_a_crash(key, shape, in_cell):
    data = json.loads(notebook_json(CODE))
    (data["cells"][0] if in_cell else data)[key] = shape
    with contextlib.suppress(BadFile):
        cells = code_cells("a.ipynb", json.dumps(data).encode())
        assert all(isinstance(cell.source, str) for cell in cells)


def test_a_failed_write_leaves_the_old_report_whole(tmp_path, monkeypatch, capsys):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "r.json"
    path.write_text(old := json.dumps(Report(operations=1).to_dict()))
    monkeypatch.setattr(os, "fsync", disk_full)
    assert not ReportFiles.checked(None, str(path)).write(Report())
    assert [each.read_text() for each in tmp_path.iterdir()] == [old]
    assert "No space left" in capsys.readouterr().err


def test_a_link_and_the_files_permissions_survive(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.touch(0o600)
    link.symlink_to(real)
    assert ReportFiles.checked(None, str(link)).write(Report(operations=3))
    assert link.is_symlink()
    assert (read_report(real)["operations"], stat.S_IMODE(real.stat().st_mode)) == (3, 0o600)


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert ReportFiles.checked(None, str(pipe)).write(Report(), rank=1)
        assert json.load(reader)["format"] == 3
    assert pipe.is_fifo()
