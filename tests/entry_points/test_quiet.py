"""Healthy cells that keep an old graph alive get no report."""

import pytest

import inplace_magic
from tests.entry_points.helpers import BROKEN

MAGIC = "%%autograd_check\n"
MODEL = """\
from torch import nn
model, X = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(8, 3)
out = model.eval()(X)"""
TRAINING = """\
opt, losses = torch.optim.Adam(model.parameters(), fused={fused}), []
for _ in range(3):
    opt.zero_grad()
    model(X).square().mean().backward()
    opt.step()
    losses.append(model(X).mean())"""
UPDATES = {
    "training": TRAINING.format(fused=False),
    "fused training": TRAINING.format(fused=True),
    "load_state_dict": "_ = model.load_state_dict(model.state_dict())",
    "averaging": "for p in model.parameters():\n    p.data.mul_(0.9)",
    "reset": "for layer in model:\n    layer.reset_parameters()",
    "running statistics": "_ = model.train()(X)",
}
LATENT = "probs = torch.ones(3, requires_grad=True).softmax(0)\nprobs *= 100\n"


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_old_graph_is_not_shown_in_a_checked_cell(run_cell, capsys, update):
    run_cell("%%autograd_check -q\n" + MODEL)
    run_cell(MAGIC + update).raise_error()
    shown = " ".join(capsys.readouterr().out.split())
    clean = "no in-place fault" if "backward" in update else "nothing was tested"
    assert shown.startswith(f"autograd-check: {clean}") and "graph" not in shown
    assert inplace_magic.last_report().findings


@pytest.mark.parametrize("update", [*UPDATES.values(), LATENT], ids=[*UPDATES, "other"])
def test_always_on_shows_no_latent_finding(run_cell, capsys, update):
    for cell in ("%autograd_check on", MODEL, update):
        run_cell(cell).raise_error()
    assert capsys.readouterr().out == ""
    assert inplace_magic.last_report().findings


def test_always_on_shows_an_error_and_counts_the_latent_findings(run_cell, capsys):
    run_cell("%autograd_check on")
    run_cell(LATENT + BROKEN)
    shown = capsys.readouterr().out
    assert "error[saved-mutated]" in shown
    assert "latent[" not in shown
    assert "Not shown: 1 latent finding" in shown


def test_a_checked_cell_shows_any_other_latent_finding_in_full(run_cell, capsys):
    run_cell(MAGIC + f"{MODEL}\n{LATENT}{UPDATES['training']}")
    shown = capsys.readouterr().out
    assert shown.count("latent[") == 1
    assert "probs *= 100" in shown


def test_a_backward_into_the_old_graph_is_an_error(run_cell, capsys):
    for cell in ("%autograd_check on", MODEL, UPDATES["training"], "out.sum().backward()"):
        run_cell(cell)
    assert "error[saved-mutated]" in capsys.readouterr().out
    causes = [cause.name for each in inplace_magic.last_report().errors for cause in each.causes]
    assert "old-graph" not in causes
