"""The magic in a real shell. `In[1]` is the first cell that a test runs."""

import sys
import traceback

import pytest
import torch
from IPython.core.error import UsageError

import inplace_magic
from inplace_magic.magic import POINTER
from inplace_magic.source import lookup
from tests.entry_points.helpers import BROKEN, REPAIRED, SILENT, labelled, read_report

MAGIC = "%%autograd_check\n"


def is_checking():
    return bool(torch.overrides._get_current_function_mode_stack())


def test_a_failing_cell_fails_and_is_diagnosed(run_cell, capsys):
    result = run_cell(MAGIC + BROKEN)
    assert isinstance(result.error_in_exec, RuntimeError)
    assert labelled(inplace_magic.last_report()) == [("In[1]", 5, "gate *= 2")]
    shown = capsys.readouterr().out
    assert " 5 | gate *= 2\n   | ^^^^^^^^^ 2. " in shown
    assert POINTER not in shown
    assert not is_checking()


@pytest.mark.parametrize("body", [REPAIRED, "", "\n\n", "total = 1 + 1", "# only a comment"])
def test_a_clean_cell_gets_one_line_and_with_q_none(run_cell, capsys, body):
    assert run_cell(MAGIC + body).success
    (line,) = capsys.readouterr().out.replace("\n  ", " ").splitlines()
    verdict = "no in-place fault" if body == REPAIRED else "nothing was tested"
    assert line.startswith(f"autograd-check: {verdict}")
    assert run_cell("%%autograd_check -q\n" + body).success
    assert capsys.readouterr().out == ""


def test_q_still_shows_a_finding(run_cell, capsys):
    run_cell("%%autograd_check -q\n" + SILENT)
    assert "error[silent]" in capsys.readouterr().out


def test_variables_the_last_expression_and_await_work_as_usual(run_cell, shell):
    result = run_cell(MAGIC + "import asyncio\nn = await asyncio.sleep(0, 20)\nn + 1")
    assert (result.result, shell.user_ns["n"], shell.user_ns["_"]) == (21, 20, 21)
    assert run_cell(MAGIC + "n + 1;").result is None
    assert run_cell(MAGIC + "from __future__ import annotations\nm: undefined = 1").success


@pytest.mark.parametrize("flags", ["-o", "-qo", "--output --deep"])
def test_o_makes_the_report_the_cells_value(run_cell, shell, flags, capsys):
    result = run_cell(f"%%autograd_check {flags}\n{SILENT}")
    assert result.result is inplace_magic.last_report() is shell.user_ns["Out"][1]
    assert labelled(result.result) == [("In[1]", 5, "gate.data.mul_(2)")]
    assert capsys.readouterr().out.count("error[silent]") == 1


def test_an_unrelated_exception_keeps_its_line_and_its_frame_for_debug(run_cell):
    result = run_cell(MAGIC + "\n\ndef f():\n    secret = 7\n    1 / 0\nf()")
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    *_, (frame, line) = traceback.walk_tb(sys.last_traceback)
    assert (line, frame.f_locals) == (6, {"secret": 7})
    assert not inplace_magic.last_report().findings


@pytest.mark.parametrize("magic", [MAGIC, "%%autograd_check -o\n"])
def test_a_syntax_error_has_the_editors_line_and_runs_nothing(run_cell, shell, magic):
    error = run_cell(magic + "ran = True\nx = = 1").error_before_exec
    assert (type(error), error.lineno) == (SyntaxError, 3)
    assert "ran" not in shell.user_ns
    assert not is_checking()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bogus", "unrecognized arguments: --bogus"),
        ("--keep", "unrecognized arguments"),
        ("--json", "expected one argument"),
        ("--json missing/r.json", "missing/r.json: its folder does not exist"),
        ("--html .", "it is a folder"),
        ("--html train.py", "a name for code"),
        ("--html r --json r", "the same file"),
        ("--json 'open", "No closing quotation"),
        ("--ignore a/b", "not a module's name"),
    ],
)
def test_a_wrong_flag_is_a_usage_error_before_the_cell_runs(run_cell, shell, flags, cause):
    error = run_cell(f"%%autograd_check {flags}\nran = True").error_in_exec
    assert isinstance(error, UsageError)
    assert cause in str(error)
    assert "ran" not in shell.user_ns


def test_files_are_written_where_they_were_asked_for(run_cell, tmp_path):
    run_cell("import os; os.mkdir('elsewhere'); name = 'page'")
    run_cell(
        f'%%autograd_check --json "my r.json" --html {{name}}.html\nos.chdir("elsewhere")\n{BROKEN}'
    )
    assert labelled(read_report(tmp_path / "my r.json")) == [("In[2]", 6, "gate *= 2")]
    assert "inplace-magic" in (tmp_path / "page.html").read_text()


def test_a_folder_that_vanishes_during_the_cell_loses_no_diagnosis(run_cell, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    assert run_cell(
        f"%%autograd_check --json out/r.json\nimport os; os.rmdir('out')\n{SILENT}"
    ).success
    shown = capsys.readouterr()
    assert "error[silent]" in shown.out
    assert "cannot write" in shown.err


def test_keep_going_reaches_the_end_of_the_cell(run_cell):
    assert run_cell(f"%%autograd_check --keep-going\n{BROKEN}'end'").result == "end"


def test_ignore_accepts_a_modules_silent_write(check_cell, tmp_path, monkeypatch):
    (tmp_path / "deliberate_ema.py").write_text("def double(t):\n    t.data.mul_(2)\n")
    monkeypatch.syspath_prepend(tmp_path)
    body = "import deliberate_ema\n" + BROKEN.replace("gate *= 2", "deliberate_ema.double(gate)")
    assert check_cell(body).errors
    report = check_cell(body, "--ignore other --ignore deliberate_ema")
    assert (len(report.errors), len(report.accepted)) == (0, 1)


@pytest.mark.parametrize(
    "head",
    [
        "\n\n%%autograd_check\n\n\n",
        "%%autograd_check\n!true \\\n  continued \\\n  again\n%pwd\n",
        "%%autograd_check\ntext = '''\n!not a command \\\n'''\n",
        "%%autograd_check\n%%time\n\n",
        "%%autograd_check\n%%capture\n",
        "%%autograd_check\n%%timeit -n 1 -r 1\n",
        "%%autograd_check\n%%prun -q\n",
        "%%time\n%%autograd_check\n",
        "%%capture\n%%autograd_check\n",
        "%%autograd_check\n%%autograd_check\n",
        "%%autograd_check  # a comment\n",
    ],
)
def test_the_write_has_its_line_in_the_editor(run_cell, shell, head):
    shell.run_cell(head + BROKEN, store_history=True)
    report = inplace_magic.last_report()
    assert labelled(report) == [("In[1]", head.count("\n") + 4, "gate *= 2")]
    write = next(label for label in report.errors[0].labels if label.role == "write")
    assert report.sources[write.source].text.strip() == (head + BROKEN).strip()
    assert (write.column, write.end_column) == (0, len("gate *= 2"))
    assert not is_checking()


def test_a_write_under_a_line_magic_is_on_that_line(check_cell):
    report = check_cell(BROKEN.replace("gate *= 2", "%time gate.mul_(2)"))
    assert labelled(report) == [("In[1]", 5, "%time gate.mul_(2)")]


def test_functions_are_traced_to_the_cells_that_defined_them(shell):
    shell.run_cell("\n\nimport torch\ndef spoil(t):\n    t *= 2", store_history=True)
    shell.run_cell("%%time\ndef save(t):\n    return t.exp()", store_history=True)
    shell.run_cell("%%time\ndef save_too(t):\n    return t.sin()", store_history=True)
    shell.run_cell("%load_ext inplace_magic", store_history=True)
    body = "y = save(torch.ones(2, requires_grad=True))\nspoil(y)\ny.sum().backward()"
    shell.run_cell(MAGIC + body, store_history=True, cell_id="abc")
    report = inplace_magic.last_report()
    assert labelled(report) == [("In[1]", 5, "t *= 2")]
    assert labelled(report, "saved") == [("In[2]", 3, "return t.exp()")]
    assert {each.label: each.cell_id for each in report.sources.values()}["In[5]"] == "abc"


@pytest.mark.parametrize("store_history", [True, False])
def test_check_names_cells_without_the_extension(shell, store_history):
    body = "".join(f"    {line}\n" for line in BROKEN.splitlines())
    shell.run_cell(f"\nimport inplace_magic\nwith inplace_magic.check():\n{body}", store_history)
    assert labelled(inplace_magic.last_report()) == [("In[1]", 7, "gate *= 2")]


def test_a_silent_cell_is_checked_and_its_check_ends(run_cell, shell):
    shell.run_cell(MAGIC + BROKEN, silent=True)
    assert [line[1:] for line in labelled(inplace_magic.last_report())] == [(5, "gate *= 2")]
    assert not is_checking()


def test_a_nested_cell_does_not_end_the_check(check_cell):
    report = check_cell("get_ipython().run_cell('')\nget_ipython().run_cell('1')\n" + BROKEN)
    assert labelled(report) == [("In[1]", 7, "gate *= 2")]


def test_a_nested_check_leaves_the_cell_its_diagnosis(check_cell):
    body = "import inplace_magic\nwith inplace_magic.check():\n    torch.ones(1)\n"
    assert labelled(check_cell(body + BROKEN)) == [("In[1]", 8, "gate *= 2")]


def test_programs_can_call_the_magic(run_cell, shell):
    assert shell.run_cell_magic("autograd_check", "", "n = 2\nn * 3") == 6
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        shell.run_cell_magic("autograd_check", "", BROKEN)
    report = shell.run_cell_magic("autograd_check", "-o", SILENT)
    assert [line[1:] for line in labelled(report)] == [(5, "gate.data.mul_(2)")]
    assert not is_checking()


def test_on_speaks_only_for_a_finding_and_off_ends_it(run_cell, capsys, tmp_path):
    run_cell("%autograd_check on --json r.json")
    run_cell(REPAIRED)
    assert capsys.readouterr().out == ""
    run_cell(SILENT)
    run_cell(REPAIRED)
    assert capsys.readouterr().out.count("error[silent]") == 1
    assert labelled(read_report(tmp_path / "r.json")) == [("In[3]", 4, "gate.data.mul_(2)")]
    run_cell("%autograd_check off")
    run_cell(SILENT)
    assert capsys.readouterr().out == ""
    assert not is_checking()


@pytest.mark.parametrize("head", ["", MAGIC, "%%time\n" + MAGIC, "%autograd_check on\n"])
def test_on_checks_a_cell_once(run_cell, capsys, head):
    run_cell("%autograd_check on")
    run_cell(head + SILENT)
    assert capsys.readouterr().out.count("error[silent]") == 1
    assert not is_checking()


@pytest.mark.parametrize("line", ["", "maybe", "off --deep", "on -o", "on --bogus"])
def test_a_wrong_switch_is_a_usage_error(run_cell, line):
    assert isinstance(run_cell(f"%autograd_check {line}").error_in_exec, UsageError)


def test_only_an_unchecked_autograd_failure_gets_the_pointer(run_cell, capsys):
    run_cell(BROKEN)
    assert capsys.readouterr().out.count(POINTER) == 1
    run_cell("raise RuntimeError('something else')")
    run_cell(f"import inplace_magic\nwith inplace_magic.check():\n    exec({BROKEN!r})")
    assert POINTER not in capsys.readouterr().out


def test_loading_twice_checks_once_and_unloading_leaves_nothing(shell, capsys):
    def state():
        magics = shell.magics_manager
        lists = (*shell.events.callbacks.values(), shell.input_transformers_post, lookup.resolvers)
        ours = [name for table in (*magics.magics.values(), magics.registry) for name in table]
        names = [name for name in ours if "utograd" in name]
        return [list(each) for each in lists], names, shell.showtraceback

    before = state()
    shell.run_cell("%load_ext inplace_magic\n%load_ext inplace_magic\n%reload_ext inplace_magic")
    inplace_magic.load_ipython_extension(shell)
    shell.run_cell(MAGIC + SILENT)
    assert capsys.readouterr().out.count("error[silent]") == 1
    shell.run_cell("%autograd_check on")
    assert shell.run_cell("%unload_ext inplace_magic").success
    assert state() == before
    assert not is_checking()


def test_the_help_names_every_flag(run_cell, capsys):
    run_cell("%%autograd_check?")
    shown = capsys.readouterr().out
    flags = "--deep --keep-going --eager --verify --ignore --html --json --static -q -o on off"
    assert [flag for flag in flags.split() if f" {flag}" not in shown] == []


def test_a_fault_in_the_display_is_one_line_for_users(run_cell, monkeypatch, capsys):
    monkeypatch.setattr("inplace_magic.run.terminal.render_text", None)
    with pytest.raises(TypeError):
        run_cell(MAGIC + REPAIRED)
    monkeypatch.delenv("INPLACE_MAGIC_STRICT")
    assert run_cell(MAGIC + REPAIRED).success
    assert "could not show the report" in capsys.readouterr().err
