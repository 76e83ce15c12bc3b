"""A structural edit enters the patch only on request."""

import pytest

from inplace_magic import cli
from inplace_magic.report import Edit, Fix
from inplace_magic.reporting import fixes
from tests.entry_points.helpers import BROKEN, run


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A program whose only fix moves its write behind the backward."""

    def suggest(diagnosis, trace):
        key = diagnosis.lead.fault.needed.place.document.key
        edits = Edit(key, 4, 4, ""), Edit(key, 5, 5, "gate.sum().backward()\ngate *= 2")
        return (Fix("move it", "structural", edits=edits),)

    monkeypatch.setattr(fixes, "suggest", suggest)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(cli.sys.modules, "__main__", cli.sys.modules["__main__"])
    (tmp_path / "train.py").write_text(BROKEN)
    return tmp_path / "train.py"


def test_diff_alone_leaves_it_out_and_says_how_to_get_it(script, capfd):
    assert cli.main(["--diff", "train.py"]) == 1
    output, errors = capfd.readouterr()
    assert output == "" and "Add --structural" in errors


def test_git_applies_it(script, capfd):
    assert cli.main(["--diff", "--structural", "train.py"]) == 1
    assert run("git", "apply", cwd=script.parent, input=capfd.readouterr().out).returncode == 0
    assert script.read_text() == BROKEN.replace("gate *= 2\n", "") + "gate *= 2\n"


def test_the_flag_needs_diff(script, capfd):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["--structural", "train.py"])
    assert "needs --diff" in capfd.readouterr().err
