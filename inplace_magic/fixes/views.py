"""Repairs for refused writes that must still reach the tensor that the user aimed at."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Iterator

from inplace_magic.code import syntax
from inplace_magic.fixes import changes, flow, out_of_place
from inplace_magic.fixes.repair import Rank, Repair
from inplace_magic.fixes.target import Target

_REACHES_BASE = "The write still reaches the whole tensor, and autograd can follow it."


def repairs(target: Target) -> Iterator[Repair]:
    repair = _BY_REFUSAL.get(target.fault.refusal or "")
    if repair and (found := repair(target)):
        yield found


def _ordinary_views(target: Target) -> Repair | None:
    """Iteration, `unbind`, `split` and `chunk` hand out guarded views. Indexing does not."""
    document = target.document
    born = flow.birth(document, target.node, target.key) if target.root else None
    whole = _unbound(born, target.key) if born else None
    base, *given = _arguments(whole) if whole else [None]
    if whole is None or not isinstance(base, ast.Name | ast.Attribute):
        return None
    if not any(ast.unparse(base) == h.name for scene in target.scenes for h in scene.holders):
        return None  # a list of parts, or a tensor that the variable no longer holds
    name = changes.text_of(document, base)
    spell = _SPELLINGS.get(syntax.called(whole) if isinstance(whole, ast.Call) else "unbind")
    simple = all(not isinstance(n, ast.Call | ast.Starred) for e in given if e for n in ast.walk(e))
    parts = (
        spell(target, name, *(ast.unparse(each) for each in given if each))
        if spell and simple
        else None
    )
    if parts is None:
        return None
    found = (changes.replace(document, whole, parts),)
    title = f"take the parts of `{name}` as ordinary views"
    return Repair("index", Rank.COPY, title, found, 0, _REACHES_BASE)


def _by_index(target: Target, name: str, dim: str = "0", *_: str) -> str | None:
    index = next(each for each in "ijkn" if not re.search(rf"\b{each}\b", f"{name} {dim}"))
    if dim == "0":
        return f"[{name}[{index}] for {index} in range(len({name}))]"
    return f"[{name}.select({dim}, {index}) for {index} in range({name}.size({dim}))]"


def _as_split(target: Target, name: str, size: str = "", dim: str = "0", *_: str) -> str | None:
    if size.isdigit():
        return f"{name}.tensor_split(list(range({size}, {name}.size({dim}), {size})), {dim})"
    if not re.fullmatch(r"[\[(][\d, ]+[\])]", size):
        return None  # a variable may hold one size or a list of them
    ends = list(itertools.accumulate(ast.literal_eval(size)))[:-1]
    return f"{name}.tensor_split({ends}, {dim})"


def _as_chunk(target: Target, name: str, count: str = "", dim: str = "0", *_: str) -> str | None:
    """The two deal out a remainder differently, so the parts must have been equal."""
    even = count.isdigit() and all(s.nbytes * int(count) == s.base_bytes for s in target.scenes)
    return f"{name}.tensor_split({count}, {dim})" if even else None


def _unbound(binding: ast.stmt, name: str) -> ast.expr | None:
    """The expression whose parts the binding deals out."""
    if isinstance(binding, ast.Assign):
        return binding.value if isinstance(binding.targets[0], ast.Tuple | ast.List) else None
    if not isinstance(binding, ast.For):
        return None
    names, values = binding.target, binding.iter
    while isinstance(names, ast.Tuple) and syntax.called(values) in ("zip", "enumerate"):
        assert isinstance(values, ast.Call)
        pairs = zip(names.elts[syntax.called(values) == "enumerate" :], values.args, strict=False)
        found = [pair for pair in pairs if name in map(ast.unparse, syntax.flatten(pair[0]))]
        if not found:
            return None
        names, values = found[0]
    return values if isinstance(names, ast.Name) else None


def _arguments(whole: ast.expr) -> list[ast.expr | None]:
    """The tensor first, and `dim` last."""
    if not isinstance(whole, ast.Call):
        return [whole]
    owner = syntax.receiver(whole)
    keywords = sorted(whole.keywords, key=lambda each: each.arg == "dim")
    return [*([owner] if owner else []), *whole.args, *(each.value for each in keywords)] or [None]


def _copy_instead_of_out(target: Target) -> Repair | None:
    node, document = target.node, target.document
    if not isinstance(node, ast.Call) or any(scene.is_parameter for scene in target.scenes):
        return None
    keyword = next((each for each in node.keywords if each.arg == "out"), None)
    dropped = out_of_place.without(target, node, keyword) if keyword else ()
    if not (dropped and syntax.is_variable(target.written) and target.scenes[0].nbytes):
        return None
    name = changes.text_of(document, target.written)
    found = (*dropped, *changes.wrap(document, node, f"{name}.copy_(", ")"))
    title = f"copy the result into `{name}`"
    return Repair("copy", Rank.COPY, title, found, target.scenes[0].nbytes, _REACHES_BASE)


def _read_before_writing(target: Target) -> Repair | None:
    node, statement = target.node, target.statement
    if isinstance(node, ast.Call):
        values = node.args if syntax.receiver(node) else []
    else:
        values = [statement.value] if isinstance(statement, ast.Assign | ast.AugAssign) else []
    values = [each for each in values if flow.origins(each)]
    if len(values) != 1:
        return None
    found = changes.cloned(target.document, values[0])
    effect = "Every element is computed from the values as they were before the write."
    title = "read from a clone of the overlapping part"
    return Repair("clone-value", Rank.COPY, title, found, target.scenes[0].nbytes, effect)


_SPELLINGS: dict[str, Callable[..., str | None]] = {
    "unbind": _by_index,
    "split": _as_split,
    "chunk": _as_chunk,
}
_BY_REFUSAL = {
    "multi-view": _ordinary_views,
    "out": _copy_instead_of_out,
    "overlap": _read_before_writing,
}
