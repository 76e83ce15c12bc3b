"""The widget under VS Code's widget bundle and under Colab's CSS. Neither host itself runs."""

import json

import pytest
from playwright.sync_api import expect

from inplace_magic.render.payload.findings import editor_link
from inplace_magic.report import Report, Source
from tests.explorer.browser import LIVE
from tests.explorer.cells import CALLS_HELPER, GATE, HELPER, HOLDS, REPAIRED, TWO_FAULTS
from tests.explorer.checks import action, box, faint_text, is_dark
from tests.explorer.hosts import Host, fetch_packages

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    fetch_packages(folder)
    return folder


@pytest.fixture
def open_host(lab, packages):
    hosts = []

    def open_host(name="VS Code", theme="vscode-light"):
        hosts.append(Host(lab, packages, name, theme))
        return hosts[-1], hosts[-1].frame.locator(LIVE)

    yield open_host
    for host in hosts:
        host.close()


@slow
@pytest.mark.parametrize(
    ("name", "theme", "dark"),
    [
        ("VS Code", "vscode-light", False),
        ("VS Code", "vscode-dark", True),
        ("VS Code", "vscode-high-contrast", True),
        ("VS Code", "vscode-high-contrast vscode-high-contrast-light", False),
        ("Colab", "light", False),
        ("Colab", "dark", True),
    ],
)
def test_it_follows_the_theme_and_all_text_has_enough_contrast(open_host, name, theme, dark):
    host, root = open_host(name, theme)
    host.run(TWO_FAULTS)
    expect(box(root, "relu")).to_be_visible()
    # The host's CSS says "white" in every theme, which is what makes this hard.
    ground = "(root) => getComputedStyle(root).getPropertyValue('--jp-layout-color0')"
    assert root.evaluate(ground) in ("white", "#fff")
    expect(host.frame.locator(".im-static")).to_be_hidden()
    assert is_dark(root) == dark
    root.evaluate("root => root.querySelectorAll('details').forEach(each => each.open = true)")
    assert faint_text(root) == []
    action(root, "memory").click()
    root.get_by_role("button", name="Latent probs").click()
    root.get_by_role("combobox", name="Search").fill("m")
    expect(root.locator("[role=option]").first).to_be_visible()
    assert faint_text(root) == []
    host.run(TWO_FAULTS.replace("check", "check --static"))
    assert is_dark(host.frame.locator(".im-static img")) == dark


@slow
def test_vs_code_gets_links_to_the_lines_of_cells_and_files(open_host, lab):
    host, root = open_host()
    path = lab.path.with_name("doubling.py")
    path.write_text(HELPER)
    host.run("from doubling import double")
    number = host.run(CALLS_HELPER)
    root.get_by_role("link", name="Open line 2 in file").click()
    root.locator(".node.saved").click()
    root.get_by_role("link", name="Open line 3 in cell").click()
    expect(action(root, "open-in-cell")).to_be_hidden()
    host.run(GATE.replace("check", "check --static"))
    host.frame.get_by_role("link", name="line 4 (write)").click()
    assert host.clicked_links() == [
        f"{path}:2",
        f"vscode-notebook-cell:?execution_count={number}&line=3",
        f"vscode-notebook-cell:?execution_count={number + 1}&line=4",
    ]


@slow
def test_vs_code_is_given_the_exports_to_save(open_host):
    host, root = open_host()
    host.run(GATE)
    for name in ("svg", "dot", "json"):
        action(root, f"export-{name}").click()
    host.frame.wait_for_function("clickedLinks.length === 3")
    saved = dict(host.clicked_links())
    assert "gate = sigmoid" in saved["autograd-check.svg"]
    assert "gate = sigmoid" in saved["autograd-check.dot"]
    assert Report.from_dict(json.loads(saved["autograd-check.json"])).errors


@slow
def test_apply_offers_the_repaired_cell_and_verify_gives_a_verdict(open_host):
    host, root = open_host()
    host.run(GATE)
    action(root, "apply").click()
    expect(root).to_contain_text("Paste the repaired text over")
    expect(root).to_contain_text(REPAIRED)
    action(root, "verify").click()
    expect(root.locator('[data-verdict="verified"]')).to_be_visible()


@slow
def test_verifying_is_cancelled_by_the_hosts_own_interrupt(open_host, hold):
    host, root = open_host()
    host.run("runs = []")
    host.run(HOLDS)
    action(root, "verify").click()
    expect(root).to_contain_text("1 backward so far… To cancel, interrupt the kernel.")
    expect(action(root, "cancel")).to_be_hidden()
    host.frame.evaluate("kernel.interrupt()")
    expect(root).to_contain_text("Cancelled.")


@slow
def test_a_cell_that_runs_again_with_colabs_id_closes_its_earlier_widget(open_host):
    host, root = open_host("Colab", "light")
    host.run(GATE)
    expect(root).to_be_visible()
    earlier = root.element_handle()
    host.frame.evaluate("(view) => document.body.append(view.closest('.lm-Widget'))", earlier)
    host.run(GATE)
    host.frame.wait_for_function("(view) => !view.isConnected", arg=earlier)
    expect(root).to_have_count(1)


@pytest.mark.parametrize(
    ("source", "link"),
    [
        (Source("In[3]", ""), "vscode-notebook-cell:?execution_count=3&line="),
        (Source("In[0]", ""), None),
        (Source("a.py", "", "/my work/a#1.py"), "/my%20work/a%231.py:"),
        (Source("a.py", "", "C:\\work\\a.py"), "C:\\work\\a.py:"),
        (Source("a.py", "", "javascript:void(0)"), None),
        (Source("a.py", "", "//elsewhere/a.py"), None),
        (Source("<string>", "", "<string>"), None),
    ],
)
def test_only_a_numbered_cell_or_an_absolute_path_becomes_a_link(source, link):
    assert editor_link(source) == link
