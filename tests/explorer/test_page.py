"""The file that `--html` writes, in Chromium with no server and no network."""

import dataclasses
import json
import re

import pytest
import torch
from playwright.sync_api import expect

from inplace_magic.render.graph import layout
from inplace_magic.render.html import render_page
from inplace_magic.render.payload import builder
from inplace_magic.report import Report, Source
from tests.capture.helpers import checked, compiled
from tests.explorer.browser import Tab
from tests.explorer.checks import SELECTED_LINE, action, box, exported, faint_text, in_view, line
from tests.explorer.samples import long_loop, two_faults
from tests.report.test_stored_reports import LOOP, stored

pytestmark = pytest.mark.slow

MARKUP = '</script><img src="x" onerror="window.ran = 1"><!--'


@pytest.fixture
def open_page(browser, tmp_path):
    tabs = []

    def open_page(report, **options):
        path = tmp_path / "report.html"
        path.write_text(render_page(report), encoding="utf-8")
        tabs.append(Tab(browser, offline=True, **options))
        tabs[-1].page.goto(path.as_uri())
        return tabs[-1].page.locator(".inplace-magic")

    yield open_page
    for tab in tabs:
        tab.context.close()
        assert (tab.errors, tab.outside) == ([], [])


def test_boxes_and_lines_select_each_other(open_page):
    root = open_page(two_faults())
    box(root, "relu").click()
    expect(root.locator(SELECTED_LINE)).to_have_attribute("data-line", "2")
    line(root, 5).click()
    expect(root.locator(".node.selected")).to_contain_text("mul_")
    expect(
        root.locator('[data-action="open-in-cell"]:visible, [data-action="apply"]')
    ).to_have_count(0)


def test_a_chip_shows_its_finding(open_page):
    root = open_page(two_faults())
    root.get_by_role("button", name="Latent probs").click()
    expect(root.locator(".im-headline")).to_contain_text("probs was overwritten")
    expect(root.locator(SELECTED_LINE)).to_have_attribute("data-line", "5")


def test_search_finds_a_box_off_the_path(open_page):
    root = open_page(two_faults())
    root.get_by_role("combobox", name="Search").fill("COS")
    root.get_by_role("option", name="cos").click()
    expect(root.locator(".node.selected")).to_contain_text("cos")
    expect(action(root, "scope-all")).to_have_attribute("aria-pressed", "true")


def test_pans_and_zooms(open_page):
    root = open_page(two_faults())
    write, mouse = box(root, "add_"), root.page.mouse
    before = write.bounding_box()
    mouse.move(before["x"] + 30, before["y"] + 20)
    mouse.down()
    mouse.move(before["x"] + 70, before["y"] + 50, steps=3)
    mouse.up()
    assert write.bounding_box()["x"] == pytest.approx(before["x"] + 40, abs=1)
    root.get_by_role("button", name="Zoom in").click()
    assert write.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)


def test_opens_folds_up_to_the_limit_and_then_says_so(open_page, monkeypatch):
    monkeypatch.setattr(builder, "FOLD_BUDGET", -2000)
    root = open_page(long_loop(1004, bad=1002))
    box(root, "1,000 × lines 3–4").dblclick()
    expect(box(root, "100 × lines 3–4")).to_have_count(10)
    box(root, "100 × lines 3–4").first.dblclick()
    expect(root).to_contain_text("holds only the outermost folds")
    action(root, "refold").click()
    expect(box(root, "1,000 × lines 3–4")).to_be_visible()


def test_a_signpost_leads_back_to_a_step_that_is_out_of_view(open_page):
    root = open_page(two_faults())
    box(root, "linear").click()
    for _ in range(8):
        root.page.keyboard.press("Shift+ArrowUp")
    assert not in_view(box(root, "backward"), root)
    root.get_by_role("button", name="backward() ↓").click()
    assert in_view(box(root, "backward"), root)


def test_exports_the_whole_report(open_page):
    report = two_faults()
    assert Report.from_dict(json.loads(exported(open_page(report), "json"))) == report


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible(open_page, scheme):
    root = open_page(two_faults(), color_scheme=scheme)
    action(root, "memory").click()
    assert faint_text(root) == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_row_of_the_loop_leads_to_its_line(open_page, scheme):
    root = open_page(Report.from_dict(stored(LOOP)), color_scheme=scheme)
    expect(root.locator(".im-loop")).to_contain_text("updates disc, from line 7")
    root.locator(".im-loop").get_by_role("button", name="line 7").click()
    expect(root.locator(SELECTED_LINE)).to_contain_text("d_loss.backward")
    expect(root.locator('[data-sign="-"]').first).to_contain_text("opt_d.step()")
    assert faint_text(root) == []


def test_markup_stays_text(open_page):
    report = two_faults()
    boxes = tuple(dataclasses.replace(x, op=MARKUP, module=MARKUP) for x in report.graph.boxes)
    report = dataclasses.replace(
        report,
        sources={"cell": Source(MARKUP, f"{MARKUP}\n" * 6)},
        findings=(dataclasses.replace(report.findings[0], message=MARKUP, variable=MARKUP),),
        graph=dataclasses.replace(report.graph, boxes=boxes),
        notes=(MARKUP,),
    )
    root = open_page(report)
    expect(line(root, 1)).to_have_text(MARKUP)
    expect(root.locator(".node.write")).to_contain_text("</script><img")
    assert root.page.evaluate("[document.images.length, window.ran]") == [0, None]


def test_without_a_layout_the_diagnosis_is_there_with_the_reason(open_page, monkeypatch):
    monkeypatch.setattr(layout, "TIME_LIMIT", 0.001)
    root = open_page(two_faults())
    expect(root).to_contain_text("Graphviz took more than 0.001 seconds")
    expect(root.locator(SELECTED_LINE)).to_contain_text("h += skip")


def test_a_clean_report_says_so(open_page):
    expect(open_page(Report(backwards=1))).to_contain_text("No in-place fault")
    expect(open_page(Report())).to_contain_text("Nothing was tested")


def test_without_scripts_the_text_is_there(open_page):
    assert "h += skip" in open_page(two_faults(), java_script_enabled=False).inner_text()


def learning_report(hidden):
    program = [
        "body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)",
        "optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)",
        "for step in range(4):",
        "    optimizer.zero_grad()",
        f"    hidden = {hidden}",
        "    head(hidden).backward()",
        f"    optimizer.step()  # {MARKUP}",
    ]
    return checked(lambda: exec(compiled(program), {"torch": torch}))[1]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_learning_view_links_each_module_to_its_line_and_its_boxes(open_page, theme):
    root = open_page(learning_report("body(torch.ones(4)).detach()"), color_scheme=theme)
    view = root.get_by_role("region", name="Learning")
    expect(view).to_contain_text("2 of 4 parameter tensors learn")
    view.locator('[data-state="learns"]').get_by_role("button", name="line 7").click()
    expect(root.locator(SELECTED_LINE)).to_have_attribute("data-line", "7")
    for module in ("body", "head"):
        view.get_by_role("button", name=module).click()
        expect(root.locator(".node.selected")).to_have_text([re.compile(f"{module}.weight")])
    assert faint_text(root) == []
    action(root, "learning").click()
    expect(view).to_be_hidden()


def test_a_clean_page_has_the_learning_view_and_a_users_line_stays_text(open_page):
    root = open_page(learning_report("body(torch.ones(4))"))
    expect(root.locator(".im-headline")).to_contain_text("all 4 parameter tensors learn")
    expect(root.get_by_role("region", name="Learning")).to_contain_text(MARKUP)
    expect(root.locator("img")).to_have_count(0)
