"""The frames of a call: which one the reader knows it by, and where two calls part ways.

A depth is an index into a call's `source_frames`.
"""

import ast
from collections.abc import Iterable

from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document, Place
from inplace_magic.trace import Iteration, TorchCall

BACKWARDS = ("backward", "manual_backward")


def shown_place(call: TorchCall) -> Place | None:
    """The innermost line outside torch, or the user's own call of a wrapped step or backward.

    A line like `trainer.fit()` is neither, so there the library's line stands.
    """
    place, own = call.place, call.user_place
    if own is None or place is None or own is place:
        return place
    if call.op == "backward" and syntax.called(own.node) in BACKWARDS:
        return own
    is_in_optimizer = any(depth > call.stack.index(own) for depth in call.depths_of("optimizer"))
    if is_in_optimizer and syntax.called(own.node) == "step":
        return own
    return place


def pass_place(forward: TorchCall, backward: TorchCall) -> Place | None:
    """The user's line at which an op's stack parts from a backward's: the call of its pass."""
    depth = parting(forward, backward)
    if depth is None:
        depth = len(backward.source_frames)
    return next((frame for frame in forward.source_frames[depth:] if frame.origin == "user"), None)


def is_same(one: Place, other: Place) -> bool:
    return (one.filename, one.line, one.node) == (other.filename, other.line, other.node)


def fork(first: TorchCall, second: TorchCall) -> int | None:
    """The outermost frame in which they are at other expressions, or in other iterations."""
    depths = [parting(first, second)]
    if iterations := second.differing_iterations(first):
        depths.append(depth_of(second, iterations[0]))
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
    return [(place.line, place.node) for place in call.source_frames]


def depth_of(call: TorchCall, loop: Iteration) -> int:
    """The frame that runs this loop."""
    return call.source_frames.index(call.stack[loop.depth])


def loop_statement(call: TorchCall, loop: Iteration) -> ast.For | ast.While | None:
    """The loop in the source. None where the source and the run disagree on the loops."""
    place = call.stack[loop.depth]
    if place.document is None or place.node is None:
        return None
    running = [iteration for iteration in call.iterations if iteration.depth == loop.depth]
    around = flow.loops_around(place.document, place.node)[::-1]
    statements = [each for each in around if isinstance(each, ast.For | ast.While)]
    if len(statements) != len(running):
        return None
    return statements[running.index(loop)]


def own_statements(call: TorchCall, start: int = 0) -> list[tuple[int, Document, ast.stmt]]:
    """What each of the user's frames was running, with its depth, from the one at `start` on."""
    found = []
    for depth, place in enumerate(call.source_frames[start:], start):
        if place.origin == "user" and place.document and place.statement:
            found.append((depth, place.document, place.statement))
    return found


def innermost_own(call: TorchCall) -> int | None:
    """The innermost frame of the user's own code."""
    if call.user_place is None:
        return None
    return call.source_frames.index(call.user_place)


def statement_at(call: TorchCall | None, depth: int) -> ast.stmt | None:
    if call is None or depth >= len(call.source_frames):
        return None
    return call.source_frames[depth].statement
