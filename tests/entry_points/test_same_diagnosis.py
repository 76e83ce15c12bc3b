"""The first tutorial's five faults name the same lines in a cell, a script and a test."""

import re
import sys
import textwrap

import nbformat
import pytest

from tests.entry_points.helpers import COMMAND, ROOT, labelled, read_report, run, validate

pytestmark = pytest.mark.slow

IMPORTS = "import torch; from torch import nn\n"  # one line, where a cell has the magic
TUTORIAL = nbformat.read(ROOT / "notebooks" / "01_five_classic_faults.ipynb", as_version=4)
FAULTS = {
    cell.id.removesuffix("-broken"): cell.source.partition("\n")[2]
    for cell in TUTORIAL.cells
    if cell.id.endswith("-broken")
}
ROLES = ("saved", "write", "needed")


def numbered_lines(diagnosis):
    """The code of each line whose underline has an event's number, or marks the write."""
    return re.findall(
        r"^ *\d+ \| +(.*)\n *\| +(?:\^+|-+(?:\n *\|)? +\d\.)", diagnosis, re.MULTILINE
    )


@pytest.fixture(scope="module")
def pytest_summary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    tests = [
        f"def test_{name}():\n{textwrap.indent(body, '    ')}\n" for name, body in FAULTS.items()
    ]
    (folder / "test_faults.py").write_text(IMPORTS + "".join(tests))
    output = run(sys.executable, "-m", "pytest", "--autograd-check", cwd=folder).stdout
    summary = output.partition("= autograd-check =")[2].partition("autograd-check: checked")[0]
    _, *parts = re.split(r"^test_faults.py::test_(\w+)$", summary, flags=re.MULTILINE)
    assert len(parts) == 2 * 5
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", FAULTS)
def test_a_cell_a_script_and_a_test_agree(name, run_cell, check_cell, pytest_summary, tmp_path):
    run_cell(IMPORTS)
    in_cell = check_cell(FAULTS[name])
    validate(in_cell.to_dict())
    (tmp_path / "train.py").write_text(IMPORTS + FAULTS[name])
    run(COMMAND, "--json", "r.json", "train.py", cwd=tmp_path)
    in_script = read_report(tmp_path / "r.json")
    assert labelled(in_cell)
    for role in ROLES:
        cell, script = (labelled(report, role) for report in (in_cell, in_script))
        assert [line[1:] for line in cell] == [line[1:] for line in script]
    assert numbered_lines(pytest_summary[name]) == numbered_lines(str(in_cell)) != []
