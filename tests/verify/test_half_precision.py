"""A backward that adds in a varying order, under bfloat16."""

from inplace_magic.reporting import fixes
from tests.verify.forum import offering

SETUP = """
    import os
    from torch import nn
    class AnyOrder(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            return rows.clone()
        @staticmethod
        def backward(ctx, given):
            noise = torch.frombuffer(bytearray(os.urandom(given.numel())), dtype=torch.uint8)
            return given * (1 + (noise.view(given.shape) > 127) * SPREAD).to(given.dtype)
    torch.manual_seed(0)
    first, rows = nn.Linear(16, 16), torch.randn(8, 16)
"""
CELL = """
    with torch.autocast("cpu", torch.bfloat16):
        gate = AnyOrder.apply(first(rows)).sigmoid()
        gate *= 2
    gate.float().square().sum().backward()
"""
ONE_BIT = 2**-7


def fixes_for(run_cell, check_cell, spread):
    run_cell(SETUP.replace("SPREAD", str(spread)))
    return check_cell(CELL, "--verify").errors[0].fixes


def test_runs_that_differ_by_its_rounding_verify_a_fix(run_cell, check_cell):
    fix = fixes_for(run_cell, check_cell, ONE_BIT)[0]
    assert fix.verdict == "verified" and "rounding of half precision" in fix.verdict_reason


def test_runs_that_differ_by_more_give_no_verdict(run_cell, check_cell):
    assert fixes_for(run_cell, check_cell, 0.5)[0].verdict == "not-run"


def test_a_wrong_fix_still_fails(run_cell, check_cell, monkeypatch):
    monkeypatch.setattr(fixes, "suggest", offering(["gate = gate * 2.2"], []))
    verdicts = {fix.title.strip(): fix.verdict for fix in fixes_for(run_cell, check_cell, ONE_BIT)}
    assert verdicts["gate = gate * 2.2"] == "failed"
