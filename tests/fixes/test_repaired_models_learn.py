"""After our edit, a model is trained on plain PyTorch until it has learned its task."""

import pytest
import torch

from tests.fixes.bench import applied, cells_of, run_plain

pytestmark = pytest.mark.slow

# One `D(fake)` serves both losses. If D also stepped on G's, the two would cancel.
GAN = """
    G = nn.Linear(1, 1)
    D = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    opt_g = torch.optim.Adam(G.parameters(), lr=0.005, betas=(0.5, 0.9))
    opt_d = torch.optim.Adam(D.parameters(), lr=0.02, betas=(0.5, 0.9))
    ---
    for step in range(1500):
        real = 2 + 0.5 * torch.randn(128, 1)
        fake = G(torch.randn(128, 1))
        on_fake = D(fake)
        d_loss = F.softplus(-D(real)).mean() + F.softplus(on_fake).mean()
        g_loss = -F.softplus(on_fake).mean()
        opt_d.zero_grad()
        d_loss.backward(retain_graph=True)
        opt_d.step()
        opt_g.zero_grad()
        g_loss.backward()
        opt_g.step()
    ===
    samples = G(torch.randn(4000, 1))
    result = [samples.mean(), samples.std(), D(samples).sigmoid().mean()]
"""

# What follows a 0 depends on the symbol before it, which can be in the chunk before.
RNN = """
    sequence = torch.tensor([0, 1, 0, 2, 0, 3] * 400 + [0])
    inputs = F.one_hot(sequence).float()
    rnn, head = nn.LSTM(4, 16), nn.Linear(16, 4)
    optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=0.02)
    ---
    hidden = None
    for start in range(0, 2400, 5):
        output, hidden = rnn(inputs[start : start + 5], hidden)
        loss = F.cross_entropy(head(output), sequence[start + 1 : start + 6])
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        optimizer.step()
    ===
    result = [head(rnn(inputs[:60], hidden)[0]).argmax(1), sequence[1:61]]
"""


def results_after_each_edit(bench, program):
    cells, later = cells_of(program)
    report = bench.check(cells)
    (finding,) = report.errors
    fixes = [fix for fix in finding.fixes if fix.edits]
    return [run_plain(applied(cells, report, fix), later)[2:] for fix in fixes]


def test_the_gan_matches_its_target_after_either_edit(bench):
    results = results_after_each_edit(bench, GAN)
    assert len(results) == 2
    for mean, deviation, verdict in results:
        assert mean == pytest.approx(2, abs=0.2)
        assert deviation == pytest.approx(0.5, abs=0.2)
        assert verdict == pytest.approx(0.5, abs=0.1)


def test_the_rnn_learns_a_sequence_that_needs_its_carried_state(bench):
    predicted, wanted = results_after_each_edit(bench, RNN)[0]
    assert torch.equal(predicted, wanted)
