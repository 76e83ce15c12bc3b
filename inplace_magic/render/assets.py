"""The templates, styles and scripts in `web/`."""

import functools
import graphlib
import re
from pathlib import Path

import jinja2

from inplace_magic.search import reachable

_WEB = Path(__file__).with_name("web")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_COLOUR = re.compile(r"(--im-[\w-]+): (#\w+)")

template = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_WEB),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
).get_template


@functools.cache
def style() -> str:
    return "\n".join(_read(name) for name in ("theme.css", "explorer.css", "graph.css"))


@functools.cache
def picture_style() -> str:
    """The graph's rules in the light theme's own colours: few SVG viewers know CSS variables."""
    return _picture_rules(dict(reversed(_COLOUR.findall(_read("theme.css")))))


@functools.cache
def dark_picture_style() -> str:
    """For an image, in which the query follows the `color-scheme` of the element that shows it."""
    rules = _picture_rules(dict(_COLOUR.findall(_read("theme.css"))))
    return f" @media (prefers-color-scheme: dark) {{ {rules} }}"


@functools.cache
def script(entry: str) -> str:
    """An ES module and those that it imports, as one.

    anywidget and a self-contained page each take a single module. Joining ours needs no build
    step, as long as they import only by name and no two declare the same name.
    """
    imports = {path.name: _IMPORT.findall(_read(path.name)) for path in _WEB.glob("*.js")}
    needed = {name: imports[name] for name in reachable([entry], imports.__getitem__)}
    order = graphlib.TopologicalSorter(needed).static_order()
    return "\n".join(_IMPORT.sub("", _read(name)) for name in order)


def _picture_rules(colours: dict[str, str]) -> str:
    rules = re.sub(r"/\*.*?\*/", "", _read("graph.css"), flags=re.DOTALL)
    return " ".join(re.sub(r"var\((--im-[\w-]+)\)", lambda name: colours[name[1]], rules).split())


def _read(name: str) -> str:
    return (_WEB / name).read_text(encoding="utf-8")
