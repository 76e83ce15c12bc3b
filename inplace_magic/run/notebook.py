"""A notebook file of any format version: runs its cells in this process, and edits its JSON."""

import asyncio
import contextvars
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.interactiveshell import InteractiveShell
from nbformat import NotebookNode
from traitlets.config import Config

from inplace_magic.errors import BadFile
from inplace_magic.render.diff import apply_edits
from inplace_magic.report import Edit, Source
from inplace_magic.run import terminal
from inplace_magic.run.program import Failure, IsExplained
from inplace_magic.run.tracebacks import ShortTracebacks
from inplace_magic.source import cells

_CELL_TYPES = ("code", "markdown", "raw", "heading", "html", "plaintext")
# Magics of Jupyter's kernel that only talk to a screen.
_FOR_THE_FRONT_END = ("clear", "cls", "autosave", "less", "more", "man", "connect_info")


class BatchShell(InteractiveShell):
    """A shell with no screen and no prompt."""

    is_checked = True  # tells the magic not to suggest a check

    def enable_gui(self, gui: object = None) -> None:
        """`%matplotlib inline` asks for an event loop, which nothing here needs."""

    def init_magics(self) -> None:
        super().init_magics()  # type: ignore[no-untyped-call]
        for name in _FOR_THE_FRONT_END:
            self.register_magic_function(lambda line: None, magic_name=name)

    def should_run_async(self, *args: Any, **kwargs: Any) -> bool:
        """As in Jupyter, each cell runs in an event loop. One inside `%%capture` has it already."""
        return asyncio._get_running_loop() is None

    def ask_exit(self) -> None:
        raise SystemExit

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        terminal.write(self.InteractiveTB.stb2text(stb), sys.stderr)


class Notebook:
    """A notebook file, with the shell that will run its code cells."""

    def __init__(self, name: str, content: bytes, arguments: Sequence[str]) -> None:
        self._name, self._arguments = name, arguments
        self._code_cells = code_cells(name, content)
        self._path = Path(name).absolute()
        self.cells: dict[str, int] = {}
        self.boundary = InteractiveShell.run_code.__code__
        config = Config(HistoryManager={"enabled": False})
        self._shell: Any = BatchShell.instance(config=config, colors="nocolor")
        self.namespace: dict[str, Any] = self._shell.user_ns

    def run(self, is_explained: IsExplained) -> Failure | None:
        """In the notebook's folder, as Jupyter does, and up to the first cell that fails."""
        ShortTracebacks(self._shell, is_explained, "library frames are left out")
        self._shell.loop_runner = _runner_with_one_context()
        os.chdir(self._path.parent)
        os.environ.setdefault("MPLBACKEND", "agg")  # or `plt.show()` would wait on a window
        sys.argv = [self._name, *self._arguments]
        if not sys.flags.safe_path:
            del sys.path[:1]  # the folder of our own command
        sys.path.insert(0, "")
        runnable = [(at, cell) for at, cell in enumerate(self._code_cells) if _is_runnable(cell)]
        for count, (index, cell) in enumerate(runnable, 1):
            if sys.stderr.isatty():
                terminal.say(f"cell {count} of {len(runnable)}")
            error = self._run_cell(index, cell)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                return Failure.of(error)
            if error and "raises-exception" not in cell.metadata.get("tags", ()):
                terminal.say(f"{self._name} stopped at code cell {count} of {len(runnable)}")
                return Failure.of(error)
        return None

    def _run_cell(self, index: int, cell: NotebookNode) -> BaseException | None:
        self.cells[f"In[{self._shell.execution_count}]"] = index
        cells.register(self._shell).announce(cell.source, cell.get("id"))
        result = self._shell.run_cell(cell.source, store_history=True, cell_id=cell.get("id"))
        terminal.flush(sys.stdout)
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error


def _runner_with_one_context() -> Callable[[Coroutine[Any, Any, Any]], Any]:
    """IPython's own gives each cell a new context, and so loses what `np.seterr` has set."""
    loop, context = asyncio.new_event_loop(), contextvars.copy_context()
    return lambda cell: loop.run_until_complete(loop.create_task(cell, context=context))


def _is_runnable(cell: NotebookNode) -> bool:
    return bool(cell.source.strip()) and "skip-execution" not in cell.metadata.get("tags", ())


def code_cells(name: str, content: bytes) -> list[NotebookNode]:
    """Raises `BadFile`. The schema is not enforced: Colab and other editors depart from it."""
    data = _json(name, content)
    try:
        with warnings.catch_warnings(action="ignore"):
            notebook = nbformat.convert(nbformat.reader.reads(json.dumps(_essentials(data))), 4)
        language = _language(data["metadata"])
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        if not all(isinstance(cell.source, str) for cell in cells):
            raise TypeError("a cell's source is not text")
    except nbformat.NBFormatError:
        raise BadFile(
            f"cannot run {name}: nbformat {data['nbformat']!r} is not supported"
        ) from None
    except Exception as error:  # nbformat's converters fail in many ways on a wrong shape
        cause = str(error)[:100]
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        raise BadFile(f"cannot run {name}: the notebook is damaged ({cause})") from None
    if "python" not in language.lower():
        raise BadFile(f"cannot run {name}: its language is {language}, not Python")
    return cells


def edit_notebook(
    content: bytes, index: int, source: Source, edits: Sequence[Edit]
) -> bytes | None:
    """The file with this code cell edited. None if it has changed, or is not UTF-8."""
    try:
        text, data = content.decode(), json.loads(content)
        cell = [cell for cell in _cells(data) if cell["cell_type"] == "code"][index]
    except (ValueError, LookupError):
        return None
    key = "input" if "input" in cell else "source"  # `input` before nbformat 4
    old = "".join(cell.get(key, ""))
    if old.rstrip() != source.text.rstrip():
        return None
    new = apply_edits(old, edits)
    cell[key] = new if isinstance(cell[key], str) else new.splitlines(keepends=True)
    return _dump_like(text, data).encode(errors="backslashreplace")


def _dump_like(original: str, data: object) -> str:
    """In the original's layout, so that a patch holds only the edited lines."""
    newline, indent = "\n", None
    before, _, inside = original.partition("{")
    if layout := re.match(r"(\r?\n)([ \t]*)", inside):
        newline, indent = layout.groups()
    escaped = original.isascii() and "\\u" in original
    dumped = json.dumps(data, indent=indent, ensure_ascii=escaped).replace("\n", newline)
    return before + dumped + original[len(original.rstrip()) :]


def _json(name: str, content: bytes) -> dict[str, Any]:
    if not content.strip():
        raise BadFile(f"cannot run {name}: the file is empty")
    try:
        data = json.loads(content)
    except UnicodeError:
        raise BadFile(f"cannot run {name}: its text is not UTF-8, as a notebook's is") from None
    except (ValueError, RecursionError) as error:
        raise BadFile(f"cannot run {name}: it is not valid JSON ({error})") from None
    if not isinstance(data, dict) or not {"cells", "worksheets"} & data.keys():
        raise BadFile(f"cannot run {name}: it is JSON, but not a notebook")
    return data


def _essentials(data: dict[str, Any]) -> dict[str, Any]:
    """Stored outputs play no part in a run, so damage there must not stop one."""
    data.setdefault("nbformat", 3 if "worksheets" in data else 4)
    data["metadata"] = data.get("metadata") or {}
    for cell in _cells(data):
        if cell["cell_type"] not in _CELL_TYPES:  # skipping it could make a faulty run look clean
            raise ValueError(f"a cell has the unknown type {cell['cell_type']!r}")
        metadata = cell.get("metadata") if cell["cell_type"] == "code" else None
        cell.update(outputs=[], metadata={"tags": list((metadata or {}).get("tags") or ())})
    return data


def _cells(data: dict[str, Any]) -> list[dict[str, Any]]:
    return [cell for sheet in data.get("worksheets", [data]) for cell in sheet["cells"]]


def _language(metadata: Mapping[str, Any]) -> str:
    kernel, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
    return str(kernel.get("language") or info.get("name") or "python")
