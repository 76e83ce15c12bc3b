"""Runs Graphviz in a child process, where a stall or a crash cannot take the kernel with it."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inplace_magic.render.graph.dot import POINTS

Point = tuple[float, float]

TIME_LIMIT = 10.0  # seconds


class LayoutError(Exception):
    """There is no picture. The message tells the user why."""


@dataclass(slots=True)
class Layout:
    """Where Graphviz put a view's nodes and edges, in pixels from the top left."""

    width: float
    height: float
    centres: dict[int, Point] = field(default_factory=dict)
    splines: dict[tuple[int, int], list[Point]] = field(default_factory=dict)


def lay_out(sources: Sequence[str]) -> list[Layout]:
    """Lay out several graphs in one process, since starting it costs more than most layouts."""
    text = "\n\n".join(source.strip() for source in sources)
    reasons = []
    for name, command in _engines():
        try:
            return _parse(_run(command, text), len(sources))
        except subprocess.TimeoutExpired:
            raise LayoutError(f"Graphviz took more than {TIME_LIMIT:g} seconds") from None
        except (OSError, ValueError, IndexError) as error:
            reasons.append(f"{name} failed ({error})")
    if len(reasons) == 1:
        reasons.append("there is no `dot` on the path")
    raise LayoutError(", and ".join(reasons))


def _engines() -> list[tuple[str, list[str]]]:
    # -P keeps this folder off the child's path, where its modules would shadow others.
    child = [sys.executable or "python", "-P", str(Path(__file__).with_name("layout_child.py"))]
    engines = [("pygraphviz", child)]
    if dot := shutil.which("dot"):
        engines.append(("`dot`", [dot, "-Tplain"]))
    return engines


def _run(command: list[str], text: str) -> str:
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=TIME_LIMIT)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        if said:
            raise OSError(said[-1])
        raise OSError(f"exit status {done.returncode}")
    return done.stdout.decode()


def _parse(plain: str, expected: int) -> list[Layout]:
    layouts: list[Layout] = []
    for kind, *words in filter(None, map(str.split, plain.replace("\\\n", "").splitlines())):
        if kind == "graph":
            layouts.append(Layout(float(words[1]) * POINTS, float(words[2]) * POINTS))
        elif kind == "node":
            (layouts[-1].centres[int(words[0])],) = _points(words[1:3], layouts[-1])
        elif kind == "edge":
            spline = _points(words[3 : 3 + 2 * int(words[2])], layouts[-1])
            layouts[-1].splines[int(words[0]), int(words[1])] = spline
    if len(layouts) != expected:
        raise ValueError("it gave no layout")
    return layouts


def _points(numbers: Sequence[str], layout: Layout) -> list[Point]:
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    return [(float(x) * POINTS, layout.height - float(y) * POINTS) for x, y in pairs]
