"""The command line, as a real subprocess."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.entry_points.helpers import (
    BROKEN,
    COMMAND,
    REPAIRED,
    SILENT,
    labelled,
    notebook_json,
    read_report,
    run,
)

SURROUNDINGS = """\
import atexit, json, pickle, sys
import neighbour

class Local: ...

spec = __spec__ and __spec__.name
names = sorted(name for name in globals() if name.startswith("__"))
print(json.dumps([__name__, __file__, __package__, spec, names, sys.argv, sys.path[0], input()]))
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Local()))).__name__))
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", [["my tools/run.py"], ["-m", "package"]])
def test_a_program_sees_what_it_sees_under_python(tmp_path, target):
    for folder, name in (("my tools", "run.py"), ("package", "__main__.py")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(SURROUNDINGS)
    (tmp_path / ("neighbour.py" if "-m" in target else "my tools/neighbour.py")).touch()
    words = [*target, "--deep", "--", "-m", "two words", "--help"]
    plain = run(sys.executable, *words, cwd=tmp_path, input="typed\n")
    checked = run(COMMAND, *words, cwd=tmp_path, input="typed\n")
    assert (checked.returncode, checked.stdout) == (plain.returncode, plain.stdout)
    assert plain.returncode == 7
    assert checked.stderr.startswith("autograd-check: nothing was tested")


@pytest.mark.slow
def test_only_an_explained_error_loses_its_library_frames(tmp_path):
    (tmp_path / "other.py").write_text(SILENT + "torch.nn.Linear(2, 2)(x)")
    (tmp_path / "a.ipynb").write_text(notebook_json(BROKEN))
    assert "linear.py" in run(COMMAND, "other.py", cwd=tmp_path).stderr
    explained = run(COMMAND, "a.ipynb", cwd=tmp_path).stderr
    assert "----> 5 gate.sum().backward()" in explained and "_engine_run_backward" not in explained


def test_a_fault_gives_the_traceback_the_diagnosis_the_files_and_status_1(tmp_path):
    (tmp_path / "train.py").write_text(BROKEN)
    flags = ["--json", "r.json", "--html=r.html"]
    done = run(sys.executable, "-m", "inplace_magic", *flags, "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(
        f'Traceback (most recent call last):\n  File "{tmp_path}/train.py"'
    )
    assert "_engine_run_backward" not in done.stderr and "library frames left out" in done.stderr
    assert "--> train.py, line 4" in done.stderr
    assert "\x1b" not in done.stderr
    assert labelled(read_report(tmp_path / "r.json")) == [("train.py", 4, "gate *= 2")]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "r.json", "train.py"]


@pytest.mark.slow
def test_a_script_that_is_edited_while_it_runs_keeps_its_lines(tmp_path):
    (tmp_path / "train.py").write_text(f"open(__file__, 'w').write('pass\\n' * 9)\n{SILENT}exit(0)")
    done = run(COMMAND, "--json", "r.json", "train.py", cwd=tmp_path)
    assert done.returncode == 1
    assert labelled(read_report(tmp_path / "r.json")) == [("train.py", 5, "gate.data.mul_(2)")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "shown"),
    [("raise SystemExit('no data')", "no data"), ("x = = 1", "SyntaxError"), ("1/0", "ZeroDiv")],
)
def test_a_program_that_fails_by_itself_ends_as_under_python(tmp_path, code, shown):
    (tmp_path / "train.py").write_text(code)
    plain, checked = (run(first, "train.py", cwd=tmp_path) for first in (sys.executable, COMMAND))
    assert checked.returncode == plain.returncode == 1
    assert shown in plain.stderr
    assert plain.stderr in checked.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("program", "status"), [(SILENT, 1), (REPAIRED, -signal.SIGINT)])
def test_a_silent_fault_is_printed_at_once_and_ctrl_c_writes_the_report(tmp_path, program, status):
    # Python misses a signal that comes just before one long wait, as in `input()`.
    wait = "import sys, time\nprint('waiting', file=sys.stderr, flush=True)\n"
    wait += "for _ in range(6000):\n    time.sleep(0.01)\n"
    loop = "for step in range(3):\n" + textwrap.indent(program, "    ")
    (tmp_path / "train.py").write_text(loop + wait)
    with subprocess.Popen(
        [COMMAND, "--json", "r.json", "train.py"],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job lacks it
    ) as process:
        early = ""
        for line in process.stderr:
            if line == "waiting\n":
                break
            early += line
        process.send_signal(signal.SIGINT)
        late = process.stderr.read()
    assert process.returncode == status
    assert late.count("KeyboardInterrupt") == 1
    assert early.count("error[silent]") == late.count("met 3 times") == (program == SILENT)
    assert len(labelled(read_report(tmp_path / "r.json"))) == (program == SILENT)


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_progress_and_colour_unless_no_color_is_set(tmp_path, no_color):
    (tmp_path / "a.ipynb").write_text(notebook_json("1", SILENT))
    screen, terminal = os.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": no_color, "IPYTHONDIR": str(tmp_path)}
    if not no_color:
        del env["NO_COLOR"]
    with subprocess.Popen([COMMAND, "a.ipynb"], cwd=tmp_path, env=env, stderr=terminal):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError), open(screen, "rb", buffering=0) as reader:
            while chunk := reader.read(4096):
                shown += chunk
            raise OSError  # Linux ends a terminal with an error, and macOS with no bytes
    assert b"cell 2 of 2" in shown
    assert b"error[silent]" in shown
    assert (b"\x1b[" in shown) != bool(no_color)


@pytest.mark.slow
def test_a_file_from_windows_is_diagnosed_and_patched(tmp_path):
    text = "print('no newline', end='')\nif True:\n" + "".join(
        f"\t{line.replace('gate', 'größe')}\n" for line in BROKEN.splitlines()
    )
    script = tmp_path / "mein Ordner" / "übung.py"
    script.parent.mkdir()
    script.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    done = subprocess.run([COMMAND, "--diff", script], cwd=tmp_path, capture_output=True)
    assert " 6 |     größe *= 2\n   |     ^^^^^^^^^^ " in done.stderr.decode()
    subprocess.run(["git", "apply"], input=done.stdout, cwd=tmp_path, check=True)
    repaired = text.replace("größe *= 2", "größe = größe * 2")
    assert script.read_bytes() == repaired.replace("\n", "\r\n").encode("utf-8-sig")


@pytest.mark.slow
def test_a_coding_line_is_read_and_an_ascii_terminal_is_no_obstacle(tmp_path):
    text = "# -*- coding: latin-1 -*-\n" + BROKEN.replace("gate", "é")
    (tmp_path / "train.py").write_bytes(text.encode("latin-1"))
    done = run(
        COMMAND, "--json", "r.json", "train.py", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}
    )
    assert "\\xe9 *= 2" in done.stderr
    assert labelled(read_report(tmp_path / "r.json")) == [("train.py", 5, "é *= 2")]


@pytest.mark.slow
def test_a_notebook_runs_with_its_magics_and_only_its_patch_changes_it(tmp_path):
    expected = {"cell_type": "code", "source": "1 / 0", "metadata": {"tags": ["raises-exception"]}}
    content = notebook_json(
        {"cell_type": "markdown", "source": "# Größe", "metadata": {}},
        "%load_ext inplace_magic\n%matplotlib inline\nimport neighbour\n!echo from a shell",
        "",
        expected,
        "%%time\npass",
        "%pwd\n" + BROKEN,
        "print('never')",
    )
    path = tmp_path / "study" / "a.ipynb"
    path.parent.mkdir()
    path.write_text(content)
    path.with_name("neighbour.py").touch()
    done = run(COMMAND, "--diff", "--json", "r.json", "study/a.ipynb", cwd=tmp_path)
    assert done.returncode == 1
    assert "from a shell" in done.stdout
    assert "never\n" not in done.stdout
    assert "%%autograd_check" not in done.stdout
    assert labelled(read_report(tmp_path / "r.json")) == [("In[4]", 5, "gate *= 2")]
    assert path.read_text() == content
    assert run("git", "apply", cwd=tmp_path, input=done.stdout).returncode == 0
    assert path.read_text() == content.replace("gate *= 2", "gate = gate * 2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "content", "cause"),
    [
        (["gone.py"], None, "gone.py: there is no such file"),
        (["."], None, "it is a folder"),
        (["-m", "no.such_module"], None, "No module named 'no'"),
        (["--json", "no/r.json", "a.py"], b"print('ran')", "no/r.json: its folder does not exist"),
        (["a.py"], "x = 1".encode("utf-16"), "a.py: Python does not read UTF-16"),
        (["a.py"], b"x = 1\n\ny = '\xe9'", "a.py: its text cannot be decoded"),
        (["a.py"], b"\x00\x01", "a.py: it has null bytes"),
        pytest.param(
            ["a.py"], b"#" * 10_000_001, "a.py: it is larger than the limit of 10 MB", id="big"
        ),
        (["a.ipynb"], b'{"cells": [', "a.ipynb: it is not valid JSON"),
        (["a.ipynb"], json.dumps({"cells": 3}).encode(), "a.ipynb: the notebook is damaged"),
    ],
)
def test_a_bad_file_gets_one_line_and_status_2(tmp_path, words, content, cause):
    if content:
        (tmp_path / words[-1]).write_bytes(content)
    done = run(COMMAND, *words, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in line


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--bogus", "a.py"], ["--deep"], ["-m"], ["--json", "a.py"]])
def test_a_wrong_call_shows_the_usage_with_status_2(tmp_path, words):
    done = run(COMMAND, *words, cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("usage: autograd-check")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.ipynb.txt", "a.json"])
def test_a_notebook_runs_under_the_name_that_a_browser_gave_it(tmp_path, name):
    (tmp_path / name).write_text(notebook_json(BROKEN))
    done = run(COMMAND, name, cwd=tmp_path)
    assert done.returncode == 1 and "error[saved-mutated]" in done.stderr
