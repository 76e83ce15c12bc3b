"""The Verify button in real JupyterLab, with a real kernel."""

import re

import pytest
from playwright.sync_api import expect

from tests.explorer.browser import SETUP
from tests.explorer.cells import GATE, HOLDS, TWO_FAULTS
from tests.explorer.checks import action, exported, faint_text

pytestmark = pytest.mark.slow

LAYERS = """\
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.ReLU(inplace=True)
        )

    def forward(self, x):
        return self.layers(x)"""
TRAINING = "%%autograd_check\nfor x in torch.randn(3, 2, 4):\n    model(x).sum().backward()"


def titles(root):
    fixes = root.locator(".im-section", has_text="Suggested fix")
    return fixes.locator(":scope > p > b, summary").all_inner_texts()


def test_it_gives_a_verdict_and_says_that_the_cell_ran(lab):
    root = lab.explorer(GATE)
    action(root, "verify").click()
    expect(root.locator("[data-verdict]")).to_have_attribute("data-verdict", "verified")
    expect(root).to_contain_text("Verification ran the cell")
    expect(root).not_to_contain_text("Verifying")
    expect(action(root, "verify")).to_be_focused()


def test_another_fix_gets_its_own_verdict_and_stays_open(lab):
    root = lab.explorer(GATE)
    before = titles(root)
    root.get_by_text("Or: ").first.click()
    other = root.locator("details[open]")
    action(other, "verify").click()
    expect(other.locator('[data-verdict="verified"]')).to_be_visible()
    expect(root.locator("[data-verdict]")).to_have_count(1)
    assert titles(root) == before


def test_a_fix_that_cannot_be_run_says_why_and_is_still_the_one_to_apply(lab):
    root = lab.explorer(LAYERS, "model = Net()", TRAINING)
    before = titles(root)
    assert len(before) > 1
    action(root, "verify").click()
    expect(root.locator("[data-verdict]")).to_contain_text("has already run: apply it")
    assert titles(root) == before
    action(root, "apply").click()
    expect(root).to_contain_text("Applied to")
    assert "inplace=True" not in lab.text(0)
    assert lab.text(2) == TRAINING


def test_a_fix_that_fails_loses_its_apply_button(lab):
    # The fix is right for the functions that the check saw, and wrong for their successors.
    before = "squash, penalty = torch.sigmoid, lambda: 0"
    after = """\
def squash(x):
    squash.last = x.sigmoid()
    return squash.last
penalty = lambda: squash.last.sum()"""
    cell = GATE.replace("torch.sigmoid", "squash")
    root = lab.explorer(before, cell.replace("gate.sum()", "(gate.sum() + penalty())"), "")
    expect(action(root, "apply")).to_be_visible()
    lab.edit(2, after)
    lab.run_cell(2)
    action(root, "verify").click()
    expect(root.locator("[data-verdict]")).to_have_attribute("data-verdict", "failed")
    expect(action(root, "apply")).to_be_hidden()


def test_it_measures_a_silent_error(lab):
    cell = """\
%%autograd_check --deep
x = torch.ones(3, requires_grad=True)
h = x * 1
y = h.square()
h.data *= 3
y.sum().backward()"""
    root = lab.explorer(cell)
    action(root, "verify").click()
    # The true gradient is 2, and the computed one 6.
    expect(root).to_contain_text(re.compile("As written, .* off by up to 4, which is 200%"))


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
def test_it_shows_its_progress_and_can_be_stopped(lab, hold, how):
    root = lab.explorer("runs = []", HOLDS, "")
    action(root, "verify").click()
    expect(root).to_contain_text(re.compile("Verifying: run 1, as written.*1 backward so far"))
    assert faint_text(root) == []
    if how == "cancel":
        action(root, "cancel").click()
    else:
        lab.command("notebook:interrupt-kernel")
    expect(root).to_contain_text("Cancelled.")
    expect(action(root, "cancel")).to_be_hidden()
    expect(root.locator("[data-verdict]")).to_have_count(0)
    lab.edit(2, "runs")
    lab.run_cell(2)
    expect(lab.cells.last.locator(".jp-OutputArea-output")).to_have_text("[1]")
    hold.unlink()
    action(root, "verify").click()
    expect(root.locator('[data-verdict="verified"]')).to_be_visible()


def test_cancelling_while_it_waits_leaves_the_running_cell_alone(lab, hold):
    busy = 'print("begun")\nwhile os.path.exists("hold"):\n    time.sleep(0.02)\nprint("ended")'
    lab.write("runs = []", HOLDS, busy)
    lab.run_cell(0)
    lab.run_cell(1)
    lab.start_cell(2)
    output, root = lab.cells.last.locator(".jp-OutputArea"), lab.widget
    expect(output).to_contain_text("begun")
    action(root, "verify").click()
    expect(root).to_contain_text("waiting for the kernel")
    action(root, "cancel").click()
    expect(root).to_contain_text("Cancelled.")
    expect(action(root, "verify")).to_be_focused()
    hold.unlink()
    expect(output).to_contain_text("ended")
    # Had the request been left with the kernel, it would be answered before this one.
    assert "Verification ran" not in exported(root, "json")


def test_a_verdict_stays_with_its_finding(lab):
    root = lab.explorer(TWO_FAULTS)
    action(root, "verify").click()
    expect(root.locator('[data-verdict="verified"]')).to_be_visible()
    root.get_by_role("button", name="Latent probs").click()
    expect(root.locator("[data-verdict]")).to_have_count(0)
    action(root, "verify").click()
    expect(root.locator("[data-verdict]")).to_contain_text("No backward has needed")
    root.get_by_role("button", name="Error h").click()
    expect(root.locator('[data-verdict="verified"]')).to_be_visible()


def test_a_restart_ends_the_wait(lab, hold):
    root = lab.explorer("runs = []", HOLDS)
    action(root, "verify").click()
    expect(root).to_contain_text("1 backward so far")
    lab.restart()
    expect(root).to_contain_text("Verify needs the kernel")
    expect(action(root, "cancel")).to_be_hidden()
    lab.run(SETUP)
