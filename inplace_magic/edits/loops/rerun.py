"""Run the forward again, so that the backward has a graph of its own.

Every backward then reaches the parameters that it reached before, so each step keeps its losses.
"""

import ast
import itertools
from dataclasses import replace

from inplace_magic.diagnose import frames
from inplace_magic.diagnose.backward_graph import BackwardGraph, Ops, Reuse
from inplace_magic.diagnose.wording import quoted
from inplace_magic.edits import changes
from inplace_magic.edits.changes import Changes
from inplace_magic.edits.loops import backward_call, repeating, rerun_checks
from inplace_magic.edits.loops.forward_slice import ForwardSlice
from inplace_magic.edits.loops.repeating import Part
from inplace_magic.edits.repair import Declined, Proposal, Unfit, known, source_of
from inplace_magic.edits.rewrite import Rewrite, one_level
from inplace_magic.source import flow, syntax
from inplace_magic.source.lookup import Document
from inplace_magic.source.names import path_of
from inplace_magic.trace import TorchCall

EACH_BACKWARD = "for each backward"

_NEWEST_WEIGHTS = "The loss is computed from the newest weights. It trains what it did before."


def after(
    graph: BackwardGraph, culprit: TorchCall, when: str, meaning: str = _NEWEST_WEIGHTS
) -> Proposal:
    """Once, after the last step or backward that made the graph unusable."""
    found = ForwardSlice(graph, stale_after(graph, culprit), culprit)
    return _rerun(found, Rewrite(), f"run the forward again {when}", meaning)


def stale_after(graph: BackwardGraph, culprit: TorchCall) -> Ops:
    """The ops from before this call that have to be made anew."""
    outdated = set(graph.broken)
    if not outdated:
        return outdated
    # A layer that saved no weight raises nothing, and its result is as much out of date.
    for event in graph.snapshot.earlier:
        step = graph.snapshot.flows.of_step(event.site)
        if step is not None:
            for index in graph.older_than(event.time):
                if not step.updates.isdisjoint(graph.ops[index].parameters):
                    outdated.add(index)
    return graph.downstream(outdated) & graph.older_than(culprit.time)


def each_time(
    reuse: Reuse,
    title: str = f"run the forward again {EACH_BACKWARD}",
    meaning: str = _NEWEST_WEIGHTS,
) -> Proposal:
    """Inside the loop or the closure that repeats the backward."""
    found = ForwardSlice(reuse.graph, reuse.older, reuse.previous)
    return _rerun(found, Rewrite(backward_call.drop_retain(reuse)), title, meaning)


def following_the_weights(reuse: Reuse, result: str | None) -> Proposal:
    """The same edit, in the words of a choice against a snapshot."""
    title = f"compute {quoted(result, 'the result')} again in each iteration"
    name = quoted(result, "The result")
    meaning = f"{name} follows the weights as they change, and the loss trains through it."
    return each_time(reuse, title, meaning)


def in_words(when: str, result: str | None = None) -> Proposal:
    what = quoted(result, "the loss")
    return Proposal.in_words(
        f"run the forward again {when}",
        f"Run the lines that compute {what} once more, so that it has a graph of its own. Do not "
        "repeat a line that builds or changes a model, and take nothing from a cache.",
    )


def if_needed() -> Proposal:
    """For a graph that a step has outdated, and that may have had its backward already."""
    return Proposal.in_words(
        "run the forward again after the step, before any further backward through it",
        "If no backward is to go through this graph, nothing needs to change.",
    )


def _rerun(found: ForwardSlice, rewrite: Rewrite, title: str, meaning: str) -> Proposal:
    rerun_checks.check(found)
    moved = rerun_checks.movable(found)
    texts: dict[Part, list[str]] = {}
    for part in found.parts:
        draw = draw_in(found, part)
        if draw is None:
            lines = rewrite.lines_of(found.origin, part.statement, _renamed(rewrite, found, part))
            spare = set() if part.statement in moved else found.spare_lines(part)
            numbered = enumerate(lines, part.statement.lineno)
            texts[part] = [line for number, line in numbered if number not in spare]
        else:
            rest = replace(part, draws=part.draws - 1)
            texts[rest] = name_it(rewrite, found.origin, draw, moves=part.statement in moved)
    rewrite.insert_before(found.document, found.before, _lines(found.origin, texts))
    for statement in moved:
        rewrite.delete(found.origin, statement)
    copied = [part for part in texts if part.statement not in moved]
    repeated = list(texts) if found.runs_more_often else copied
    proposal = rewrite.finish(title, meaning + _costs(repeated))
    return replace(proposal, draws_anew=any(part.draws for part in copied))


def _renamed(rewrite: Rewrite, found: ForwardSlice, part: Part) -> Changes:
    document, clashes = found.origin, found.clashes(part)
    return tuple(
        changes.replace(document, node, rewrite.unused_name(document, f"other_{node.id}", "other"))
        for node in syntax.nodes_in(part.statement, ast.Name)
        if node.id in clashes
    )


def _lines(document: Document, texts: dict[Part, list[str]]) -> list[str]:
    lines = []
    for contexts, parts in itertools.groupby(texts, key=lambda part: part.contexts):
        indent = ""
        if contexts:
            items = (ast.unparse(item) for context in contexts for item in context.items)
            lines.append(f"with {', '.join(items)}:")
            indent = one_level(document, contexts[0])
        lines += [indent + line for part in parts for line in texts[part]]
    return lines


def _costs(repeated: list[Part]) -> str:
    if not repeated:
        return ""
    text = " It costs another forward."
    if any(part.draws for part in repeated):
        text += " Its random numbers are drawn anew."
    if any(part.updates_statistics for part in repeated):
        text += " BatchNorm in training updates its running statistics once more."
    return text


def draw_in(found: ForwardSlice, part: Part) -> ast.Call | None:
    """Its only random call, if that owes nothing to the results that are made anew."""
    statement = part.statement
    draws = repeating.draws_in(found.graph, found.origin, statement)
    if len(draws) != 1 or not path_of(draws[0].func) or statement.lineno != statement.end_lineno:
        return None
    (draw,) = draws
    if not isinstance(statement, ast.Assign) or flow.reads_any(draw, found.renewed):
        return None
    if any(frame.node is draw for call in found.graph.calls for frame in call.source_frames):
        return None
    index = found.origin.index
    return draw if index.scope_of(draw) is index.scope_of(statement) else None


def name_it(rewrite: Rewrite, document: Document, draw: ast.Call, *, moves: bool) -> list[str]:
    """Gives the draw a name where its statement stands, and returns the line to run again.

    Its numbers were drawn once, and the author may rely on that, as for a random projection.
    """
    statement = document.index.statement_of(draw)
    name = rewrite.unused_name(document, "drawn", "also")
    rewrite.insert_before(document, statement, [f"{name} = {document.text_of(draw)}"])
    named = (changes.replace(document, draw, name),)
    if not moves:
        rewrite.change(named)
    return rewrite.lines_of(document, statement, named)


def before_return(graph: BackwardGraph, step: TorchCall) -> Proposal:
    """For a function that steps, and returns a result from before its step."""
    calls = [known(graph.ops[index].call) for index in sorted(stale_after(graph, step))]
    depths = {frames.fork(call, step) for call in calls}
    depth = depths.pop() if len(depths) == 1 else None
    if depth is None or known(frames.fork(step, graph.backward)) >= depth:
        raise Unfit("the forward and the step are not in a function of their own")
    document, statement = source_of(step.source_frames[depth])
    function = document.index.function_of(statement)
    makers = dict.fromkeys(known(frames.statement_at(call, depth)) for call in calls)
    if not all(isinstance(maker, ast.Assign) and maker in function.body for maker in makers):
        raise Declined("the forward is not made of plain assignments")
    parts = [repeating.part_of(graph, document, maker, depth, {}) for maker in makers]
    for part in parts:
        _check_runs_alike_at_the_end(part, function.body)
    if not (isinstance(function, ast.FunctionDef) and _leaves_only_by_return(function, parts)):
        raise Declined("the old result can leave its function by another way than one `return`")
    rewrite = Rewrite()
    lines = [line for maker in makers for line in rewrite.lines_of(document, maker)]
    rewrite.insert_before(document, function.body[-1], lines)
    words = f"{_NEWEST_WEIGHTS}{_costs(parts)} `{function.name}` returns the new value."
    return rewrite.finish("run the forward again after the step", words)


def _check_runs_alike_at_the_end(part: Part, body: list[ast.stmt]) -> None:
    part.check_is_pure()
    later = set().union(*map(flow.changes, body[body.index(part.statement) + 1 :]))
    if flow.any_within(part.reads, part.changes | later) or flow.any_within(part.changes, later):
        raise Declined("a variable of the forward has changed by the end of the function")


def _leaves_only_by_return(function: ast.FunctionDef, parts: list[Part]) -> bool:
    """Another name for an old result, or an attribute, would hand that on after all."""
    returns = [each for each in flow.statements_in(function) if isinstance(each, ast.Return)]
    results = set().union(*(part.changes for part in parts))
    if returns != function.body[-1:] or any(path.owner for path in results):
        return False
    # The names that it returns as they are, and not as `loss.item()`.
    returned = syntax.flatten(returns[0].value) if returns[0].value else []
    whole = {node.id for node in returned if isinstance(node, ast.Name)}
    repeated = [part.statement for part in parts]
    for statement in flow.statements_in(function):
        if statement in repeated or not flow.reads_any(statement, results):
            continue
        changed = flow.changes(statement)
        if flow.mutates(statement) or any(path.owner for path in changed):
            return False
        # What it computes is not in this graph, or it would be among the parts.
        computes = isinstance(getattr(statement, "value", None), ast.BinOp | ast.Call | ast.UnaryOp)
        if not computes and not changed.isdisjoint(whole):
            return False
    return not results.isdisjoint(whole)
