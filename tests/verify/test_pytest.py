"""`pytest --autograd-check-verify`, in a real pytest process."""

import sys

import pytest

from tests.entry_points.helpers import run
from tests.verify.test_programs import FORUM

pytestmark = pytest.mark.slow

SUITE = """\
import pytest, torch

def note(name):
    with open("runs", "a") as file:
        print(name, file=file)

@pytest.fixture
def weight():
    return torch.randn(3, requires_grad=True)

def test_clean():
    note("clean")

class TestGate:
    @pytest.mark.parametrize("name", ["expected", "broken"])
    def test_gate(self, weight, name):
        note(name)
        gate = kept = weight.sigmoid()
        gate *= 2
        if name == "expected":
            with pytest.raises(RuntimeError):
                gate.sum().backward()
            return
        gate.sum().backward()
        assert kept is gate
"""


def test_only_the_failing_test_runs_again_and_its_assertions_count(tmp_path):
    (tmp_path / "conftest.py").write_text(
        FORUM.format(["gate = gate * 2", "kept = gate = gate * 2"], [])
    )
    (tmp_path / "test_it.py").write_text(SUITE)
    flags = "--autograd-check-verify", "--autograd-check-allow-effects", "--junitxml=report.xml"
    done = run(sys.executable, "-m", "pytest", *flags, cwd=tmp_path)
    output = " ".join(done.stdout.split())
    assert "1 failed, 2 passed" in output
    assert "help: kept = gate = gate * 2" in output and "verdict: verified" in output
    assert "failed: with this edit the test raises AssertionError" in output
    assert output.count("verifying: ") == 1 and "outside effects" in output
    first, second, *rest = (tmp_path / "runs").read_text().split()
    assert (first, second, set(rest)) == ("clean", "expected", {"broken"})
    assert (tmp_path / "test_it.py").read_text() == SUITE
    assert 'tests="3"' in (tmp_path / "report.xml").read_text()


CACHING = """\
import torch

def test_gate(cache):
    gate = torch.ones(3, requires_grad=True).sigmoid()
    gate *= 2
    runs = cache.get("gate/runs", 0)
    cache.set("gate/runs", runs + 1)
    (gate.sum() + runs).backward()
"""


def test_no_rerun_reads_what_another_has_cached(tmp_path):
    (tmp_path / "test_it.py").write_text(CACHING)
    done = run(sys.executable, "-m", "pytest", "--autograd-check-verify", cwd=tmp_path)
    assert "verdict: verified" in " ".join(done.stdout.split()), done.stdout
