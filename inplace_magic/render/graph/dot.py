"""A view as DOT."""

from __future__ import annotations

import graphviz

from inplace_magic.render.graph.view import ROW_GAP, Node, View

POINTS = 72  # to the inch, which is Graphviz's unit

_FILLS = {"saved": "#fdeceb", "write": "#e5f1fd", "folded": "#f1f3f4"}


def layout_dot(view: View) -> str:
    """Only sizes and edges: the text is drawn later, so Graphviz needs no font and sees no code."""
    graph = _digraph()
    graph.attr("node", fixedsize="true", label="")
    graph.attr("edge", arrowhead="none")
    for index, node in enumerate(view.nodes):
        width, height = (f"{length / POINTS:.3f}" for length in node.size)
        graph.node(str(index), width=width, height=height)
    # A write is drawn close below what it spoiled, also when it has no edge of its own, as an
    # optimizer step has none. These ties are laid out and then not drawn.
    ties = {(arrow.saved, arrow.write) for arrow in view.arrows}
    weights = dict.fromkeys(ties, 1) | dict.fromkeys(view.edges, 2)
    weights |= dict.fromkeys(ties.intersection(view.edges), 3)
    for (tail, head), weight in sorted(weights.items()):
        graph.edge(str(tail), str(head), weight=str(weight))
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
