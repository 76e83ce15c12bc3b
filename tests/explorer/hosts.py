"""A page like the one in which VS Code or Colab shows a cell's output, with a real kernel.

The widget is loaded by VS Code's own widget manager. For Colab, whose manager is not on npm,
that manager's CSS is replaced by the CSS that Colab's imports.
"""

import importlib.resources
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

PACKAGES = {
    "vscode": "@vscode/jupyter-ipywidgets8@1.0.9",
    "controls": "@jupyter-widgets/controls@4.0.0-alpha.3",
}


def fetch_packages(folder):
    """Without their dependencies, which the bundle has in it."""
    if shutil.which("npm") is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the tests of VS Code and Colab need `npm` on the path")
    for name, package in PACKAGES.items():
        command = ["npm", "pack", "--json", package]
        packed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE)
        with tarfile.open(folder / json.loads(packed.stdout)[0]["filename"]) as archive:
            archive.extractall(folder / name, filter="data")
    shutil.copy(Path(__file__).with_name("host.html"), folder)
    module = importlib.resources.files("anywidget") / "nbextension" / "index.js"
    (folder / "anywidget.js").write_bytes(module.read_bytes())


class Host:
    """A frame over a JupyterLab tab, of which it uses only the connection to the kernel."""

    def __init__(self, lab, folder, name, theme):
        self.page = lab.page
        self.page.route(
            "**/host/**",
            lambda route: route.fulfill(path=folder / route.request.url.partition("/host/")[2]),
        )
        self._element = self.page.evaluate_handle("""() => new Promise((resolve) => {
            const frame = document.createElement("iframe");
            frame.style = "position: fixed; inset: 0; width: 100%; height: 100%; z-index: 9999";
            frame.src = "/host/host.html";
            frame.onload = () => resolve(frame);
            document.body.append(frame);
        })""").as_element()
        self.frame = self._element.content_frame()
        self.frame.evaluate("([name, theme]) => start(name, theme)", [name, theme])

    def run(self, cell):
        """Show the cell's HTML and widgets in place of the last one's. Gives its number."""
        return self.frame.evaluate("(cell) => run(cell)", cell)

    def clicked_links(self):
        return self.frame.evaluate("Promise.all(clickedLinks)")

    def close(self):
        self.frame.evaluate("kernel.dispose()")
        self._element.evaluate("(frame) => frame.remove()")
        self.page.unroute("**/host/**")
