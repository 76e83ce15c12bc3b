"""Runs tutorial notebooks in a real kernel, and stores small outputs that read well anywhere."""

import argparse
import os
import re
import tempfile
from pathlib import Path

import nbclient
import nbconvert
import nbformat
from traitlets.config import Config

WIDGET = "application/vnd.jupyter.widget-view+json"
DIAGNOSIS = re.compile(r"^(error|warning|latent)\[[a-z-]+\]|^autograd-check:", re.MULTILINE)


class ClientWithCellIds(nbclient.NotebookClient):
    """Tells the kernel each cell's id, as JupyterLab does."""

    async def async_execute_cell(self, cell, *args, **kwargs):
        self.kc.session.metadata["cellId"] = cell.id
        return await super().async_execute_cell(cell, *args, **kwargs)


def execute(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        local = {}
        if os.name == "posix":
            local = {"transport": "ipc", "ip": f"{sockets}/kernel"}
        ClientWithCellIds(
            notebook,
            config=Config(KernelManager=local),  # over TCP, the kernel starts with a warning
            timeout=300,
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            resources={"metadata": {"path": path.parent}},
        ).execute()
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                _static(out) for out in cell.outputs if WIDGET not in out.get("data", ())
            ]
    return notebook


def _static(output: nbformat.NotebookNode) -> nbformat.NotebookNode:
    if output.output_type == "error":  # a traceback holds the paths of this machine
        output.traceback = [f"{output.ename}: {output.evalue}"]
    return output


def diagnoses(cell: nbformat.NotebookNode) -> list[str]:
    """What the check said about this cell, as plain text."""
    texts = [
        output.get("text") or output.get("data", {}).get("text/plain", "")
        for output in cell.get("outputs", ())
    ]
    return [text[found.start() :].rstrip() for text in texts if (found := DIAGNOSIS.search(text))]


def demonstrate(path: Path, page: Path) -> None:
    print(f"Running {path} ...", flush=True)
    notebook = execute(path)
    for cell in notebook.cells:
        for heading in re.findall(r"^## (\d.*)", cell.source, re.MULTILINE):
            print(f"\n{heading}\n{'=' * len(heading)}")
        for text in diagnoses(cell):
            if text.startswith("autograd-check"):
                text = f"\nRepaired: {text}"
            print(text)
    html, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(html, encoding="utf-8")
    print(f"\nThe notebook with its graphs: {page.resolve()}\nTo run it live: make lab")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--demo", type=Path, metavar="PAGE", help="print and export, do not store")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        if arguments.demo:
            demonstrate(path, arguments.demo)
        else:
            nbformat.write(execute(path), path)
            print(f"{path}: {path.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
