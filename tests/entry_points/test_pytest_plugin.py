"""The plugin, in a real pytest process."""

import sys
import xml.etree.ElementTree as ElementTree

import pytest

from tests.entry_points.helpers import run

SUITE = """\
import unittest
import pytest, torch

def backward_after(write):
    gate = torch.ones(3, requires_grad=True).sigmoid()
    write(gate)
    gate.sum().backward()

def loud(gate):
    gate *= 2

def silent(gate):
    gate.data.mul_(2)

def squash(x):
    y = x.tanh()
    y[y < 0] = 0
    return y

def test_loud():
    backward_after(loud)

def test_silent():
    backward_after(silent)

@pytest.mark.autograd_check
def test_marked():
    backward_after(silent)

@pytest.mark.autograd_check(keep_going=True)
def test_kept_going():
    backward_after(loud)

@pytest.mark.autograd_check(deep=True)
def test_deep():
    backward_after(lambda gate: gate.detach().numpy().fill(0))

@pytest.mark.autograd_check(ignore=[__name__])
def test_ignored():
    backward_after(silent)

@pytest.mark.autograd_check(depth=True)
def test_wrong_marker():
    pass

@pytest.mark.xfail(strict=False)
def test_known():
    backward_after(silent)

def test_expected():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward_after(loud)

def test_gradcheck_right():
    assert torch.autograd.gradcheck(torch.tanh, torch.ones(2, dtype=torch.double).requires_grad_())

def test_gradcheck_wrong():
    assert torch.autograd.gradcheck(squash, torch.ones(2, dtype=torch.double).requires_grad_())

def test_unrelated():
    assert 1 == 2

class Case(unittest.TestCase):
    def test_unittest_loud(self):
        backward_after(loud)

    def test_unittest_silent(self):
        backward_after(silent)
"""
MARKED = {
    "marked": "gate.data.mul_(2)",
    "kept_going": "gate *= 2",
    "deep": "numpy().fill(0)",
}
UNMARKED = {
    "loud": "gate *= 2",
    "silent": "gate.data.mul_(2)",
    "gradcheck_wrong": "y[y < 0] = 0",
    "unittest_loud": "gate *= 2",
    "unittest_silent": "gate.data.mul_(2)",
}


def run_suite(folder, *flags):
    """The output, and the failure text of each test that failed."""
    (folder / "test_suite.py").write_text(SUITE)
    words = ["-m", "pytest", "--strict-markers", "--junitxml=out.xml", *flags]
    done = run(sys.executable, *words, cwd=folder)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    failures = {case.get("name")[5:]: case.findtext("failure") for case in cases}
    return done.stdout, {name: text for name, text in failures.items() if text}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_the_flag_diagnoses_every_failure_and_fails_silent_faults(tmp_path, workers):
    output, failures = run_suite(tmp_path, "--autograd-check", *workers)
    assert failures.keys() == {*MARKED, *UNMARKED, "unrelated"}
    assert "3 passed, 1 xfailed" in output
    summary = output.partition("= autograd-check =")[2]
    for name, write in (MARKED | UNMARKED).items():
        assert write in failures[name].partition("error[")[2]
        assert write in summary.partition(f"::test_{name}\n")[2]
    assert "error[" not in failures["unrelated"]
    assert "_pytest" not in summary
    assert output.count("error[") == summary.count("error[")
    assert "\nautograd-check: checked 13 tests and " in summary
    assert "the marker takes only these keywords" in output


@pytest.mark.slow
def test_without_the_flag_only_marked_tests_are_checked(tmp_path):
    output, failures = run_suite(tmp_path)
    assert output.splitlines()[-2] == "autograd-check: checked 4 tests and 4 backward calls"
    assert {name for name, text in failures.items() if "error[" in text} == MARKED.keys()
    assert "silent" not in failures


@pytest.mark.slow
def test_unused_it_imports_nothing_heavy(tmp_path):
    (tmp_path / "test_light.py").write_text("""\
import sys

def test_light():
    assert "inplace_magic.pytest_plugin" in sys.modules
    assert not {"torch", "IPython", "pydantic", "rich", "jinja2", "numpy"} & sys.modules.keys()
""")
    words = ["-m", "pytest", "-p", "inplace_magic.pytest_plugin"]
    done = run(sys.executable, *words, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert done.returncode == 0, done.stdout
    assert "autograd-check" not in done.stdout


@pytest.mark.slow
def test_a_suite_that_calls_no_backward_is_told_so_even_without_the_stash_of_pytest_7(tmp_path):
    (tmp_path / "older.py").write_text("import pytest\ndel pytest.StashKey\n")
    (tmp_path / "test_shape.py").write_text("def test_shape():\n    assert len([0]) == 1\n")
    words = ["-m", "pytest", "-p", "older", "-p", "inplace_magic.pytest_plugin", "--autograd-check"]
    done = run(sys.executable, *words, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "checked 1 test and 0 backward calls, so no gradient was tested" in done.stdout
