"""What the front end knows of a box or a fold: its lines, and the details shown on selection."""

from __future__ import annotations

from inplace_magic.quantities import format_bytes
from inplace_magic.render.graph import captions
from inplace_magic.render.graph.memory import own_bytes
from inplace_magic.render.graph.outline import Outline
from inplace_magic.render.graph.view import Node
from inplace_magic.render.payload.places import Payload, Places
from inplace_magic.report import Box, SavedTensor

_MOST_SAVED = 20  # rows; a call such as `stack` can save thousands of tensors


def node_data(node: Node, outline: Outline, places: Places) -> Payload:
    box = node.box
    if box is None:
        title = f"{node.title} · {node.aside}"
        facts = captions.fold_facts(outline, node.span)
        lines, callers = captions.body_lines(outline, node.span), []
        saved = []
    else:
        title = captions.box_title(box)
        facts = _facts(box)
        stack = list(captions.stack_of(box))
        lines, callers = stack[-1:], stack[:-1]
        saved = [_saved(each) for each in box.saved[:_MOST_SAVED]]
    if node.contents.kept_bytes:
        facts.append(("Keeps for backward", format_bytes(node.contents.kept_bytes)))
    return {
        "span": node.span,
        "folded": box is None,
        "isCutOff": "cut-off" in node.classes,
        "title": title,
        "place": next(iter(places.places(lines)), None),
        "lines": places.places(sorted(node.contents.lines)),
        "callers": places.places(callers),
        "steps": [mark.number for mark in node.marks if mark.number],
        "findings": list(dict.fromkeys(mark.finding for mark in node.marks)),
        "facts": [(name, text) for name, text in facts if text],
        "saved": saved,
    }


def _facts(box: Box) -> list[tuple[str, str]]:
    facts = []
    if box.node:
        facts.append(("Autograd node", box.node))
    elif box.kind == "write":
        facts.append(("Autograd node", "none in this graph"))
    if tensor := box.tensor:
        facts.append(("Shape", captions.shape(tensor)))
        facts.append(("dtype", tensor.dtype))
        facts.append(("Device", tensor.device))
    facts.append(("Module", box.module))
    facts.append(("Parameters", ", ".join(box.parameters)))
    facts.append(("Iteration", captions.iteration(box)))
    return facts


def _saved(saved: SavedTensor) -> Payload:
    about = []
    if saved.tensor:
        about.append(str(saved.tensor))
    if own_bytes(saved) < saved.storage_bytes:
        sizes = map(format_bytes, (own_bytes(saved), saved.storage_bytes))
        about.append("{} of a storage of {}".format(*sizes))
    elif saved.storage_bytes:
        about.append(format_bytes(saved.storage_bytes))
    if saved.parameter:
        about.append("parameter")
    return {"name": saved.name, "about": ", ".join(about), "state": saved.state}
