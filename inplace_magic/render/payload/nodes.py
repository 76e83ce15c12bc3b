"""What the front end knows of a box or a fold: its lines, and the details shown on selection."""

from __future__ import annotations

from collections import defaultdict

from inplace_magic.quantities import format_bytes
from inplace_magic.render.graph import captions
from inplace_magic.render.graph.outline import Outline
from inplace_magic.render.graph.view import Node, Viewer
from inplace_magic.render.payload.places import Payload, Places
from inplace_magic.report import Box, SavedTensor

_MOST_SAVED = 20  # rows; a call such as `stack` can save thousands of tensors


def node_data(node: Node, outline: Outline, places: Places) -> Payload:
    box, kept = node.box, node.contents.kept_bytes
    facts = _facts(box) if box else captions.fold_facts(outline, node.span)
    facts.append(("Keeps for backward", format_bytes(kept) if kept else ""))
    lines = captions.stack_of(box)[-1:] if box else captions.body_lines(outline, node.span)
    return {
        "span": node.span,
        "folded": box is None,
        "title": captions.box_title(box) if box else f"{node.title} · {node.aside}",
        "place": next(iter(places.places(lines)), None),
        "lines": places.places(sorted(node.contents.lines)),
        "callers": places.places(captions.stack_of(box)[:-1]) if box else [],
        "steps": [mark.number for mark in node.marks if mark.number],
        "facts": [fact for fact in facts if fact[1]],
        "saved": [_saved(saved) for saved in box.saved[:_MOST_SAVED]] if box else [],
    }


def search_index(viewer: Viewer, places: Places) -> list[Payload]:
    """One entry for all the boxes that read alike, so a long loop adds nothing to its size."""
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for at, box in enumerate(viewer.outline.boxes):
        alike[box.op, box.variable, box.module, box.parameters, box.source, box.line].append(at)
    entries = []
    for positions in alike.values():
        on_path = next((at for at in positions if at in viewer.foldings["path"]), None)
        box = captions.as_named(viewer.outline, positions[0])
        entries.append(
            {
                "title": captions.box_title(box),
                "module": box.module,
                "hidden": " ".join([*box.parameters, box.node or ""]),
                "place": places.place(box.source, box.line),
                "position": positions[0] if on_path is None else on_path,
                "onPath": on_path is not None,
                "count": len(positions),
            }
        )
    return entries


def _facts(box: Box) -> list[tuple[str, str]]:
    tensor = box.tensor
    return [
        ("Autograd node", box.node or ("none in this graph" if box.kind == "write" else "")),
        ("Shape", captions.shape(tensor)),
        ("dtype", tensor.dtype if tensor else ""),
        ("Device", tensor.device if tensor else ""),
        ("Module", box.module),
        ("Parameters", ", ".join(box.parameters)),
        ("Loop pass", " / ".join(f"{number:,}" for number in box.iteration)),
    ]


def _saved(saved: SavedTensor) -> Payload:
    size = format_bytes(saved.storage_bytes) if saved.storage_bytes else ""
    about = [str(saved.tensor or ""), size, "parameter" if saved.parameter else ""]
    return {"name": saved.name, "about": ", ".join(filter(None, about)), "state": saved.state}
