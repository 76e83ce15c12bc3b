"""The traceback of an error that a check explains."""

import pickle
import sys
import traceback

import IPython
import pytest

from tests.entry_points.helpers import BROKEN, SILENT

MAGIC = "%%autograd_check\n"
SHORT = "Traceback, in your own code"
ENGINE = "_engine_run_backward"  # one of torch's frames


@pytest.mark.parametrize("head", [MAGIC, "%autograd_check on\n"])
def test_own_frames_and_the_message_come_just_before_the_diagnosis(run_cell, capsys, head):
    run_cell("def learn(loss):\n    loss.backward()")
    result = run_cell(head + BROKEN.replace("gate.sum().backward()", "learn(gate.sum())"))
    lines = capsys.readouterr().out.splitlines()
    start, last = [each.startswith(SHORT) for each in lines].index(True), head.count("\n") + 5
    assert lines[start + 1 : start + 6] == [
        f"Cell In[2], line {last}",
        f"----> {last} learn(gate.sum())",
        "Cell In[1], line 2, in learn",
        "----> 2 loss.backward()",
        f"RuntimeError: {result.error_in_exec}",
    ]
    assert lines[start + 6].startswith("error[saved-mutated]")


@pytest.mark.parametrize(
    "body",
    [
        "torch.ones(1, requires_grad=True).add_(1)",
        "y = torch.ones(1, requires_grad=True).exp()\ny.backward()\ny.backward()",
        "(torch.ones(2, requires_grad=True) * 2).unbind()[0].add_(1)",
    ],
    ids=["leaf", "freed", "view"],
)
def test_every_kind_that_raises_is_shortened(run_cell, capsys, body):
    run_cell(MAGIC + body)
    assert capsys.readouterr().out.startswith(SHORT)


def test_the_error_keeps_every_frame_for_tb_and_for_debug(run_cell, capsys):
    error = run_cell(MAGIC + BROKEN).error_in_exec
    assert ENGINE not in capsys.readouterr().out
    assert ENGINE in [frame.name for frame in traceback.extract_tb(sys.last_traceback)]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    run_cell("%tb")
    assert ENGINE in capsys.readouterr().out


@pytest.mark.skipif(IPython.version_info < (8,), reason="%%time catches the error itself")
def test_a_cell_under_another_magic_is_shortened_too(run_cell, capsys):
    run_cell(MAGIC + "%%time\n" + BROKEN)
    shown = capsys.readouterr().out
    assert "Cell In[1], line 7\n----> 7 gate.sum().backward()\nRuntimeError" in shown


def test_check_shows_its_diagnosis_once_even_where_ipython_prints_no_notes(shell, capsys):
    body = "".join(f"    {line}\n" for line in BROKEN.splitlines())
    shell.run_cell(f"import inplace_magic\nwith inplace_magic.check():\n{body}", True)
    shown = capsys.readouterr().out
    assert shown.startswith(SHORT)
    assert shown.count("error[saved-mutated]") == 1
    assert ENGINE not in shown
    assert "showtraceback" not in vars(shell)


def test_pdb_still_opens(run_cell, shell):
    opened = []
    shell.call_pdb, shell.debugger = True, lambda force: opened.append(sys.last_value)
    assert [run_cell(MAGIC + BROKEN).error_in_exec] == opened


@pytest.mark.parametrize(
    "cell",
    [
        BROKEN,
        MAGIC + SILENT + "torch.ones(2) @ torch.ones(3)",
        MAGIC + "raise RuntimeError('Trying to backward through the graph a second time')",
    ],
    ids=["unchecked", "another error", "not explained"],
)
def test_any_other_error_is_shown_as_usual(run_cell, capsys, cell):
    run_cell(cell)
    shown = capsys.readouterr().out
    assert "most recent call last" in shown
    assert SHORT not in shown


def test_a_deep_stack_keeps_its_ends(run_cell, capsys):
    run_cell("def down(n, loss):\n    return down(n - 1, loss) if n else loss.backward()")
    run_cell(MAGIC + BROKEN.replace("gate.sum().backward()", "down(50, gate.sum())"))
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:4] == ["Cell In[2], line 6", "----> 6 down(50, gate.sum())", "[... 47 more ...]"]
    assert lines[13].startswith("error[saved-mutated]")


def test_an_error_that_was_being_handled_is_named(run_cell, capsys):
    body = BROKEN.replace("gate.sum()", "try:\n    {}['key']\nexcept KeyError:\n    gate.sum()")
    run_cell(MAGIC + body)
    assert "While handling KeyError: 'key'\nRuntimeError" in capsys.readouterr().out


def test_unloading_leaves_a_later_hook_in_place_and_ours_idle(run_cell, shell, capsys):
    ours = shell.showtraceback
    shell.showtraceback = later = lambda *args, **kwargs: ours(*args, **kwargs)
    run_cell("%unload_ext inplace_magic")
    assert shell.showtraceback is later
    run_cell(BROKEN)
    assert ENGINE in capsys.readouterr().out
