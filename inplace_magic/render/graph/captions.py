"""What a box or a fold is called, in the user's words."""

import sys
from collections.abc import Sequence

from inplace_magic.render.graph.outline import Group, Outline, Span
from inplace_magic.report import Box, TensorInfo

SourceLine = tuple[str, int]  # a source's key, and a line in it

_SAMPLE = 200  # boxes read to name a fold
_LONGEST_PERIOD = 12
_LONGEST_CALL = 26
_WRITES = {"assign": "{name}[…] = …", ".data =": "{name}.data = …"}


def box_title(box: Box, longest: int = sys.maxsize) -> str:
    """Beyond `longest`, an op's name loses its last words. A variable's name never does."""
    if box.kind == "input":
        return box.variable or box.op
    if box.kind == "backward" or box.op.endswith("()"):
        called = box.op.removesuffix("()")
        if len(called) >= _LONGEST_CALL:
            called = short_name(called, 1)
        return f"{called}()"
    if not box.variable:
        return _first_words(box.op, longest)
    if box.op in _WRITES:
        return _WRITES[box.op].format(name=box.variable)
    if box.op.endswith("_"):
        return f"{box.variable}.{box.op}"
    return f"{box.variable} = {_first_words(box.op, longest - len(box.variable) - 3)}"


def _first_words(op: str, room: int) -> str:
    words = op.split("_")
    while len(op) > room and len(words) > 2:
        words.pop()
        op = "_".join(words) + "…"
    return op


def parameter_names(box: Box, outline: Outline) -> str:
    """`fc.weight, bias`: an owner is named once."""
    names, owner = [], None
    for parameter in box.parameters:
        name = _in_its_network(short_name(parameter), parameter, outline)
        own, _, last = name.rpartition(".")
        names.append(last if own == owner else name)
        owner = own
    return ", ".join(names)


def _in_its_network(short: str, dotted: str, outline: Outline) -> str:
    """Two networks often give their layers the same names."""
    network, _, rest = dotted.partition(".")
    if len(outline.networks) < 2 or short == dotted:
        return short
    if short == rest:
        return dotted
    return f"{network}…{short}"


def whereabouts(box: Box) -> str:
    """Which of many like layers, or which pass of a loop, a box is in."""
    parts = box.module.split(".")
    numbers = [index for index, part in enumerate(parts) if part.isdigit()]
    if numbers and not (box.parameters and len(parts) < 3):  # or their names have told it
        return f"in {short_name(box.module, len(parts) - numbers[0])}"
    if box.iteration:
        return f"iteration {iteration(box)}"
    return ""


def iteration(box: Box) -> str:
    """Outermost loop first."""
    return " / ".join(f"{number:,}" for number in box.iteration)


def shape(tensor: TensorInfo | None) -> str:
    if tensor is None:
        return ""
    return "×".join(map(str, tensor.shape)) or "scalar"


def short_name(dotted: str, parts: int = 2) -> str:
    """The end of a dotted path, long enough to start with a word: `h.3`, and not `3`."""
    names = dotted.split(".")
    while parts < len(names) and names[-parts].isdigit():
        parts += 1
    return ".".join(names[-parts:])


def stack_of(box: Box) -> tuple[SourceLine, ...]:
    """The lines that were running, outermost first, ending with the box's own."""
    if box.source is None or box.line is None or box.callers[-1:] == ((box.source, box.line),):
        return box.callers
    return (*box.callers, (box.source, box.line))


def fold_title(outline: Outline, span: Span) -> str:
    group, parts = outline.locate(span)
    if group.kind == "loop":
        first, last = (_module_of(outline, part) for part in (parts[0], parts[-1]))
        if first and last and first != last:  # a loop over layers
            return _layer_range(first, last)
        return f"{len(parts):,} × {_line_range(outline, parts[0])}"
    if group.kind != "root" and len(parts) == len(outline.children(group)):
        return _name(outline, group, 2)
    named = [part for part in parts if outline.boxes[part.end - 1].kind != "input"] or parts
    if repetition := _repetition(outline, named):
        return repetition
    if len(named) > 2:
        return f"{_name(outline, named[0], 1)} … {_name(outline, named[-1], 1)}"
    return ", ".join(_name(outline, part, 1) for part in named)


def fold_home(outline: Outline, span: Span) -> str:
    """The module of which the fold is a part, where its title does not tell."""
    group, parts = outline.locate(span)
    if group.kind == "loop" or len(parts) == len(outline.children(group)):
        return ""
    return short_name(".".join(outline.paths[group.start][: group.modules]))


def fold_facts(outline: Outline, span: Span) -> list[tuple[str, str]]:
    group, parts = outline.locate(span)
    facts = [("Module", ".".join(outline.paths[group.start][: group.modules]))]
    if group.kind == "loop":
        first, last = (outline.passes[part.start][group.loops] for part in (parts[0], parts[-1]))
        facts.append(("Iterations", f"{first:,} to {last:,}"))
    return facts


def body_lines(outline: Outline, span: Span) -> list[SourceLine]:
    """The lines of the outermost function in which the span's boxes differ."""
    boxes = outline.boxes[span[0] : min(span[1], span[0] + _SAMPLE)]
    stacks = [stack for box in boxes if box.kind != "input" and (stack := stack_of(box))]
    lines: list[SourceLine] = []
    for level in zip(*stacks, strict=False):
        lines = list(dict.fromkeys(level))
        if len(lines) > 1:
            break
    return lines


def _name(outline: Outline, group: Group, parts: int) -> str:
    if group.kind == "module":
        return short_name(".".join(outline.paths[group.start][: group.modules]), parts)
    if group.kind == "loop" and group.end - group.start > 1:
        return f"loop at {_line_range(outline, group)}"
    if group.kind == "pass":
        number = outline.passes[group.start][group.loops - 1]
        return f"iteration {number:,} of {_line_range(outline, group)}"
    return outline.boxes[group.start].op


def _layer_range(first: str, last: str) -> str:
    owner, _, number = last.rpartition(".")
    if number.isdigit() and owner == first.rpartition(".")[0]:
        return f"{short_name(first, 3)}–{number}"
    return f"{short_name(first, 1)} … {short_name(last, 1)}"


def _module_of(outline: Outline, group: Group) -> str:
    """The innermost module that holds the whole group."""
    inner, _ = outline.locate((group.start, group.end))
    return ".".join(outline.paths[inner.start][: inner.modules])


def _line_range(outline: Outline, group: Group) -> str:
    lines = body_lines(outline, (group.start, group.end))
    numbers = sorted(number for source, number in lines if source == lines[0][0])
    if not numbers:
        return "a loop"
    if len(numbers) == 1:
        return f"line {numbers[0]}"
    return f"lines {numbers[0]}–{numbers[-1]}"


def _repetition(outline: Outline, parts: Sequence[Group]) -> str:
    """Outside a check no loop was recorded, but the ops still repeat."""
    if any(part.kind != "box" for part in parts):
        return ""
    ops = [outline.boxes[part.start].op for part in parts]
    for period in range(1, min(_LONGEST_PERIOD, len(ops) // 3) + 1):
        if ops[period:] == ops[:-period]:
            return f"{len(ops) // period:,} × {', '.join(ops[:period])}"
    return ""
