"""A run is called clean only for what was checked, and a check answers only for its own code."""

import asyncio
import importlib
import sys
import threading

import pytest
import torch

import inplace_magic
from inplace_magic.capture.learning.ledger import Ledger
from tests.capture.helpers import checked, labelled


def summary(report):
    return " ".join(str(report).split()).removeprefix("autograd-check: ")


def test_a_run_without_a_backward_has_tested_nothing():
    _, report = checked(lambda: torch.ones(1, requires_grad=True).exp())
    assert summary(report) == "nothing was tested: autograd recorded 1 op, and no backward ran"


def test_a_backward_that_fails_for_an_unknown_reason_gets_no_verdict():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())
        backward = staticmethod(lambda ctx, gradient: torch.ones(7))

    _, report = checked(lambda: Broken.apply(torch.ones(2, requires_grad=True)).sum().backward())
    assert summary(report).startswith("no verdict: PyTorch raised an error that this check cannot")
    assert "returned an invalid gradient" in summary(report)
    assert inplace_magic.Report.from_dict(report.to_dict()).inconclusive == report.inconclusive


def test_an_error_from_where_nothing_was_seen_gets_no_verdict():
    def fail():
        try:
            torch.ones(1, requires_grad=True).add_(1)
        except RuntimeError as error:
            errors.append(error)

    errors = []
    thread = threading.Thread(target=fail)
    thread.start()
    thread.join()
    with pytest.raises(RuntimeError), inplace_magic.check() as watcher:
        raise errors[0]
    assert summary(watcher.report).startswith("no verdict")


def test_a_fault_of_our_own_gets_no_verdict(monkeypatch):
    monkeypatch.delenv("INPLACE_MAGIC_STRICT")
    monkeypatch.setattr(Ledger, "end_backward", None)
    _, report = checked(lambda: torch.ones(1, requires_grad=True).exp().backward())
    assert summary(report).startswith("no verdict: inplace-magic met a fault of its own")


def test_an_ordinary_error_that_is_caught_leaves_the_all_clear():
    def program():
        torch.ones(1, requires_grad=True).exp().backward()
        torch.ones(2) + torch.ones(3)

    assert summary(checked(program)[1]).startswith("no in-place fault")


async def spoil(*, backward):
    result = torch.ones(2, requires_grad=True).exp()
    result.detach().mul_(2)
    await asyncio.sleep(0)
    if backward:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    return result


@pytest.mark.parametrize("backward", [False, True])
def test_a_task_gets_neither_the_findings_nor_the_flags_of_another(backward):
    async def healthy():
        with inplace_magic.check(keep_going=True) as watcher:
            for _ in range(5):
                await asyncio.sleep(0)
        return watcher.report

    async def faulty():
        with inplace_magic.check() as watcher:
            kept.append(await asyncio.create_task(spoil(backward=backward)))
        return watcher.report

    async def main():
        with inplace_magic.check() as outer:
            reports = await asyncio.gather(healthy(), faulty())
        return [len(report.findings) for report in (*reports, outer.report)]

    async def without_outer():
        return [len(report.findings) for report in await asyncio.gather(healthy(), faulty())]

    kept = []
    assert asyncio.run(main()) == [0, 1, 1]
    kept.clear()
    assert asyncio.run(without_outer()) == [0, 1]


GATE = """def gated(x, mask, bias):
    gate = x.sigmoid()
    gate *= mask
    return gate
"""


@pytest.mark.parametrize(
    ("edited", "is_blamed"),
    [
        (GATE.replace("    gate *= ", "    bias *= 0.99\n    gate *= "), False),
        (GATE.replace("gate *= mask", "bias *= mask"), False),
        ("\n" + GATE, False),
        (GATE + "    (unfinished", False),
        (GATE.replace("mask\n", "mask  # why\n") + "\nLATER = 1\n", True),
    ],
)
def test_a_file_that_was_edited_after_its_import_is_blamed_only_if_its_code_ran(
    tmp_path, monkeypatch, edited, is_blamed
):
    path = tmp_path / "gating.py"
    path.write_text(GATE)
    monkeypatch.syspath_prepend(tmp_path)
    gated = importlib.import_module("gating").gated
    del sys.modules["gating"]
    path.write_text(edited)

    def program():
        gated(torch.ones(2, requires_grad=True), torch.ones(2), 0).sum().backward()

    _, report = checked(program)
    (finding,) = report.errors
    says_so = any("gating.py has changed since it was imported" in x for x in finding.notes)
    assert says_so != is_blamed
    if is_blamed:
        assert labelled(report, "write") == ["gate *= mask  # why"]
    else:
        assert labelled(report, "write") == labelled(report, "saved") == []
        assert labelled(report, "caller")
        assert not finding.fixes
        assert "bias" not in str(report)


def test_a_tensor_that_each_iteration_makes_anew_is_not_said_to_be_filled_by_the_loop():
    def program():
        for _ in range(3):
            hidden = torch.ones(4, requires_grad=True).tanh()
            hidden[0] = 0
            hidden.sum().backward()

    assert checked(program)[1].errors[0].causes == ()
