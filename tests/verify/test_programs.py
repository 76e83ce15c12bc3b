"""`autograd-check --verify`, with real child processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from inplace_magic.run.script import Command
from inplace_magic.verify.processes import launch
from inplace_magic.verify.processes.jobs import Job, Seeds
from inplace_magic.verify.runs import Order
from inplace_magic.verify.sandbox.workspace import Workspace
from tests.entry_points.helpers import BROKEN, ROOT, SILENT, notebook_json, read_report, run

pytestmark = pytest.mark.slow

COMMAND = sys.executable, "-m", "inplace_magic", "--verify", "--json", "report.json"
# Gives a program's children the edits of the test's own.
FORUM = f"""\
import sys; sys.path.append({str(ROOT)!r})
from inplace_magic.reporting import fixes; from tests.verify.forum import offering
fixes.suggest = offering({{}}, {{}})
"""
MODEL = """\
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        h = self.a(x).relu()
        h += x
        gate = self.b(h).sigmoid()
        gate *= h
        return gate
"""
ENDLESS = """\
import random, numpy, torch
from .model import Net
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 200
    def __getitem__(self, index):
        seeded = torch.randn(4) + random.random() + numpy.random.rand() + hash("text") % 9
        return seeded + random.Random().random() + numpy.random.default_rng().random()
def main():
    net = Net()
    while True:
        workers = dict(num_workers=2, multiprocessing_context="fork")
        for x in torch.utils.data.DataLoader(Noise(), 2, shuffle=True, **workers):
            net(x).square().mean().backward()
main()
"""


@pytest.fixture
def verify(tmp_path):
    """Write files and run the command. None of them may have changed afterwards."""

    def verify(files, *words, **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        with tempfile.TemporaryDirectory() as temp:  # short enough for a worker's socket
            env = {"TMPDIR": temp} | options.pop("env", {})
            done = run(*COMMAND, *(words or ["train.py"]), cwd=tmp_path, env=env, **options)
            assert not [name for name in os.listdir(temp) if name.startswith(("agck", "autograd"))]
        assert {name: (tmp_path / name).read_text() for name in files} == files
        assert "inplace_magic/verify" not in done.stderr
        return done

    return verify


def edits_in(folder):
    fixes = read_report(folder / "report.json")["findings"][0]["fixes"]
    return [fix for fix in fixes if fix["edits"]]


def test_an_unseeded_endless_package_with_two_faults_gets_one_patch(verify, tmp_path):
    files = {"nets/__init__.py": "", "nets/model.py": MODEL, "nets/train.py": ENDLESS}
    done = verify(files, "--diff", "-m", "nets.train")
    assert done.returncode == 1
    assert edits_in(tmp_path)[0]["verdict"] == "verified"
    assert done.stderr.count("verifying: ") == 1
    assert "2 fixes, 2 verified" in done.stderr and "Verified together" in done.stderr
    assert run("git", "apply", cwd=tmp_path, input=done.stdout).returncode == 0
    repaired = MODEL.replace("h += x", "h = h + x").replace("gate *= h", "gate = gate * h")
    assert (tmp_path / "nets/model.py").read_text() == repaired


def test_wrong_edits_are_told_so_and_stay_out_of_the_patch(verify, tmp_path):
    right, lost, metric = "kept = gate = gate * 2", "gate = gate * 3", "gate = gate * 2  # removal"
    program = FORUM.format([lost, right], [metric]) + textwrap.dedent("""
        import itertools, torch
        def main():
            w = torch.randn(4, requires_grad=True)
            for step in itertools.count():
                gate = kept = w.sigmoid()
                if step >= 15:
                    gate *= 2
                print("mean", kept.mean().item())
                gate.sum().backward()
        main()
    """)
    done = verify({"train.py": program}, "--diff", "train.py")
    first, second = edits_in(tmp_path)
    assert (first["title"], first["verdict"], second["verdict"]) == (right, "verified", "failed")
    assert "backward 16" in second["verdict_reason"]
    assert done.stdout.count("\nmean ") == 15  # the reruns print nothing
    assert f"+            {right}" in done.stdout
    assert metric not in done.stdout + done.stderr


def test_an_endless_run_with_a_silent_fault_goes_on_until_ctrl_c_and_is_then_measured(tmp_path):
    body = SILENT.partition("True)\n")[2] + "if step == 50: print('going on', flush=True)\n"
    loop = "for step in __import__('itertools').count():\n" + textwrap.indent(body, "    ")
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    (tmp_path / "train.py").write_text(handler + SILENT.partition("gate =")[0] + loop)
    with subprocess.Popen(
        [*COMMAND, "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        assert parent.stdout.readline() == "going on\n"
        (os.killpg if ignores_ctrl_c() else os.kill)(parent.pid, signal.SIGINT)
        assert "Ctrl-C" in parent.communicate(timeout=200)[1] and parent.returncode == 1
    report = read_report(tmp_path / "report.json")
    assert any(note.startswith("As written") for note in report["findings"][0]["notes"])
    assert edits_in(tmp_path)[0]["verdict"] == "verified"


def test_a_notebook_is_patched_in_the_cell_that_has_the_write(verify, tmp_path):
    helper = "def gated(x):\n    gate = x.sigmoid()\n    gate *= 2\n    return gate"
    last = "x = torch.randn(3, requires_grad=True)\ngated(x).sum().backward()"
    notebook = notebook_json("%env A=1\nimport torch", helper, last)
    done = verify({"work/a.ipynb": notebook}, "--diff", "work/a.ipynb")
    assert "1 fix, 1 verified" in done.stderr
    assert run("git", "apply", cwd=tmp_path, input=done.stdout).returncode == 0
    cells = json.loads((tmp_path / "work/a.ipynb").read_text())["cells"]
    edit = ("gate *= 2", "gate = gate * 2")
    assert "".join(cells[1]["source"]) == helper.replace(*edit)


def test_a_clean_program_runs_once_as_it_would_alone(verify, tmp_path):
    program = "import sys\nopen('runs', 'a').write('x')\nprint(input(), sys.argv)\nsys.exit(7)"
    done = verify({"train.py": program}, "train.py", "--fast", input="typed\n")
    assert (done.returncode, done.stdout) == (7, "typed ['train.py', '--fast']\n")
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("first_line", "options", "reason"),
    [
        ("input()", {"input": "typed\n"}, "reads standard input"),
        ("", {"env": {"RANK": "0", "WORLD_SIZE": "2"}}, "distributed run"),
    ],
)
def test_one_line_says_why_a_program_cannot_run_again(verify, first_line, options, reason):
    done = verify({"train.py": f"{first_line}\n{BROKEN}"}, **options)
    (line,) = [line for line in done.stderr.splitlines() if "cannot verify" in line]
    assert reason in line and "verifying" not in done.stderr
    assert done.returncode == 1 and "error[saved-mutated]" in done.stderr


def test_an_edit_that_the_rerun_did_not_load_gets_no_verdict(verify, tmp_path):
    program = FORUM.format(["gate = gate * 2"], [])
    program += "exec(compile(open('model.py').read(), 'model.py', 'exec'))"
    verify({"train.py": program, "model.py": BROKEN})
    (fix,) = edits_in(tmp_path)
    assert fix["verdict"] == "not-run" and "never imported" in fix["verdict_reason"]


RESUMES = "import os, sys\nif os.path.exists('done'): sys.exit()\nopen('done', 'w').close()\n"


def test_a_program_that_resumes_past_its_fault_is_run_without_its_new_files(verify):
    done = verify({"train.py": RESUMES + BROKEN}, "--diff", "train.py")
    assert "1 verified. With it the program runs clean" in done.stderr


def test_with_its_effects_allowed_it_is_not_said_to_run_clean(verify):
    done = verify({"train.py": RESUMES + BROKEN}, "--allow-effects", "--diff", "train.py")
    assert "0 verified. With it the program ends after 0 backwards" in done.stderr


def test_a_missing_file_is_a_wrong_call(verify):
    done = verify({})
    assert done.returncode == 2 and "there is no such file" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ctrl_c_ends_the_rerun_and_still_gives_the_report(tmp_path):
    os.mkfifo(tmp_path / "pid")
    waiting = """\
        import os, time
        if os.path.exists("ran"):
            with open("pid", "w") as pipe:
                pipe.write(str(os.getpid()))
            time.sleep(300)
        open("ran", "w").close()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(waiting) + BROKEN)
    with subprocess.Popen(
        [*COMMAND, "--allow-effects", "--diff", "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        rerun = (tmp_path / "pid").read_text()
        parent.send_signal(signal.SIGTERM if ignores_ctrl_c() else signal.SIGINT)
        assert (parent.communicate(timeout=100)[0], parent.returncode) == ("", 1)
    assert not Path("/proc", rerun).exists()
    assert edits_in(tmp_path)[0]["verdict_reason"] == "verification was interrupted"


def test_a_rerun_that_is_slow_to_exit_still_gives_what_it_printed(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0)
    program = "import threading\nthreading.Timer(300, print).start()\nprint('mean 0.5')"
    (tmp_path / "train.py").write_text(program)
    with Workspace.made(allows_effects=False) as workspace:
        order = Order(scratch=workspace.for_next_run())
        job = Job(Command("train.py"), order, Seeds())
        reply = launch.Unseen(workspace, tmp_path, {}).run(job, 200)
    assert reply.printed.split() == ["mean", "0.5"]


def ignores_ctrl_c():
    """As a background job does, and its children with it."""
    return signal.getsignal(signal.SIGINT) is signal.SIG_IGN
