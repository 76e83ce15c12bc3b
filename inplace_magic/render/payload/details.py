"""What the front end knows of each box and each source, and the entries of its search."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from pygments.lexers.python import PythonLexer
from pygments.token import Token, _TokenType, is_token_subtype

from inplace_magic.quantities import format_bytes
from inplace_magic.render.excerpts import ClassSpan, classes_in
from inplace_magic.render.graph import captions
from inplace_magic.render.graph.memory import own_bytes
from inplace_magic.render.graph.outline import Outline
from inplace_magic.render.graph.view import Node, Viewer
from inplace_magic.render.payload.findings import Payload, Places
from inplace_magic.report import Box, SavedTensor, Source
from inplace_magic.source.lookup import split_lines

_MOST_SAVED = 20  # rows; a call such as `stack` can save thousands of tensors

Pieces = list[list[str]]  # of one line: each a style, and the text

_LONGEST_HIGHLIGHTED = 150_000  # characters; Pygments needs about half a second for these
_STYLES = (
    (Token.Keyword, "keyword"),
    (Token.Operator.Word, "keyword"),
    (Token.Comment, "comment"),
    (Token.String, "string"),
    (Token.Number, "number"),
    (Token.Name.Function, "name"),
    (Token.Name.Class, "name"),
)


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
    no_node = "none in this graph" if box.kind == "write" else ""
    facts = [("Autograd node", box.node or no_node), ("Shape", captions.shape(box.tensor))]
    if box.tensor:
        facts += [("dtype", box.tensor.dtype), ("Device", box.tensor.device)]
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


def listed_lines(source: Source, shown: Collection[int] | None) -> list[Pieces | None]:
    """None stands for a line that is left out. `shown` has the others' numbers, if not all."""
    listed: list[Pieces | None] = []
    lines = enumerate(highlighted(source.text), 1)
    for are_shown, pairs in itertools.groupby(lines, lambda x: shown is None or x[0] in shown):
        run = [line for _, line in pairs]
        if are_shown or not any(run):
            listed += run
        else:
            listed += [None] * len(run)
    if source.excerpt:
        return [line or None for line in listed]
    return listed


def checksum(text: str) -> int:
    """As in `web/listings.js`. It is too short to tell anything of the lines that are left out."""
    lines = "\n".join(split_lines(text.rstrip()))
    return int.from_bytes(lines.encode("utf-32-be", "surrogatepass")) % 65521


def highlighted(text: str) -> list[Pieces]:
    plain = split_lines(text)
    if len(plain) > 1 and not plain[-1]:
        plain.pop()
    if len(text) > _LONGEST_HIGHLIGHTED:
        return [[["", line]] if line else [] for line in plain]
    lines: list[Pieces] = [[]]
    # The unprocessed tokens, since get_tokens strips blank lines and so moves the others.
    tokens = PythonLexer().get_tokens_unprocessed("\n".join(plain) + "\n")
    for style, alike in itertools.groupby(tokens, lambda token: _style(token[1])):
        for index, piece in enumerate("".join(value for *_, value in alike).split("\n")):
            if index:
                lines.append([])
            if piece:
                lines[-1].append([style, piece])
    return lines[:-1]


def _style(token: _TokenType) -> str:
    return next((style for family, style in _STYLES if is_token_subtype(token, family)), "")


def search_index(viewer: Viewer, places: Places) -> list[Payload]:
    """One entry for all the boxes that read alike, so a long loop adds nothing to its size."""
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for at, box in enumerate(viewer.outline.boxes):
        alike[box.op, box.variable, box.module, box.parameters, box.source, box.line].append(at)
    classes_of = functools.cache(lambda key: classes_in(places.sources[key]))
    entries = []
    for positions in alike.values():
        on_path = next((at for at in positions if at in viewer.foldings["path"]), None)
        box = viewer.outline.boxes[positions[0]]
        entries.append(
            {
                "title": captions.box_title(box),
                "module": box.module,
                "classes": _classes_around(box, classes_of),
                "hidden": " ".join([*box.parameters, box.node or ""]),
                "place": places.place(box.source, box.line),
                "position": positions[0] if on_path is None else on_path,
                "onPath": on_path is not None,
                "count": len(positions),
            }
        )
    return entries


def _classes_around(box: Box, classes_of: Callable[[str], Iterable[ClassSpan]]) -> list[str]:
    """The class that each line of its stack is written in, innermost first."""
    names = []
    for key, line in reversed(captions.stack_of(box)):
        around = [name for name, first, last in classes_of(key) if first <= line <= last]
        names += around[-1:]
    return [name for name in dict.fromkeys(names) if name]
