"""An edit that changes anything that the cell computes is not verified, however late or little."""

import signal
import sys

import pytest

from inplace_magic.report import ReportError
from inplace_magic.reporting import fixes
from inplace_magic.verify.cells import offers
from inplace_magic.verify.runs import StopRule
from tests.verify.forum import ASSUMPTION, REMOVAL, offering

# `kept` sees the write only with the first.
RIGHT, REBOUND = "kept = gate = gate * 2", "gate = gate * 2"
LOOP = """
    def train():
        w = torch.linspace(-1, 1, 40, requires_grad=True)
        for step in range({steps}):
            gate = kept = w.sigmoid()
            if step >= {first}:
                gate *= 2
            loss = gate.sum()
            {use}
            loss.backward()
            w.data -= 0.001 * w.grad
            w.grad = None
    train()
"""


@pytest.fixture
def judged(run_cell, check_cell, monkeypatch):
    """The report on a loop, for which only these edits are suggested."""

    def judged(offered, unproven=(), use="", setup="", first=0, steps=3, flags="--verify"):
        monkeypatch.setattr(fixes, "suggest", offering(offered, unproven))
        run_cell(setup).raise_error()
        return check_cell(LOOP.format(steps=steps, first=first, use=use), flags)

    return judged


def verdicts(report):
    return [(fix.edits[0].text.strip(), fix.verdict) for fix in report.errors[0].fixes]


@pytest.mark.parametrize(
    ("first", "use"),
    [
        (30, "loss = loss + kept.square().sum()"),
        (0, "if step == 30: loss = loss + kept.square().sum()"),
        (0, "if step == 30: loss = loss + (kept - kept.detach()).sum()"),
    ],
    ids=["a late fault", "a late use", "a late gradient with the same loss"],
)
def test_every_backward_is_compared(judged, first, use):
    report = judged([REBOUND, RIGHT], use=use, first=first, steps=35)
    assert verdicts(report) == [(RIGHT, "verified"), (REBOUND, "failed")]
    assert "of backward 31" in report.errors[0].fixes[1].verdict_reason


def test_an_edit_that_skips_backwards_fails(judged):
    (fix,) = judged(["break"], first=2, steps=4).errors[0].fixes
    assert fix.verdict == "failed" and "runs 2 backwards, and not 4" in fix.verdict_reason


@pytest.mark.slow
def test_a_cell_that_would_run_for_ever_is_stopped_and_the_verdict_says_so(judged):
    (fix,) = judged([RIGHT], steps=10**12).errors[0].fixes
    assert fix.verdict == "verified" and "in the first 201 backwards" in fix.verdict_reason
    assert "later was not compared" in fix.verdict_reason


@pytest.mark.parametrize(
    ("setup", "answer", "named"),
    [
        ("def note(t): print(f'mean {t.mean():.3f}')", "not-run", "printed line `mean #`"),
        ("log = []\ndef note(t): log.append(t.mean().item())", "not-run", "`log`"),
        ("log = []\ndef note(t): log.append(t.detach().numpy().copy())", "not-run", "`log`"),
        ("_seen = {}\ndef note(t): _seen['gate'] = t.detach()", "failed", "`_seen['gate']`"),
        ("class Log: last = None\ndef note(t): Log.last = t.detach()", "failed", "`Log.last`"),
    ],
)
def test_a_value_that_no_loss_uses_is_compared_too(judged, setup, answer, named):
    report = judged([REBOUND, RIGHT], use="note(kept)", setup=setup)
    assert verdicts(report) == [(RIGHT, "verified"), (REBOUND, answer)]
    assert named in report.errors[0].fixes[1].verdict_reason


def test_what_differs_in_each_run_or_under_a_check_is_not_held_against_an_edit(judged):
    setup = """
        import os
        from inplace_magic.capture import is_checking
        stamps = []
        def note(t):
            stamps.append(int.from_bytes(os.urandom(8)))
            print(f"at {stamps[-1]}, slowed {int(is_checking())}: {t}")
    """
    assert verdicts(judged([RIGHT], use="note(kept)", setup=setup)) == [(RIGHT, "verified")]


def test_a_removal_goes_first_once_it_is_verified_and_assumes_nothing(judged):
    first, second = judged([RIGHT, f"{REBOUND}  # removal"]).errors[0].fixes
    assert (first.title, first.verdict, first.explanation) == (REMOVAL, "verified", "Same.")
    assert second.verdict == "not-run" and second.explanation.endswith(ASSUMPTION)


def test_an_unproven_edit_is_offered_once_it_is_verified(judged):
    removal = f"{REBOUND}  # removal"
    assert verdicts(judged([RIGHT], [removal])) == [(removal, "verified"), (RIGHT, "not-run")]


@pytest.mark.parametrize(
    ("keywords", "answer"),
    [
        ({"flags": ""}, "not-run"),
        ({"use": "loss = loss + kept.sum()"}, "verified"),
        ({"use": "print(kept.sum().item())"}, "verified"),
        ({"setup": "rows = (row for row in range(9))", "use": "next(rows)"}, "not-run"),
        ({"use": "if step == 1: raise KeyboardInterrupt", "first": 0}, "not-run"),
    ],
    ids=["no --verify", "wrong", "prints otherwise", "unverifiable", "interrupted"],
)
def test_an_unproven_edit_is_never_seen_otherwise(judged, keywords, answer):
    report = judged([RIGHT], [f"{REBOUND}  # removal"], **keywords)
    assert verdicts(report) == [(RIGHT, answer)]


def pressed(report, fix):
    """What the widget's Verify button gives for a fix of the first finding."""
    return offers.verify_fix(report, 0, fix, lambda progress: None)


def test_the_verify_button_judges_only_its_own_fix_and_moves_none(judged):
    use, removal = "loss = loss + kept.sum()", f"{RIGHT}  # removal"
    report = judged([REBOUND, RIGHT], [removal], use=use, flags="")
    assert verdicts(pressed(report, 1).report) == [(REBOUND, "not-run"), (RIGHT, "verified")]
    report = pressed(report, 0).report
    assert verdicts(report) == [(REBOUND, "failed"), (RIGHT, "not-run")]
    assert verdicts(pressed(report, 1).report) == [(REBOUND, "failed"), (RIGHT, "verified")]


def test_the_verify_button_takes_back_a_verdict_that_no_longer_holds(judged, shell):
    removal = f"{REBOUND}  # removal"
    use = "loss = loss + share * kept.sum()"
    report = judged([RIGHT], [removal], use=use, setup="share = 0")
    assert verdicts(report)[0] == (removal, "verified")
    shell.user_ns["share"] = 1
    assert verdicts(pressed(report, 0).report)[0] == (removal, "failed")


def test_a_failed_fix_stays_failed_when_the_verify_button_reaches_no_verdict(judged, shell):
    report = judged([REBOUND], use="loss = loss + kept.sum()", setup="start = 0", first="start")
    shell.user_ns["start"] = 9
    report, remark = pressed(report, 0)
    assert verdicts(report) == [(REBOUND, "failed")]
    assert "the fault did not come back" in remark


@pytest.mark.parametrize("caught", ["KeyboardInterrupt", "BaseException"])
def test_an_interrupt_cancels_the_verify_button_even_if_the_cell_catches_it(
    judged, shell, monkeypatch, caught
):
    setup = f"""
import signal, sys, time
armed, log = False, []
def wait():
    log.append(1)
    try:
        if armed:
            signal.raise_signal(signal.SIGINT)
            for _ in range(3000):
                time.sleep(0.01)
    except {caught}:
        sys.caught.append(1)
"""
    monkeypatch.setattr(sys, "caught", [], raising=False)  # which no extra run copies
    report = judged([RIGHT], use="wait()", setup=setup, flags="")
    shell.user_ns["armed"], handler = True, signal.getsignal(signal.SIGINT)
    with pytest.raises(ReportError, match="Cancelled"):
        pressed(report, 0)
    assert shell.user_ns["log"] == [1]
    assert signal.getsignal(signal.SIGINT) is handler
    assert bool(sys.caught) == (caught == "BaseException")
    shell.user_ns["armed"] = False
    assert verdicts(pressed(report, 0).report) == [(RIGHT, "verified")]


def test_a_fault_that_does_not_come_back_verifies_nothing(judged, monkeypatch):
    monkeypatch.setattr(sys, "runs", [], raising=False)  # which no extra run copies
    report = judged(
        [RIGHT], use="sys.runs.append(1)", setup="import sys", first="9 * len(sys.runs)"
    )
    (fix,) = report.errors[0].fixes
    assert fix.verdict == "not-run" and "did not come back" in fix.verdict_reason


@pytest.mark.parametrize(
    ("text", "answer", "reason"),
    [
        ("w.data -= 1", "not-run", "no gradient to compare. With this edit the cell runs clean"),
        ("w -= lost", "failed", "NameError"),
        ("w -= 2", "failed", "the fault remains"),
    ],
)
def test_without_true_gradients_it_says_what_could_be_checked(
    check_cell, monkeypatch, text, answer, reason
):
    monkeypatch.setattr(fixes, "suggest", offering([text]))
    report = check_cell("w = torch.ones(2, requires_grad=True)\nw -= 1", "--verify")
    (fix,) = report.errors[0].fixes
    assert fix.verdict == answer and reason in fix.verdict_reason


SCALED = """
    torch.manual_seed(0)
    net = torch.nn.Linear(8, 8)
    opt, scaler = torch.optim.SGD(net.parameters(), 1e-4), torch.amp.GradScaler("cpu", 2.0**30)
    for step in range({steps}):
        with torch.autocast("cpu", torch.float16):
            gate = net(torch.randn(4, 8)).sigmoid()
            gate *= 2
            loss = (gate.float() - 50).square().mean()
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
"""
WRONG_GRADIENT = "gate = gate.detach() * 2 + (gate - gate.detach()) * 3"


def test_gradients_that_have_overflowed_verify_nothing(check_cell, monkeypatch):
    monkeypatch.setattr(fixes, "suggest", offering([WRONG_GRADIENT]))
    (fix,) = check_cell(SCALED.format(steps=3), "--verify").errors[0].fixes
    assert fix.verdict == "not-run" and "infinite or NaN gradients" in fix.verdict_reason


def test_the_run_goes_on_to_a_finite_step(check_cell, monkeypatch):
    monkeypatch.setattr(fixes, "suggest", offering([WRONG_GRADIENT, REBOUND]))
    # Fewer backwards than overflow.
    monkeypatch.setattr(offers, "stop_rule_for", lambda *_: StopRule(5, 1, after=5))
    report = check_cell(SCALED.format(steps=1000), "--verify")
    assert verdicts(report) == [(REBOUND, "verified"), (WRONG_GRADIENT, "failed")]


@pytest.mark.parametrize(
    ("steps", "use"), [(1000, ""), (3, "if step == 2: __import__('os').system('true')")]
)
def test_a_run_that_was_stopped_promotes_nothing_and_keeps_what_is_assumed(judged, steps, use):
    removal = f"{REBOUND}  # removal"
    report = judged([RIGHT, removal], unproven=[f"{REBOUND} * 1  # removal"], steps=steps, use=use)
    assert verdicts(report) == [(RIGHT, "verified"), (removal, "not-run")]
    assert ASSUMPTION in report.errors[0].fixes[0].explanation
