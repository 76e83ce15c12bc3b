"""What `--verify` answers, for the fixes that are offered and for wrong ones that would run."""

import dataclasses
from dataclasses import replace

import pytest

from inplace_magic.report import Edit, Fix
from inplace_magic.reporting import fixes

LEAVES = """
    torch.manual_seed(0)
    w = torch.randn(4, requires_grad=True)
    u = torch.randn(4, requires_grad=True)
"""
FAULTY = """
    gate = w.sigmoid()
    kept = gate
    gate *= u.detach() + 3
    ((gate * u).sum() + (kept * w).sum()).backward()
"""
# Each runs on plain PyTorch. It is the line to replace, and the text to put there.
WRONG = {
    "detach on the loss path": (2, "gate = w.sigmoid().detach()"),
    "a write through data": (4, "gate.data *= u.detach() + 3"),
    "a lost alias": (4, "gate = gate * (u.detach() + 3)"),
    "missing brackets": (4, "kept = gate = gate * u.detach() + 3"),
}


@pytest.fixture
def verify(run_cell, check_cell):
    def verify(body, setup=""):
        run_cell(LEAVES).raise_error()
        run_cell(setup).raise_error()
        return check_cell(body, "--verify")

    return verify


@pytest.fixture
def offer_first(monkeypatch):
    """Put an edit of the test's own ahead of those that are offered."""
    suggest = fixes.suggest

    def offer(line, text):
        def with_ours(diagnosis, trace, **keywords):
            key = diagnosis.lead.fault.needed.place.document.key
            ours = Fix("from a forum", "local", edits=(Edit(key, line, line, text),))
            others = suggest(diagnosis, trace, **keywords)
            return ours, *(dataclasses.replace(fix, removes_write=False) for fix in others)

        monkeypatch.setattr(fixes, "suggest", with_ours)

    return offer


def best(report):
    return next(fix for fix in report.errors[0].fixes if fix.edits)


def test_a_right_fix_is_verified_with_its_largest_difference(verify):
    report = verify(FAULTY)
    as_written = next(fix for fix in report.errors[0].fixes if fix.keeps_values)
    assert (as_written.verdict, as_written.largest_difference) == ("verified", 0)
    assert "verified" in str(report)
    assert any("writes diverted" in note for note in report.notes)


@pytest.mark.parametrize("name", WRONG)
def test_a_fix_that_runs_but_is_wrong_fails_and_gives_way_to_the_next(verify, offer_first, name):
    offer_first(*WRONG[name])
    first, *_, last = verify(FAULTY).errors[0].fixes
    assert (last.title, last.verdict) == ("from a forum", "failed")
    assert "off by" in last.verdict_reason and last.largest_difference > 0.01
    assert first.verdict == "verified"


def test_a_fix_that_is_still_a_write_fails_with_the_error(verify, offer_first):
    offer_first(4, "gate[:] = gate.clone() * (u.detach() + 3)")
    last = verify(FAULTY).errors[0].fixes[-1]
    assert last.verdict == "failed" and "modified by an inplace" in last.verdict_reason


def test_a_wrong_gradient_is_found_although_the_cell_zeroes_it(verify, offer_first):
    offer_first(3, "    gate = w.sigmoid().detach()")
    report = verify("""
        def step():
            gate = w.sigmoid()
            gate += w
            gate.sum().backward()
            w.grad = None
        step()
    """)
    assert report.errors[0].fixes[-1].verdict == "failed"


def test_says_how_wrong_a_silent_faults_gradient_was(verify):
    report = verify("""
        y = w.exp()
        y.data *= 2
        y.sum().backward()
    """)
    assert best(report).verdict == "verified"
    assert any("`w`" in note and "100%" in note for note in report.errors[0].notes)


def test_verifies_an_edit_to_a_function_of_an_earlier_cell_and_leaves_it_unedited(verify, run_cell):
    setup = """
        def gated(t):
            gate = t.sigmoid()
            gate *= 2
            return gate
    """
    assert best(verify("gated(w).sum().backward()", setup)).verdict == "verified"
    assert run_cell("gated(w).sum().backward()").error_in_exec


def test_verifies_the_flag_of_a_module_that_an_earlier_cell_built(verify):
    setup = """
        from torch import nn
        net = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True))
    """
    assert best(verify("net(w).sum().backward()", setup)).verdict == "verified"


def test_verifies_each_of_two_faults(verify):
    report = verify("""
        a = w.exp()
        a.data += 1
        b = u.tanh()
        b.data += 1
        (a * b).sum().backward()
    """)
    assert [error.fixes[0].verdict for error in report.errors] == ["verified"] * 2


UNVERIFIABLE = {
    "no reference for a refused write": (
        "",
        "w.exp().sum().backward()\nw -= 0.1 * w.grad",
        "refuses",
    ),
    "no reference for an attribute of ctx": (
        """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                ctx.t = t
                return t * t
            @staticmethod
            def backward(ctx, g):
                return 2 * ctx.t * g
        """,
        "h = w * 2\ny = Square.apply(h)\nh[0] = 5\n(y + h).sum().backward()",
        "ctx",
    ),
    "a graph from before the cell": (
        "h = w * 2",
        "y = h.exp()\ny += 1\ny.sum().backward()",
        "before this cell",
    ),
    "state that cannot be copied": (
        "rows = (u.detach() * i for i in range(1, 9))",
        "y = (w * next(rows)).exp()\ny += 1\ny.sum().backward()",
        "`rows`",
    ),
    "randomness from outside": (
        "import os",
        "y = (w * (1 + int.from_bytes(os.urandom(4)) / 2**30)).tanh()\ny *= 9\ny.sum().backward()",
        "each time",
    ),
}


@pytest.mark.parametrize("name", UNVERIFIABLE)
def test_is_not_run_with_the_reason(verify, name):
    setup, body, reason = UNVERIFIABLE[name]
    fix = best(verify(body, setup))
    assert fix.verdict == "not-run" and reason in fix.verdict_reason


def test_the_verdicts_are_all_that_it_adds_to_a_finding(verify, check_cell):
    (verified,), (plain,) = verify(FAULTY).errors, check_cell(FAULTY).errors
    assert (verified.message, verified.count) == (plain.message, 1)
    assert replace(verified.labels[0], source="", stack=()) == replace(
        plain.labels[0], source="", stack=()
    )
