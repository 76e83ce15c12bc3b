"""Runs Graphviz in a child process, where a stall or a crash cannot take the kernel with it."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import graphviz

from inplace_magic.render.graph.view import ROW_GAP, Node, View

Point = tuple[float, float]

TIME_LIMIT = 10.0  # seconds

POINTS = 72  # to the inch, which is Graphviz's unit
_MARGIN = 22  # pixels
_MOST_PASSES = "5"  # for each node, to straighten edges. Many long ones make that the slowest part

# -P keeps this folder off the child's path, where its modules would shadow others.
_CHILD = [sys.executable or "python", "-P", str(Path(__file__).with_name("layout_child.py"))]
_ENGINES = {"pygraphviz": _CHILD, "a `dot` on the path": ["dot", "-Tplain"]}

_ARROW_TEXT = 72, 14  # its width and height, in pixels
_FILLS = {"saved": "#fdeceb", "write": "#e5f1fd", "folded": "#f1f3f4"}


class LayoutError(Exception):
    """There is no picture. The message tells the user why."""

    def __str__(self) -> str:
        return f"The graph is not drawn: {self.args[0]}."


@dataclass(slots=True)
class Layout:
    """Where Graphviz put a view's nodes and edges, in pixels from the top left.

    The text of each arrow is one more node, with an edge from what was spoiled and one to the
    write. As an edge's label it would double the rows, and make long edges far slower.
    """

    width: float
    height: float
    centres: dict[int, Point] = field(default_factory=dict)
    edges: dict[tuple[int, int], list[Point]] = field(default_factory=dict)  # as cubic splines


def lay_out(views: Sequence[View]) -> list[Layout]:
    """Lay out several views in one process, since starting it costs more than most layouts."""
    text = "\n\n".join(_layout_dot(view).strip() for view in views)
    reasons = []
    for name, command in _ENGINES.items():
        try:
            return _parse(_run(command, text), len(views))
        except subprocess.TimeoutExpired:
            raise LayoutError(f"Graphviz took more than {TIME_LIMIT:g} seconds") from None
        except (OSError, ValueError, IndexError) as error:
            reasons.append(f"{name} ({error})")
    raise LayoutError(f"it needs {' or '.join(reasons)}")


def _run(command: list[str], text: str) -> str:
    done = subprocess.run(command, input=text.encode(), capture_output=True, timeout=TIME_LIMIT)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(said or f"exit status {done.returncode}")
    return done.stdout.decode()


def _parse(plain: str, expected: int) -> list[Layout]:
    layouts: list[Layout] = []
    for kind, *words in filter(None, map(str.split, plain.replace("\\\n", "").splitlines())):
        if kind == "graph":
            width, height = (float(length) * POINTS + 2 * _MARGIN for length in words[1:3])
            layouts.append(Layout(width, height))
        elif kind == "node":
            (layouts[-1].centres[int(words[0])],) = _points(words[1:3], layouts[-1])
        elif kind == "edge":
            tail, head, count = map(int, words[:3])
            layouts[-1].edges[tail, head] = _points(words[3 : 3 + 2 * count], layouts[-1])
    if len(layouts) != expected:
        raise ValueError("it gave no layout")
    return layouts


def _points(numbers: Sequence[str], layout: Layout) -> list[Point]:
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    bottom = layout.height - _MARGIN
    return [(_MARGIN + float(x) * POINTS, bottom - float(y) * POINTS) for x, y in pairs]


def _layout_dot(view: View) -> str:
    """Only sizes and edges: the text is drawn later, so Graphviz needs no font and sees no code."""
    graph = _digraph()
    graph.attr(nslimit=_MOST_PASSES)
    graph.attr("node", fixedsize="true", label="")
    graph.attr("edge", arrowhead="none")
    sizes = [node.size for node in view.nodes] + [_ARROW_TEXT] * len(view.arrows)
    for index, size in enumerate(sizes):
        width, height = (f"{length / POINTS:.3f}" for length in size)
        graph.node(str(index), width=width, height=height)
    for tail, head in view.edges:
        graph.edge(str(tail), str(head), weight="2")
    # An arrow is laid out backwards, so that a write is drawn close below what it spoiled, also
    # when it has no edge of its own, as an optimizer step has none.
    for text, arrow in enumerate(view.arrows, len(view.nodes)):
        graph.edges([(str(arrow.saved), str(text)), (str(text), str(arrow.write))])
    return str(graph.source)


def export_dot(view: View) -> str:
    graph = _digraph()
    graph.attr("node", style="rounded,filled", fontname="Helvetica", fontsize="11")
    for index, node in enumerate(view.nodes):
        fill = next((_FILLS[name] for name in node.classes if name in _FILLS), "white")
        graph.node(str(index), _label(node), fillcolor=fill)
    graph.edges((str(tail), str(head)) for tail, head in view.edges)
    for arrow in view.arrows:
        ends = str(arrow.write), str(arrow.saved)
        graph.edge(*ends, xlabel=arrow.text, style="dashed", color="#b71c1c", constraint="false")
    return str(graph.source)


def _digraph() -> graphviz.Digraph:
    settings = {"newrank": "true", "ranksep": f"{ROW_GAP / POINTS:.2f}", "nodesep": "0.25"}
    return graphviz.Digraph(graph_attr=settings, node_attr={"shape": "box"})


def _label(node: Node) -> str:
    rows = [f"{node.title}  {node.aside}".strip(), *(text for _, text in node.rows)]
    # Graphviz reads HTML entities in plain labels too.
    escaped = (graphviz.escape(row.replace("&", "&amp;")) for row in rows)
    label: str = graphviz.nohtml(r"\n".join(escaped))  # a subclass, which str() would undo
    return label
