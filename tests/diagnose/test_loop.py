"""The order of a training loop in its finding, and the lines that its labels name."""

import sys
import textwrap

import pytest

from inplace_magic.diagnose.wording import by_module
from inplace_magic.render.text import render_text
from inplace_magic.trace import Flows
from tests.capture.helpers import labelled
from tests.entry_points.helpers import validate
from tests.verify.test_structural import BY_HAND, CARRIED, FREED_GAN, GAN, NETWORKS

TWO_STEPS = """
    score = disc(gen(x.requires_grad_()))
    score.sum().backward(retain_graph=True)
    opt_g.step()
    opt_d.step()
    score.mean().backward()
"""
WRAPPER = """
    class Wrapper:
        def __init__(self, optimizer):
            self.optimizer = optimizer
        def step(self):
            self.optimizer.step()
        def backward(self, loss):
            loss.backward(retain_graph=True)
        def fit(self, loss):
            self.backward(loss)
            self.step()
            self.backward(loss)
"""


@pytest.fixture
def check(run_cell, check_cell):
    run_cell(NETWORKS).raise_error()
    return check_cell


@pytest.fixture
def wrapper(check, run_cell, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "wrapping.py").write_text(textwrap.dedent(WRAPPER))
    monkeypatch.syspath_prepend(folder)
    run_cell("from wrapping import Wrapper\nwrapper = Wrapper(opt_d)").raise_error()
    yield
    del sys.modules["wrapping"]


def rows(report):
    return [(row.line, row.role, row.text) for row in report.errors[0].loop]


def test_gives_the_order_and_which_loss_trains_which_module(check):
    report = check(GAN)
    assert rows(report) == [
        (3, "forward", "uses `disc`"),
        (7, "backward", "`d_loss` reaches `disc` and `gen`"),
        (8, "step", "updates `disc`, from line 7"),
        (10, "needed", "`g_loss` needs line 3, and leads to `disc` and `gen`"),
    ]
    assert "line 8   step      updates `disc`, from line 7\n" in str(report)
    assert "line 8, step: updates" in render_text(report, width=44)
    validate(report.to_dict())


@pytest.mark.parametrize(
    ("body", "roles"),
    [
        (FREED_GAN, "forward backward step needed"),
        (CARRIED.replace("= x", "= x.requires_grad_()"), "forward backward step forward needed"),
        (BY_HAND, "forward backward write needed"),
    ],
)
def test_other_loops(check, body, roles):
    assert [role for _, role, _ in rows(check(body))] == roles.split()


def test_a_write_in_a_forward_has_no_loop(check):
    assert rows(check("y = gen(x).exp()\ny += 1\ny.sum().backward()")) == []


def test_an_inner_loop_is_listed_once_and_a_long_one_says_what_is_left_out(check):
    body = """
        stale = disc(gen(x)).sum()
        for _ in range({}):
            disc(x).sum().backward()
            opt_d.step()
        stale.backward()
    """
    short, long = rows(check(body.format(3))), rows(check(body.format(30)))
    assert [role for _, role, _ in short] == ["forward", "backward", "step", "needed"]
    assert short[2][2] == "updates `disc`, from line 4 (more than once)"
    assert long[1][:2] == (None, "gap") and len(long) == 5


def test_labels_the_pass_that_is_stale_and_gives_the_weights_own_shape(check):
    report = check("""
        def score(rows):
            return disc(gen(rows))
        early = score(x)
        later = score(x + 1)
        early.sum().backward()
        opt_d.step()
        later.sum().backward()
    """)
    assert labelled(report, "caller") == ["later = score(x + 1)"]
    assert report.errors[0].tensor.shape == (1, 2)


def test_the_steps_that_spoil_one_graph_are_one_finding(check):
    report = check(TWO_STEPS)
    assert len(report.findings) == 1
    assert labelled(report, "write") == ["opt_d.step()"]
    assert labelled(report, "also") == ["opt_g.step()"]


def test_keep_going_blames_each_of_those_steps(check):
    report = check(TWO_STEPS, "--keep-going")
    assert len(report.findings) == 1
    assert labelled(report, "write") == ["opt_g.step()", "opt_d.step()"]


def test_a_wrapped_step_and_backward_are_labelled_on_the_users_lines(check, wrapper):
    report = check("""
        loss = disc(gen(x)).sum()
        wrapper.backward(loss)
        wrapper.step()
        wrapper.backward(loss)
    """)
    assert labelled(report, "write") == ["wrapper.step()"]
    assert labelled(report, "needed") == ["wrapper.backward(loss)"]
    assert [line for line, _, _ in rows(report)] == [2, 3, 4, 5]


def test_a_library_that_steps_by_itself_keeps_the_label(check, wrapper):
    report = check("wrapper.fit(disc(gen(x)).sum())")
    assert labelled(report, "write") == ["self.optimizer.step()"]
    assert labelled(report, "caller") == ["wrapper.fit(disc(gen(x)).sum())"]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({0, 1, 2}, "`net`"),
        ({0, 1}, "`net.0`"),
        ({0, 2}, "`net.0.weight` and `net.1`"),
        ({3, 9}, "`nets['a.b']` and 1 unnamed tensor"),
    ],
)
def test_a_module_stands_for_its_parameters_only_if_all_are_meant(parameters, words):
    names = ["net.0.weight", "net.0.bias", "net.1.bias", "nets['a.b'].w", "nets['a.c'].w"]
    assert by_module(Flows(names=dict(enumerate(names))), parameters) == words
