"""A real Chromium and a real Jupyter server, for the tests and the benchmark."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
PATIENCE = 120  # seconds; a loaded machine is slow to import torch
LIVE = ".inplace-magic[data-live]"
SETUP = "%load_ext inplace_magic\nimport inplace_magic, torch"

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


class Tab:
    """A page, with its uncaught errors and the outside requests that it tried and was refused."""

    def __init__(self, browser, **options):
        self.context = browser.new_context(viewport={"width": 1280, "height": 1100}, **options)
        self.page = self.context.new_page()
        self.errors, self.outside = [], []
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.context.route(self._is_outside, self._refuse)

    @staticmethod
    def _is_outside(url):
        return url.startswith("http") and urlsplit(url).hostname != "127.0.0.1"

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()


class Server:
    """Serves both JupyterLab and Notebook 7 from a folder, with none of the user's settings."""

    def __init__(self, folder):
        self.folder, self._token = folder, secrets.token_hex()

    def __enter__(self):
        home = self.folder / ".jupyter"
        names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        environment = os.environ | dict.fromkeys(names, str(home))
        environment |= {"JUPYTER_TOKEN": self._token, "PYTHONPATH": str(ROOT)}
        # Beside a browser on a small machine, torch's threads only wait for each other.
        environment["OMP_NUM_THREADS"] = "1"
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.news_url=",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        settings = home / "lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        with (home / "log").open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(StopIteration, ValueError):
                self._url = json.loads(next(home.glob("jpserver-*.json")).read_text())["url"]
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"Jupyter did not start:\n{(home / 'log').read_text()}")

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait(PATIENCE)

    def url(self, path):
        return f"{self._url}{path}?token={self._token}"

    def create(self, name, *cells):
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(text) for text in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)


class Lab(Tab):
    """One notebook in JupyterLab or Notebook 7, with torch and the extension loaded."""

    def __init__(self, browser, server, name="test.ipynb", front_end="lab", **options):
        super().__init__(browser, permissions=["clipboard-read", "clipboard-write"], **options)
        self.path = server.folder / name
        server.create(name, "")
        folder = f"lab/workspaces/{self.path.stem}/tree" if front_end == "lab" else "notebooks"
        self.page.goto(server.url(f"{folder}/{name}"))
        self.wait_until("panel?.sessionContext?.session?.kernel?.status === 'idle'")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")
        self.cells = self.page.locator(".jp-Notebook .jp-CodeCell")
        self.widget = self.page.locator(LIVE).last
        self.run(SETUP)

    def wait_until(self, condition):
        script = (
            f"() => {{ const panel = window.jupyterapp?.shell.currentWidget; return {condition} }}"
        )
        self.page.wait_for_function(script, timeout=PATIENCE * 1000, polling=50)

    def command(self, name, **arguments):
        script = "async ([name, given]) => { await jupyterapp.commands.execute(name, given) }"
        self.page.evaluate(script, [name, arguments])

    def on_notebook(self, script, value=None):
        """Run JavaScript that has the notebook's `view` and `model`, and `value`."""
        prelude = (
            "const view = jupyterapp.shell.currentWidget.content, model = view.model.sharedModel;"
        )
        return self.page.evaluate(f"(value) => {{ {prelude} {script} }}", value)

    def write(self, *cells):
        """Replace the notebook's cells."""
        script = """
            const old = model.cells.length;
            model.insertCells(old, value.map((source) => ({ cell_type: "code", source })));
            model.deleteCellRange(0, old);
        """
        self.on_notebook(script, list(cells))

    def start_cell(self, index):
        self.on_notebook("view.deselectAll(); view.activeCellIndex = value", index)
        # The command rejects when the cell fails, as most cells here are meant to.
        self.on_notebook("""
            window.finished = false;
            jupyterapp.commands.execute("notebook:run-cell").catch(() => 0)
                .then(() => { window.finished = true; });
        """)

    def run_cell(self, index):
        self.start_cell(index)
        self.wait_until("window.finished")

    def run(self, *cells):
        self.write(*cells)
        for index in range(len(cells)):
            self.run_cell(index)

    def text(self, index):
        return self.on_notebook("return model.cells[value].source", index)

    def edit(self, index, text):
        self.on_notebook(f"model.cells[{index}].source = value", text)

    def labels(self):
        return self.on_notebook("return model.cells.map((cell) => `In[${cell.execution_count}]`)")

    def explorer(self, *cells):
        """Run these cells, and give the last widget once it has its picture."""
        self.run(*cells)
        expect(self.widget.locator("svg .node").first).to_be_visible()
        return self.widget

    def expect_cursor(self, index, line):
        editor = "panel.content.activeCell.editor"
        self.wait_until(
            f"panel.content.activeCellIndex === {index} && {editor}?.hasFocus()"
            f" && {editor}.getCursorPosition().line === {line - 1}"
        )

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_until("panel.sessionContext.session.kernel.status === 'idle'")

    def save(self):
        self.command("docmanager:save")
        return nbformat.read(self.path, as_version=4)

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.wait_until(f"document.body.dataset.jpThemeName === 'JupyterLab {name}'")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
