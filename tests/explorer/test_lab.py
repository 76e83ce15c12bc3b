"""The widget in real JupyterLab and Notebook 7, with a real kernel."""

import json
import re
from xml.etree import ElementTree

import nbformat
import pygraphviz
import pytest
from playwright.sync_api import expect

from inplace_magic.report import Report
from tests.explorer.browser import LIVE, PATIENCE, SETUP, Tab
from tests.explorer.cells import (
    CALLS_HELPER,
    GATE,
    HELPER,
    NET,
    NEW_LINE,
    OLD_LINE,
    REPAIRED,
    TRAIN,
    TWO_FAULTS,
)
from tests.explorer.checks import (
    SELECTED_LINE,
    action,
    box,
    boxes_under_arrows,
    expect_line,
    exported,
    faint_text,
    image_zoom,
    in_view,
    is_dark,
    is_unwrapped,
    line,
    smallest_type,
)
from tests.explorer.models import GAN, MODELS, rnn

pytestmark = pytest.mark.slow

SELECTED = re.compile(r"\bselected\b")


def test_the_diagnosis_is_on_the_first_screen_and_the_whole_traceback_can_be_had(lab):
    root = lab.explorer(GATE, "")
    cell, page = lab.cells.first, lab.page
    error = cell.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    expect(error).to_contain_text("----> 5 gate.sum().backward()")
    expect(error).to_contain_text("RuntimeError: one of the variables")
    expect(error).not_to_contain_text("torch/")
    assert line(root, 4).bounding_box()["y"] - cell.bounding_box()["y"] < 550
    lab.edit(1, "%tb")
    lab.run_cell(1)
    expect(lab.cells.last).to_contain_text("_engine_run_backward")
    lab.write("%debug")
    lab.start_cell(0)
    prompt = page.locator(".jp-Stdin-input").last
    prompt.fill("where;; quit")
    prompt.press("Enter")
    lab.wait_until("window.finished")
    expect(lab.cells.last).to_contain_text("gate.sum().backward()")


FINE_TUNING = """\
body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
body.requires_grad_(False)
optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
head(body(torch.ones(4))).backward()
optimizer.step()"""


def test_healthy_cells_are_quiet_and_keep_their_findings_in_the_report(lab):
    model = "model, x = torch.nn.Linear(4, 1), torch.ones(4, requires_grad=True)\nout = model(x)"
    training = """\
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
for _ in range(3):
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()
    losses.append(model(x))"""
    loading = "_ = model.load_state_dict(model.state_dict())"
    kept = "%autograd_check off\n{each.severity for each in kept}"
    keep = "kept = inplace_magic.last_report().findings"
    lab.run("%autograd_check on", model, training, keep, loading, kept)
    outputs = lab.cells.locator(".jp-OutputArea-output")
    expect(outputs).to_have_text(["{'latent'}"])
    lab.run(f"%%autograd_check -q\n{model}", f"%%autograd_check\n{training}")
    expect(outputs).to_contain_text(["Learning"])
    expect(lab.cells.last).not_to_contain_text("out of date")


def test_a_clean_cell_opens_its_learning_view_without_a_widget(lab):
    lab.run(f"%%autograd_check\n{FINE_TUNING}")
    cell = lab.cells.last
    frozen = cell.locator('[data-state="frozen"]')
    expect(frozen).to_be_hidden()
    cell.get_by_text("Learning: which modules learn").click()
    expect(frozen).to_be_visible()
    expect(frozen).to_contain_text("body.requires_grad_(False)")
    expect(cell.get_by_role("row").last).to_have_text(
        re.compile(r"optimizer\.step\(\).*head.*backward\(\)", re.DOTALL)
    )
    expect(cell.locator(".im-explorer")).to_have_count(0)


def test_boxes_and_lines_select_each_other(lab):
    root = lab.explorer(GATE)
    root.locator(".node.saved").click()
    expect_line(root, 3)
    root.locator(".node.write").click()
    expect_line(root, 4)
    line(root, 3).click()
    expect(root.locator(".node.selected")).to_contain_text("gate = sigmoid")
    expect(root.locator("svg .overwrites")).to_have_count(1)
    expect(lab.page.locator(".inplace-magic:visible")).to_have_count(1)


def test_a_selected_box_shows_its_details(lab):
    root = lab.explorer(TWO_FAULTS)
    expect(box(root, "linear")).to_contain_text("layer.weight")
    box(root, "h = relu").click()
    for text in ("Relu", "8×4", "float32", "cpu", "128 B", "overwritten"):
        expect(root.locator(".im-details")).to_contain_text(text)


def test_each_finding_has_a_chip_a_timeline_a_reason_and_stacks(lab):
    root = lab.explorer(TWO_FAULTS)
    root.get_by_role("button", name="Latent probs").click()
    expect_line(root, 6)
    expect(root.locator(".im-section", has_text="Why it matters")).to_contain_text("softmax")
    root.locator(".im-moment", has_text="version 0").first.click()
    expect_line(root, 5)
    expect(box(root, "softmax")).to_have_class(SELECTED)


def test_an_optimizer_step_gets_a_box_and_its_library_frames_are_folded(lab):
    cell = """\
%%autograd_check
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
loss = net(torch.randn(2, 4)).sum()
loss.backward(retain_graph=True)
optimizer.step()
loss.backward()"""
    root = lab.explorer(cell)
    root.locator(".node.saved").first.click()
    root.locator(".node.write").click()
    expect_line(root, 6)
    stack = root.locator("details", has=lab.page.locator("summary[data-role=write]"))
    stack.locator("summary").first.click()
    expect(stack.get_by_text("sgd.py").first).to_be_hidden()
    stack.get_by_text("library frames").click()
    expect(stack.get_by_text("sgd.py").first).to_be_visible()


def test_open_in_cell_scrolls_to_an_earlier_cell_and_puts_the_cursor_on_the_line(lab):
    root = lab.explorer(HELPER, *["pass\n" * 40] * 3, CALLS_HELPER)
    root.locator(".node.saved").click()
    expect(root.locator(SELECTED_LINE)).to_contain_text("sigmoid")
    root.locator(".node.write").click()
    expect(root.locator(SELECTED_LINE)).to_contain_text("values *= 2")
    expect(lab.cells.first).not_to_be_in_viewport()
    action(root, "open-in-cell").click()
    expect(lab.cells.first).to_be_in_viewport()
    lab.expect_cursor(0, 2)


def test_open_in_cell_follows_the_line_through_edits_and_says_when_the_cell_is_gone(lab):
    lab.write(HELPER, CALLS_HELPER, HELPER)  # the twin, never run, must not stand in
    lab.run_cell(0)
    lab.run_cell(1)
    root = lab.widget
    lab.edit(0, f"# new\n\n{HELPER}")
    action(root, "open-in-cell").click()
    lab.expect_cursor(0, 4)
    lab.edit(0, f"# new\n{HELPER}".replace("*= 2", "= values * 2"))
    action(root, "open-in-cell").click()
    expect(root).to_contain_text("That line has been edited since")
    lab.expect_cursor(0, 3)
    lab.edit(0, HELPER.replace("    values *= 2\n", ""))
    action(root, "open-in-cell").click()
    expect(root).to_contain_text("That line is no longer in")
    lab.expect_cursor(0, 2)
    lab.on_notebook("model.deleteCell(0)")
    action(root, "open-in-cell").click()
    expect(root).to_contain_text("has been deleted since")
    expect(root.locator(SELECTED_LINE)).to_contain_text("values *= 2")


@pytest.mark.parametrize("name", ["open-in-cell", "apply"])
@pytest.mark.parametrize(
    "hide", ["view.widgets[1].inputHidden = true", "view.widgets[0].headingCollapsed = true"]
)
def test_a_collapsed_cell_is_revealed(lab, hide, name):
    root = lab.explorer(f"{NET}\nmodel, x = Net(), torch.ones(4)", TRAIN)
    heading = 'model.insertCell(value, { cell_type: "markdown", source: "# Part" })'
    lab.on_notebook(heading, 1)
    lab.on_notebook(heading, 0)
    editor = lab.cells.first.locator(".cm-content")
    expect(lab.page.locator(".jp-MarkdownCell h1")).to_have_count(2)
    lab.on_notebook(hide)
    expect(lab.page.locator(".cm-content:visible", has_text="class Net")).to_have_count(0)
    action(root, name).click()
    if name == "apply":
        expect(root).to_contain_text("Applied to")
        assert "h = h * 2" in lab.text(1)
        lab.page.get_by_role("heading", name="Part").first.scroll_into_view_if_needed()
    else:
        lab.expect_cursor(1, 7)
    expect(editor).to_be_visible()
    expect(editor).to_contain_text("class Net")


def test_a_box_selects_its_line_in_a_file_which_is_never_edited(lab):
    lab.path.with_name("helpers.py").write_text(HELPER)
    root = lab.explorer("from helpers import double", CALLS_HELPER)
    line(root, 1).click()
    root.locator(".node.write").click()
    expect(root.locator(SELECTED_LINE)).to_contain_text("values *= 2")
    expect(root.locator("select option:checked")).to_have_text("helpers.py")
    expect(action(root, "open-in-cell")).to_be_hidden()


def test_a_fold_opens_on_a_double_click_and_closes_again(lab):
    root = lab.explorer(*rnn(200))
    before = root.locator(".node").count()
    root.locator(".node.folded", has_text="× line 4").first.dblclick()
    expect(root.locator(".node")).not_to_have_count(before)
    action(root, "refold").click()
    expect(root.locator(".node")).to_have_count(before)


def test_all_adds_what_is_off_the_path(lab):
    root = lab.explorer(TWO_FAULTS)
    expect(box(root, "cos")).to_have_count(0)
    action(root, "scope-all").click()
    expect(box(root, "cos")).to_have_count(1)


def test_the_wheel_scrolls_the_page_and_zooms_only_with_control(lab):
    root = lab.explorer(GATE, "pass\n" * 80)
    write, page = root.locator(".node.write"), lab.page
    write.hover()
    before = write.bounding_box()
    page.mouse.wheel(0, 60)
    page.wait_for_function(
        "([box, y]) => box.getBoundingClientRect().y < y - 30",
        arg=[write.element_handle(), before["y"]],
    )
    assert write.bounding_box()["width"] == pytest.approx(before["width"])
    write.hover()
    page.keyboard.down("Control")
    for _ in range(6):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(root.locator(".im-signposts button").first).to_be_visible()
    assert write.bounding_box()["width"] > before["width"]
    action(root, "fit").click()
    assert all(in_view(node, root) for node in root.locator(".node").all())


def test_a_drag_pans_and_selects_nothing(lab):
    root = lab.explorer(GATE)
    saved, mouse = root.locator(".node.saved"), lab.page.mouse
    saved.hover()
    before = saved.bounding_box()
    mouse.down()
    mouse.move(before["x"] + before["width"] / 2 + 50, before["y"] + before["height"] / 2, steps=4)
    mouse.up()
    assert saved.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=2)
    expect_line(root, 4)


@pytest.mark.parametrize("theme", ["Dark", "Light"])
def test_all_text_has_enough_contrast(lab, theme):
    lab.theme(theme)
    root = lab.explorer(TWO_FAULTS)
    root.evaluate("root => root.querySelectorAll('details').forEach(each => each.open = true)")
    assert faint_text(root) == []
    action(root, "memory").click()
    root.get_by_role("button", name="Latent probs").click()
    root.get_by_role("combobox", name="Search").fill("m")
    expect(root.locator("[role=option]").first).to_be_visible()
    assert faint_text(root) == []


def test_a_healthy_graph_shows_its_lines_and_its_memory(lab):
    cell = """\
%%autograd_check -q
x = torch.randn(256, 256, requires_grad=True)
y = x.exp()
z = y.sin()
loss = z.sum()"""
    root = lab.explorer(cell, "inplace_magic.explore(loss)")
    box(root, "sin").click()
    expect_line(root, 4)
    action(root, "memory").click()
    expect(box(root, "exp").locator(".bytes")).to_have_text("256 KiB")
    expect(line(root, 3).locator(".im-bytes")).to_have_text("256 KiB")
    expect(root.locator(".bytes:visible")).to_have_count(1)  # sin keeps the same storage


def test_exports_svg_dot_and_json_which_opens_again(lab):
    root = lab.explorer(GATE)
    assert "gate = sigmoid" in "".join(ElementTree.fromstring(exported(root, "svg")).itertext())
    assert len(pygraphviz.AGraph(string=exported(root, "dot"))) == root.locator(".node").count()
    text = exported(root, "json")
    assert Report.from_dict(json.loads(text)).errors
    lab.path.with_name("saved.json").write_text(text)
    expect_line(lab.explorer("inplace_magic.explore('saved.json')"), 4)


def test_markup_in_a_cell_stays_text(lab):
    markup = "<img src=x onerror='window.ran=1'>"
    cell = GATE.replace("gate *= 2", f'held = {{"{markup}": gate}}; held["{markup}"] *= 2')
    root = lab.explorer(cell)
    expect(line(root, 4)).to_contain_text(markup)
    assert lab.page.evaluate("[document.querySelector('img[src=x]'), window.ran]") == [None, None]


def test_copy_puts_the_fix_on_the_clipboard(lab):
    root = lab.explorer(GATE)
    action(root, "copy").click()
    expect(root).to_contain_text("Copied.")
    assert lab.page.evaluate("navigator.clipboard.readText()") == NEW_LINE


def test_apply_edits_the_cell_which_then_runs_clean_and_undo_takes_it_back(lab):
    action(lab.explorer(GATE), "apply").click()
    expect(lab.widget).to_contain_text("Applied")
    assert lab.text(0) == REPAIRED
    lab.run_cell(0)
    expect(lab.cells.first).to_contain_text("no in-place fault")
    lab.cells.first.locator(".cm-content").press("ControlOrMeta+z")
    assert lab.text(0) == GATE


def test_apply_moves_and_deletes_lines_in_two_cells(lab):
    first = "x = 1\nunused = 2"
    second = """\
%%autograd_check -q
x += 1
print(x)
y = 3"""
    show = f"""\
import inplace_magic
from inplace_magic.report import *
sources = {{"a": Source("In[1]", {first!r}), "b": Source("In[2]", {second!r})}}
edits = Edit("a", 2, 2, ""), Edit("b", 2, 2, ""), Edit("b", 4, 4, "y = 3\\nx += 1")
fix = Fix("move it", "structural", edits=edits)
finding = Finding("freed-graph", "error", "oh", (Label("write", "b", 2),), (fix,))
inplace_magic.explore(Report(sources, (finding,)))"""
    lab.run(first, second, show)
    action(lab.widget, "apply").click()
    expect(lab.widget).to_contain_text("Applied to In[1] and In[2]")
    assert lab.text(0) == "x = 1"
    assert lab.text(1) == "%%autograd_check -q\nprint(x)\ny = 3\nx += 1"


def test_apply_leaves_an_edited_cell_alone(lab):
    root = lab.explorer(GATE)
    lab.edit(0, GATE + "\nprint(1)")
    action(root, "apply").click()
    expect(root).to_contain_text("has been edited since")
    assert lab.text(0) == GATE + "\nprint(1)"


def test_apply_knows_its_own_edits_and_repairs_a_second_finding(lab):
    second = "other = scores.exp()\nother += 1\n(gate + other).sum().backward()"
    cell = GATE.replace("check", "check --keep-going").replace("gate.sum().backward()", second)
    root = lab.explorer(cell)
    action(root, "apply").click()
    expect(root).to_contain_text("Applied to")
    action(root, "apply").click()
    expect(root).to_contain_text("This fix is already in")
    root.get_by_text("Or: ").first.click()
    action(root.locator("details[open]"), "apply").click()
    expect(root).to_contain_text("has another of these fixes already")
    root.locator('.im-chip[aria-pressed="false"]').click()
    expect(root).not_to_contain_text("already")
    action(root, "apply").click()
    expect(root).to_contain_text("Applied to")
    repaired = cell.replace("gate *= 2", "gate = gate * 2").replace("r += 1", "r = other + 1")
    assert lab.text(0) == repaired


def test_apply_names_the_cells_to_run_again_and_so_does_a_run_that_skips_one(lab):
    root = lab.explorer(NET, "x = torch.ones(2, 4)", "model = Net()", TRAIN)
    net, _, model, _ = lab.labels()
    action(root, "apply").click()
    expect(root.locator(".im-fix").first).to_contain_text(
        f"Applied to {net}. Run again, in this order: {net}, {model}, and then this cell."
    )
    root.locator(".im-fix").get_by_role("button", name=model).click()
    lab.expect_cursor(2, 1)
    lab.run_cell(0)
    lab.run_cell(3)
    expect(root.locator("[data-stale]")).to_contain_text(f"model still comes from the Net of {net}")
    expect(root.locator("[data-stale]")).to_contain_text(f"order: {model}, and then this cell.")
    expect(action(root, "apply")).to_have_count(0)
    lab.run_cell(2)
    lab.run_cell(3)
    expect(lab.cells.last).to_contain_text("no in-place fault")


def test_a_tensor_from_an_older_run_of_a_cell_is_noticed(lab):
    forward = "gate = torch.ones(3, requires_grad=True).sigmoid()\ngate *= 2"
    lab.run(
        f"%%autograd_check -q\n{forward}", "loss = gate.sum()", "%%autograd_check\nloss.backward()"
    )
    _, loss, _ = lab.labels()
    lab.edit(0, forward.replace("gate *= 2", "gate = gate * 2"))
    lab.run_cell(0)
    lab.run_cell(2)
    expect(lab.widget.locator("[data-stale]")).to_contain_text(f"order: {loss}, and then this cell")
    lab.run_cell(1)
    lab.run_cell(2)
    expect(lab.cells.last).to_contain_text("no in-place fault")


def test_a_line_shows_the_steps_that_happen_in_the_cell_that_it_calls(lab):
    root = lab.explorer(HELPER, CALLS_HELPER)
    root.locator(".node.saved").click()
    expect(line(root, 4)).to_contain_text(f"2in {lab.labels()[0]}, line 2")


def test_an_edit_by_hand_gets_the_cells_to_run_again(lab):
    notice = lab.explorer(NET, "x = torch.ones(2, 4)", "model = Net()", TRAIN).locator(
        "[data-stale]"
    )
    net, _, model, _ = lab.labels()
    expect(notice).to_be_empty()
    lab.edit(0, NET.replace("h *= 2", "h = 2 * h"))
    expect(notice).to_contain_text(f"order: {net}, {model}, and then this cell.")
    lab.run_cell(0)
    expect(notice).to_contain_text(f"order: {model}, and then this cell.")


def test_apply_offers_the_repaired_cell_where_no_editor_can_be_reached(lab):
    lab.explorer(GATE)
    lab.command("notebook:create-output-view")
    root = lab.page.locator(f".jp-LinkedOutputView {LIVE}")
    action(root, "apply").click()
    root.get_by_role("button", name="Copy the repaired").click()
    expect(root).to_contain_text("Copied.")
    assert lab.page.evaluate("navigator.clipboard.readText()") == REPAIRED
    lab.page.locator(".lm-TabBar-tab", has_text="Output View").locator(
        ".lm-TabBar-tabCloseIcon"
    ).click()
    lab.cells.first.locator(".jp-InputPrompt").click()


@pytest.mark.parametrize("name", MODELS)
def test_a_large_model_opens_on_its_fault(lab, name):
    root = lab.explorer(*MODELS[name])
    assert root.locator(".node").count() <= 60
    for faulty in (root.locator(".node.saved").first, root.locator(".node.write")):
        assert in_view(faulty, root)
        assert smallest_type(faulty) >= 9
    assert in_view(box(root, "backward()"), root)
    assert boxes_under_arrows(root) == []
    assert len(json.dumps(lab.save())) < 2_000_000


@pytest.mark.parametrize("width", [1280, 900])
def test_a_gan_fits_the_first_view_and_its_networks_can_be_told_apart(lab, width):
    size = lab.page.viewport_size
    lab.page.set_viewport_size({**size, "width": width})
    try:
        root = lab.explorer(*GAN)
        expect(root.locator(".node.saved")).to_have_count(2)  # not disc(real)
        for name in ("gen.a.weight", "disc.a.weight", "g_loss = "):
            expect(box(root, name).first).to_be_visible()
        for each in root.locator(".node, .overwrites").all():
            assert in_view(each, root)
            assert smallest_type(each) >= 9
        assert boxes_under_arrows(root) == []
    finally:
        lab.page.set_viewport_size(size)


def test_a_missing_gradient_shows_its_cut_and_what_lies_behind_it(lab):
    cell = """\
%%autograd_check
for _ in range(3):
    fake = gen(torch.randn(64, 8)).detach()
    bce(disc(fake), ones).backward()
    opt_g.step()"""
    root = lab.explorer(GAN[0], cell)
    expect(root.locator(".im-headline")).to_contain_text("the optimizer of gen had no new gradient")
    expect_line(root, 3)
    expect(box(root, "detach")).to_contain_text("gradient stops")
    expect(box(root, "cut off")).to_contain_text(["gen.a.weight", "gen.b.weight"])
    expect(root.locator(".node.cut-off")).to_have_count(3)
    expect(root).not_to_contain_text("write")
    assert all(in_view(node, root) for node in root.locator(".node").all())
    assert faint_text(root) == []
    action(root, "memory").click()
    expect(root.locator(".im-legend")).to_contain_text("saved was not recorded")


def test_search_ranks_classes_and_indexed_modules_and_zooms_to_the_box(lab):
    root, keys = lab.explorer(*MODELS["GPT-2"]), lab.page.keyboard
    search, hits = root.get_by_role("combobox", name="Search"), root.locator("[role=option]")
    search.fill("GPT2MLP")
    expect(hits.first).to_contain_text("h.0.mlp")
    search.fill("h[1]")  # a part of h.10 and h.11 too
    expect(hits.first).to_contain_text("h.1.")
    search.fill("mul_")
    expect(hits.first).to_contain_text("hidden.mul_")
    for _ in range(4):
        root.get_by_role("button", name="Zoom out").click()
    search.fill("h[3].attn.c_proj addmm")
    keys.press("Enter")
    expect(root.locator(".im-details")).to_contain_text("h.3.attn.c_proj")
    found = root.locator(".node.selected:not(.folded)")
    assert in_view(found, root)
    assert smallest_type(found) >= 11
    action(root, "fit").click()
    search.fill("loss cross_entropy")  # which is in no fold
    keys.press("Enter")
    expect(found).to_contain_text("cross_entropy")
    assert in_view(found, root)
    assert smallest_type(found) >= 11


def test_a_click_on_another_findings_box_selects_that_finding(lab):
    root = lab.explorer(TWO_FAULTS)
    box(root, "softmax").click()
    expect(root.locator(".im-headline")).to_contain_text("probs was overwritten")
    expect_line(root, 5)
    expect(box(root, "softmax")).to_be_focused()
    box(root, "linear").click()  # in neither finding
    expect_line(root, 3)
    expect(root.locator(".im-headline")).to_contain_text("probs was overwritten")
    box(root, "add_").click()
    expect(root.locator(".im-headline")).to_contain_text("h was overwritten")


def test_the_memory_view_counts_a_batch_and_not_its_data_set_and_says_what_was_freed(lab):
    forward = "data = torch.randn(40_000, 32)\nloss = torch.nn.Linear(32, 1)(data[:64]).sum()"
    root = lab.explorer(f"{forward}\ninplace_magic.explore(loss)")
    action(root, "memory").click()
    expect(root.locator(".bytes:visible")).to_have_text(["8 KiB"])
    root.locator(".node:has(.bytes)").click()
    expect(root.locator(".im-details")).to_contain_text("8 KiB of a storage of 4.88 MiB")
    root = lab.explorer("loss.backward()\ninplace_magic.explore(loss)")
    action(root, "memory").click()
    expect(root.locator(".im-legend")).to_contain_text("0 B kept for backward. A backward has")


@pytest.mark.parametrize("trusted", [True, False], ids=["trusted", "untrusted"])
def test_a_reopened_notebook_has_a_legible_report_and_says_what_to_do(
    lab, browser, server, trusted
):
    lab.explorer(TWO_FAULTS)
    lab.theme("Dark")
    notebook, name = lab.save(), f"copy{trusted:d}"
    if not trusted:
        notebook.cells[0].source += " "  # the signature is of the content
    nbformat.write(notebook, lab.path.with_stem(name))
    tab = Tab(browser)
    tab.page.set_viewport_size({"width": 900, "height": 1100})
    tab.page.goto(server.url(f"lab/workspaces/{name}/tree/{name}.ipynb"))
    static = tab.page.locator(".inplace-magic:visible")
    expect(static).to_contain_text("probs *= 100", timeout=PATIENCE * 1000)
    expect(tab.page.locator("#jupyterlab-splash")).to_have_count(0)
    expect(static).to_contain_text('"model not found", run the cell again')
    expect(static.get_by_text("Go to:")).to_be_hidden()
    assert is_unwrapped(static.locator("pre"))
    assert static.locator("pre").evaluate("(pre) => pre.scrollWidth <= pre.clientWidth")
    assert image_zoom(static.locator("img")) * 11 >= 9
    assert is_dark(static.locator("img"))
    tab.context.close()
    lab.theme("Light")


def test_running_a_cell_again_frees_its_earlier_widget(lab):
    count = (
        "import gc; gc.collect(); [type(x).__name__ for x in gc.get_objects()].count('Explorer')"
    )
    lab.run(GATE, count, count)
    before = lab.cells.nth(1).locator(".jp-OutputArea-output").inner_text()
    lab.run_cell(0)
    lab.run_cell(2)
    expect(lab.cells.nth(2).locator(".jp-OutputArea-output")).to_have_text(before)


def test_after_a_restart_the_findings_stay_and_the_rest_says_what_to_do(lab):
    lab.path.with_name("waves.py").write_text("def wave(values):\n    return values.cos()")
    cell = TWO_FAULTS.replace("layer.bias.cos()", "wave(layer.bias)")
    root = lab.explorer("from waves import wave", cell)
    action(root, "scope-all").click()
    expect(box(root, "cos")).to_have_count(1)
    lab.restart()
    box(root, "cos").click()  # its file did not come with the widget
    expect(root).to_contain_text("Reading this source needs the kernel")
    expect(root.locator("[data-line]")).to_have_count(0)
    root.get_by_role("button", name="Latent probs").click()
    expect(root.locator(".im-headline")).to_contain_text("probs was overwritten")
    expect_line(root, 6)
    assert "softmax" in exported(root, "svg")
    action(root, "export-json").click()
    expect(root).to_contain_text(re.compile("Exporting JSON needs the kernel.*Run the cell again"))
    root.get_by_role("combobox", name="Search").fill("relu")
    expect(root).to_contain_text("Search needs the kernel")
    lab.run(SETUP)


PRIVATE = GATE.replace("\n", '\nkey = "not-a-real-key"\n' + "pass\n" * 3, 1)


def test_the_live_pane_has_every_line_and_the_widgets_state_does_not(lab):
    root = lab.explorer(PRIVATE, "")
    expect(root.locator('[data-line="2"]')).to_contain_text("not-a-real-key")
    lab.edit(
        1, "import ipywidgets; print(str(ipywidgets.Widget.get_manager_state()).count('real-key'))"
    )
    lab.run_cell(1)
    expect(lab.cells.last.locator(".jp-OutputArea-output")).to_have_text("0")


def test_apply_needs_no_kernel_for_the_lines_that_are_not_stored(lab):
    silent = "import inplace_magic.explorer.widget as w; hear = w.Explorer._hear\n"
    root = lab.explorer(
        silent + "w.Explorer._hear = lambda *_: None", PRIVATE, "w.Explorer._hear = hear"
    )
    expect(root.locator(".im-left-out")).to_have_count(1)
    expect(root).not_to_contain_text("real-key")
    action(root, "apply").click()
    expect(root).to_contain_text("Applied to")
    assert lab.text(1) == PRIVATE.replace(OLD_LINE, NEW_LINE)


def test_apply_notices_an_edit_of_a_line_that_is_not_stored(lab):
    root = lab.explorer(PRIVATE)
    lab.edit(0, edited := PRIVATE.replace("real", "true"))
    action(root, "apply").click()
    expect(root).to_contain_text("has been edited since this check")
    assert lab.text(0) == edited


@pytest.mark.parametrize("stored", [False, True])
def test_copy_of_a_move_has_the_lines_between_or_says_that_they_are_missing(lab, stored):
    setup = """\
from inplace_magic.report import *
text = "\\n".join(f"line{n}" for n in range(1, 13))
fix = Fix("move", "structural", edits=(Edit("a", 2, 2, ""), Edit("a", 10, 10, "line10\\nline2")))
finding = Finding("silent", "error", "oh", (Label("write", "a", 2),), (fix,))
report = Report({"a": Source("a.py", text, "/a.py")}, (finding,))"""
    lab.run(setup, f"inplace_magic.explore(report{'.to_dict()' * stored})")
    expect(lab.widget.locator('[data-line="4"]')).to_be_visible()
    expect(lab.widget.locator('[data-line="6"]')).to_have_count(int(not stored))
    action(lab.widget, "copy").click()
    expect(lab.widget).to_contain_text("Copied.")
    between = (
        ["<your own lines, which stay as they are>"] if stored else ["line5", "line6", "line7"]
    )
    copied = lab.page.evaluate("navigator.clipboard.readText()").split("\n")
    assert copied == ["line3", "line4", *between, "line8", "line9", "line10", "line2"]


SHARING = """\
%%autograd_check
prediction = torch.ones(3, requires_grad=True).tanh()
target = prediction.detach()
target[0] = 1.0
(prediction - target).square().sum().backward()"""


def test_the_sides_of_a_choice_stand_beside_each_other_and_either_can_be_applied(lab):
    sides = lab.explorer(SHARING).locator(".im-choice > div")
    expect(sides).to_have_count(2)
    first, second = (side.bounding_box() for side in sides.all())
    assert first["y"] == second["y"] and first["x"] + first["width"] <= second["x"]
    action(sides.last, "verify").click()
    expect(sides.last).to_contain_text("The loss is 0")
    action(sides.first, "verify").click()
    expect(sides.first.locator("[data-verdict]")).to_have_attribute("data-verdict", "verified")
    action(sides.first, "apply").click()
    expect(sides.first).to_contain_text("Applied")
    assert "target = prediction.detach().clone()" in lab.text(0)
