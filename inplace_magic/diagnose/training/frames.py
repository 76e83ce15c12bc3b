"""Where two calls part ways. A depth is an index into a call's `source_frames`."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from inplace_magic.code import flow, syntax
from inplace_magic.diagnose.places import is_same
from inplace_magic.trace import Iteration, TorchCall


def fork(first: TorchCall, second: TorchCall) -> int | None:
    """The outermost frame in which they are at other expressions, or in other iterations."""
    depths = [parting(first, second)]
    if loop := differing_loop(first, second):
        depths.append(depth_of(second, loop))
    return min((depth for depth in depths if depth is not None), default=None)


def parting(first: TorchCall, second: TorchCall) -> int | None:
    """The outermost frame in which they are at other expressions."""
    pairs = zip(first.source_frames, second.source_frames, strict=False)
    for depth, (one, other) in enumerate(pairs):
        if not is_same(one, other):
            return depth
    return None


def functions_below(calls: Iterable[TorchCall], depth: int) -> list[syntax.Function]:
    """Those that these calls went through, below the frame at `depth`."""
    found: dict[syntax.Function, None] = {}
    for call in calls:
        for place in call.source_frames[depth + 1 :]:
            is_inner = place.function.endswith(">")  # a comprehension's or a lambda's frame
            if place.document and place.node and not is_inner:
                function = place.document.index.function_of(place.node)
                if isinstance(function, syntax.Function):
                    found[function] = None
    return list(found)


def is_same_code(first: TorchCall, second: TorchCall) -> bool:
    """Whether only torch's frames tell them apart, as for two calls of an L-BFGS closure."""
    return first.op == second.op and _lines(first) == _lines(second)


def is_same_line(first: TorchCall, second: TorchCall) -> bool:
    """Also for `total += x`, which is another op while `total` is still a number."""
    if first.site == second.site:
        return True
    return isinstance(first.node, ast.AugAssign) and _lines(first) == _lines(second)


def _lines(call: TorchCall) -> list[tuple[int, ast.AST | None]]:
    return [(each.line, each.node) for each in call.source_frames]


def differing_loop(first: TorchCall, second: TorchCall) -> Iteration | None:
    """The second call's iteration of the outermost loop in which the first has another."""
    numbers = {each.loop: each.number for each in first.iterations}
    for each in second.iterations:
        if numbers.get(each.loop, each.number) != each.number:
            return each
    return None


def depth_of(call: TorchCall, loop: Iteration) -> int:
    """The frame that runs this loop."""
    return call.source_frames.index(call.stack[loop.depth])


def loop_statement(call: TorchCall, loop: Iteration) -> ast.For | ast.While | None:
    """The loop in the source. None where the source and the run disagree on the loops."""
    place = call.stack[loop.depth]
    if place.document is None or place.node is None:
        return None
    running = [each for each in call.iterations if each.depth == loop.depth]
    around = flow.loops_around(place.document, place.node)[::-1]
    statements = [each for each in around if isinstance(each, ast.For | ast.While)]
    if len(statements) != len(running):
        return None
    return statements[running.index(loop)]


def innermost_own(call: TorchCall) -> int | None:
    """The innermost frame of the user's own code."""
    if call.user_place is None:
        return None
    return call.source_frames.index(call.user_place)


def statement_at(call: TorchCall | None, depth: int) -> ast.stmt | None:
    if call is None or depth >= len(call.source_frames):
        return None
    return call.source_frames[depth].statement
