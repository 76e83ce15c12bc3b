"""Keys, links and edits, each in real JupyterLab and in real Notebook 7."""

import re

import pytest
from playwright.sync_api import expect

from tests.explorer.browser import Lab
from tests.explorer.cells import GATE, NET, REPAIRED, TRAIN
from tests.explorer.checks import action, box, expect_line, in_view
from tests.explorer.models import rnn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["lab", "notebook"])
def shared_lab(request, browser, server):
    lab = Lab(browser, server, f"{request.param}.ipynb", front_end=request.param)
    yield lab
    lab.context.close()


def test_after_a_drag_the_keys_stay_with_the_graph(lab):
    root, page = lab.explorer(GATE, "pass"), lab.page
    viewport = root.locator(".im-viewport")
    viewport.drag_to(viewport, source_position={"x": 5, "y": 5})
    assert not all(in_view(node, root) for node in root.locator(".node").all())
    page.keyboard.type("00dd")
    assert all(in_view(node, root) for node in root.locator(".node").all())
    root.locator(".im-headline").click()
    page.keyboard.type("00dd")
    lab.run_cell(1)  # by then, a dialog would be up
    expect(page.locator(".jp-Dialog")).to_have_count(0)
    expect(lab.cells).to_have_count(2)


def test_works_from_the_keyboard_without_triggering_the_notebooks_shortcuts(lab):
    root, keys = lab.explorer(*rnn(200)), lab.page.keyboard
    before = root.locator(".node").count()
    root.get_by_role("combobox", name="Search").focus()
    for _ in range(8):  # past the toolbar
        keys.press("Tab")
    expect(root.locator(".node.write")).to_be_focused()
    keys.press("ArrowUp")
    expect_line(root, 4)
    keys.type("ddb")
    keys.press("Home")
    keys.press("Enter")
    expect(root.locator(".node")).not_to_have_count(before)
    keys.press("Backspace")
    expect(root.locator(".node")).to_have_count(before)
    expect(lab.cells).to_have_count(2)
    root.locator(".im-listing").press("End")
    expect(box(root, "backward")).to_have_class(re.compile(r"\bselected\b"))
    keys.press("Enter")
    lab.expect_cursor(1, 8)


def test_the_notebook_still_gets_shift_enter(lab):
    root = lab.explorer(GATE, "'next'")
    lab.on_notebook("view.activeCellIndex = 0")
    root.locator(".node.write").click()
    count = lab.on_notebook("return model.cells[0].execution_count")
    lab.page.keyboard.press("Shift+Enter")
    lab.wait_until("panel.content.activeCellIndex === 1")
    expect(lab.cells.first.locator(".jp-InputPrompt")).to_have_text(f"[{count + 2}]:")


TWINS = """\
class First(torch.nn.Module):
    def forward(self, x):
        x = x + 1
        return x.mul_(2)
class Second(torch.nn.Module):
    def forward(self, x):
        x = x.exp()
        return x.mul_(2)"""
CALLS_SECOND = "%%autograd_check\nSecond()(torch.ones(2, requires_grad=True)).sum().backward()"


def test_open_in_cell_does_not_take_an_equal_line_for_the_one_that_was_edited(lab):
    root = lab.explorer(TWINS, CALLS_SECOND)
    lab.edit(0, TWINS.removesuffix("mul_(2)") + "mul(2)")
    action(root, "open-in-cell").click()
    lab.expect_cursor(0, 8)
    expect(root).to_contain_text("That line has been edited since")
    lab.edit(0, f"# two layers\n{TWINS}  # doubles")
    action(root, "open-in-cell").click()
    lab.expect_cursor(0, 9)
    expect(root).not_to_contain_text("That line")


def test_open_in_cell_follows_a_cell_into_a_merge(lab):
    root = lab.explorer("first = 1\nsecond = 2", TWINS, CALLS_SECOND)
    lab.on_notebook("view.deselectAll(); view.activeCellIndex = 0")
    lab.command("notebook:merge-cell-below")
    expect(lab.cells).to_have_count(2)
    action(root, "open-in-cell").click()
    lab.expect_cursor(0, lab.text(0).count("\n") + 1)
    expect(root).not_to_contain_text("deleted")


MODEL = "model, x = Net(), torch.ones(4)"


@pytest.mark.parametrize("how", ["button", "keys"])
def test_undo_takes_an_apply_back_in_another_cell_and_keeps_all_typing(lab, how):
    root = lab.explorer(NET, MODEL, TRAIN)
    lab.cells.last.locator(".cm-content").press("ControlOrMeta+End")
    lab.page.keyboard.type("  # mine")
    action(root, "apply").click()
    expect(root).to_contain_text("Applied")
    assert "h = h * 2" in lab.text(0)
    lab.edit(0, f"# typed since\n{lab.text(0)}")
    if how == "button":
        action(root, "undo").click()
    else:
        action(root, "apply").press("ControlOrMeta+z")
    expect(root).not_to_contain_text("Applied")
    expect(action(root, "undo")).to_be_hidden()
    assert (lab.text(0), lab.text(2)) == (f"# typed since\n{NET}", f"{TRAIN}  # mine")


def test_applied_goes_when_the_cell_itself_undoes_the_edit(lab):
    root = lab.explorer(GATE)
    action(root, "apply").click()
    expect(root).to_contain_text("Applied")
    lab.cells.first.locator(".cm-content").press("ControlOrMeta+z")
    expect(root).not_to_contain_text("Applied")


def test_undo_leaves_a_fix_alone_that_has_been_edited(lab):
    root = lab.explorer(GATE)
    action(root, "apply").click()
    expect(root).to_contain_text("Applied")
    lab.edit(0, REPAIRED.replace("* 2", "* 3"))
    action(root, "undo").click()
    expect(root).to_contain_text("nothing was undone")
    assert "* 3" in lab.text(0)


def test_no_verdict_is_given_or_left_for_a_cell_that_was_edited_by_hand(lab):
    root = lab.explorer(GATE)
    lab.edit(0, f"{GATE}\n1 / 0")
    action(root, "verify").click()
    expect(root).to_contain_text("Verify would run the old text")
    lab.edit(0, REPAIRED)  # which is the fix itself
    action(root, "verify").click()
    expect(root.get_by_text("✓ Verified")).to_be_visible()
    lab.edit(0, f"{REPAIRED}\n1 / 0")
    expect(root.get_by_text("✓ Verified")).to_be_hidden()
    expect(root.get_by_text("for code that you have edited since").first).to_be_visible()


# The widget's module is loaded from a blob, so its start can be held up there.
STALL = """() => {
  const make = URL.createObjectURL;
  URL.createObjectURL = (blob) => {
    URL.createObjectURL = make;
    return make(new Blob(["await new Promise((done) => setTimeout(done, 2500));", blob], blob));
  };
}"""


def test_the_kernel_is_heard_although_the_page_stalled_as_the_widget_started(lab):
    lab.page.evaluate(STALL)
    with lab.page.expect_event("pageerror", lambda error: "initialize model" in str(error)):
        root = lab.explorer(GATE)
        root.get_by_role("combobox", name="Search").fill("sigmoid")
    expect(root.locator("[role=option]").first).to_be_visible()
    action(root, "verify").click()
    expect(root.locator("[data-verdict]")).to_have_attribute("data-verdict", "verified")


def test_explore_shows_its_widget_before_the_last_line_of_a_cell(lab):
    forward = "net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))\n"
    forward += "loss = net(torch.ones(2, 3, 4)).sum()"
    root = lab.explorer(f"{forward}\ninplace_magic.explore(loss)\nloss.backward()")
    expect(root.locator("svg .node")).to_have_count(3)
    expect(box(root, "linear").first).to_contain_text("weight")
    root.get_by_role("combobox", name="Search").fill("Linear")
    expect(root.locator("[role=option]")).to_have_count(2)
    lab.run(f"{forward}\nkept = inplace_magic.explore(loss)", "inplace_magic.explore(loss)")
    expect(lab.widget).to_be_visible()
    expect(lab.page.locator(".inplace-magic[data-live]")).to_have_count(1)


STALE_GAN = """\
%%autograd_check
G, D = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)) for _ in range(2))
optimizer = torch.optim.SGD(D.parameters(), lr=0.1)
real_score = D(torch.ones(2))
fake_score = D(G(torch.ones(2)))
(fake_score - real_score).sum().backward(retain_graph=True)
optimizer.step()
fake_score.sum().backward()"""


def test_red_is_for_what_the_failing_backward_needs(lab):
    root = lab.explorer(STALE_GAN)
    action(root, "scope-all").click()
    expect(root.locator(".node.saved", has_text="fake_score")).to_have_count(1)
    expect(root.locator(".node.saved", has_text="real_score")).to_have_count(0)
    lab.run(STALE_GAN.replace("step()\nfake_score", "step()\nD(G(torch.ones(2)))"))
    expect(lab.cells.first).to_contain_text("no in-place fault")
    expect(lab.cells.first).not_to_contain_text("out of date")
