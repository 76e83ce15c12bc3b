"""A cell that failed and now runs is compared with the run that failed."""

import pytest

import inplace_magic
from tests.no_gradient.helpers import lines_of

CELL = """\
%%autograd_check
tokens = body(x).tanh()
{}
out = head(tokens)
out.sum().backward()
"""


@pytest.fixture(params=["by its id", "by its lines"])
def edit(request, check, shell):
    """Run the cell with this line in it, as an edit of the one before."""

    def run(line, cell=CELL):
        cell_id = "the-cell" if request.param == "by its id" else None
        shell.run_cell(cell.format(line), store_history=True, cell_id=cell_id)
        return inplace_magic.last_report()

    assert run("tokens += scale").errors
    return run


def test_a_right_fix_keeps_every_gradient(edit):
    report = edit("tokens = tokens + scale")
    assert not report.warnings
    assert "the same parameters get gradients as before" in " ".join(str(report).split())
    assert not edit("tokens = tokens + scale").comparison


@pytest.mark.parametrize(
    ("line", "lost"),
    [
        ("shifted = tokens + scale", "`scale`"),
        ("tokens = tokens.detach() + scale", "`body`"),
        ("tokens = tokens + scale.item()", "`scale`"),
    ],
)
def test_a_fix_that_loses_a_gradient_is_a_warning_at_its_line(edit, line, lost):
    report = edit(line)
    (warning,) = report.warnings
    assert lost in warning.message
    assert lines_of(report, warning) == [line]
    assert not (report.errors or report.comparison)


def test_the_edit_after_a_wrong_one_is_judged_too(edit):
    assert edit("shifted = tokens + scale").warnings
    assert edit("tokens = tokens + scale").comparison


def test_a_deleted_line_leaves_no_line_to_blame(edit):
    report = edit("")
    (warning,) = report.warnings
    assert warning.variable == "scale"
    assert lines_of(report, warning) == []
    assert "not known" in warning.notes[0]
    assert warning.notes[1] == "The run that failed had `tokens += scale`."


def test_a_cell_that_now_trains_another_model_is_not_compared(edit):
    report = edit(
        "", CELL.replace("body(x)", "nn.Linear(3, 4)(x)").replace("head(tokens)", "tokens")
    )
    assert not (report.warnings or report.comparison or report.notes)


def test_a_run_that_is_cut_short_is_not_judged(edit):
    report = edit("shifted = tokens + scale", CELL + "1 / 0")
    assert not (report.warnings or report.comparison)


def test_a_parameter_that_has_another_name_now_is_a_note(edit):
    report = edit("offset = scale; del scale; tokens = tokens + offset")
    assert not (report.warnings or report.comparison)
    assert "`scale`" in report.notes[0]


def test_a_loss_that_no_longer_reaches_a_module_is_a_note(edit):
    report = edit("(tokens + scale).sum().backward(); tokens = tokens.detach() + scale")
    assert not (report.warnings or report.comparison)
    assert "line 5 no longer reaches `body`" in report.notes[0]


def test_another_cell_is_not_compared(edit, shell):
    shell.run_cell("%%autograd_check\nbody(x).sum().backward()", store_history=True, cell_id="2")
    report = inplace_magic.last_report()
    assert not (report.warnings or report.comparison or report.notes)
