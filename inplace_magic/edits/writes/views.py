"""Spells a refused write so that it still reaches its tensor, and autograd can follow it."""

import ast
import itertools
import re
from collections.abc import Callable

from inplace_magic.diagnose.target import Target
from inplace_magic.diagnose.variables import held_at
from inplace_magic.edits import changes
from inplace_magic.edits.repair import REACHES_BASE, Declined, Rank, Repair, Unfit
from inplace_magic.source import flow, syntax


def ordinary_views(target: Target) -> Repair:
    """Iteration, `unbind`, `split` and `chunk` hand out guarded views. Indexing does not."""
    document = target.document
    whole = _dealt_out(target.birth, target.key)
    method = syntax.called(whole) if isinstance(whole, ast.Call) else "unbind"
    if whole is None or method not in _SPELLINGS or not _arguments(whole):
        raise Unfit("the line that hands out the views is not in this function")
    base, *given = _arguments(whole)
    if flow.owner_of(base) not in held_at(target.write) or flow.calls_in(base):
        raise Declined("no variable is known to hold the tensor that the views are of")
    if any(syntax.has_node(each, ast.Call, ast.Starred) for each in given):
        raise Declined("the sizes of the parts are computed")
    name = document.text_of(base)
    parts = _SPELLINGS[method](target, name, *map(ast.unparse, given))
    found = (changes.replace(document, whole, parts),)
    title = f"take the parts of `{name}` as ordinary views"
    return Repair("index", Rank.COPY, title, found, 0, REACHES_BASE)


def _by_index(target: Target, name: str, dim: str = "0", *_: str) -> str:
    index = next(each for each in "ijkn" if not re.search(rf"\b{each}\b", f"{name} {dim}"))
    if dim == "0":
        return f"[{name}[{index}] for {index} in range(len({name}))]"
    return f"[{name}.select({dim}, {index}) for {index} in range({name}.size({dim}))]"


def _as_split(target: Target, name: str, size: str = "", dim: str = "0", *_: str) -> str:
    if size.isdigit():
        return f"{name}.tensor_split(list(range({size}, {name}.size({dim}), {size})), {dim})"
    if not re.fullmatch(r"[\[(][\d, ]+[\])]", size):
        raise Declined("the size can be one number or a list of them")
    ends = list(itertools.accumulate(ast.literal_eval(size)))[:-1]
    return f"{name}.tensor_split({ends}, {dim})"


def _as_chunk(target: Target, name: str, count: str = "", dim: str = "0", *_: str) -> str:
    """The two deal out a remainder differently, so the parts must have been equal."""
    if not count.isdigit():
        raise Declined("the number of chunks is computed")
    if any(context.nbytes * int(count) != context.base_bytes for context in target.contexts):
        raise Declined("the chunks are not all of one size")
    return f"{name}.tensor_split({count}, {dim})"


_SPELLINGS: dict[str, Callable[..., str]] = {
    "unbind": _by_index,
    "split": _as_split,
    "chunk": _as_chunk,
}


def _dealt_out(binding: ast.stmt | None, name: str) -> ast.expr | None:
    """The expression whose parts the binding deals out."""
    if isinstance(binding, ast.Assign) and isinstance(binding.targets[0], ast.Tuple | ast.List):
        return binding.value
    if isinstance(binding, ast.For):
        return syntax.iterated(binding.target, binding.iter, name)
    return None


def _arguments(whole: ast.expr) -> list[ast.expr]:
    """The tensor first, and `dim` last."""
    if not isinstance(whole, ast.Call):
        return [whole]
    keywords = sorted(whole.keywords, key=lambda each: each.arg == "dim")
    found = [*whole.args, *(keyword.value for keyword in keywords)]
    owner = syntax.receiver(whole)
    if owner:
        found.insert(0, owner)
    return found


def copy_into_out(target: Target) -> Repair:
    """Copy the result into the tensor that was given as `out=`, which autograd can record."""
    node, document, size = target.node, target.document, target.contexts[0].nbytes
    if not isinstance(node, ast.Call) or any(context.is_parameter for context in target.contexts):
        raise Declined("`out=` is given a parameter")
    dropped = changes.without_keyword(document, node, "out")
    if not (dropped and syntax.is_variable(target.written) and size):
        raise Declined("`out=` is given no variable that has the result's size")
    name = document.text_of(target.written)
    found = (*dropped, *changes.wrap(document, node, f"{name}.copy_(", ")"))
    return Repair("copy", Rank.COPY, f"copy the result into `{name}`", found, size, REACHES_BASE)


def clone_overlap(target: Target) -> Repair:
    """For a write from memory that it overlaps: read all of the values before writing any."""
    parents = target.document.parents
    positional = [each for each in target.operands if not isinstance(parents[each], ast.keyword)]
    values = list(filter(syntax.origins, positional))
    if len(values) != 1:
        raise Declined("several operands can overlap the tensor")
    found = changes.cloned(target.document, values[0])
    effect = "Every element is computed from the values as they were before the write."
    title = "read from a clone of the overlapping part"
    return Repair("clone-value", Rank.COPY, title, found, target.contexts[0].nbytes, effect)
