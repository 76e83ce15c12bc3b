"""The other lines that call an in-place module, which `inplace=False` would change too."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from inplace_magic.code import source
from inplace_magic.code.aliasing import Aliasing
from inplace_magic.code.source import Document
from inplace_magic.diagnose.target import Target
from inplace_magic.fixes import other_passes
from inplace_magic.fixes.repair import Declined, Rank


def rank_of_others(target: Target, call: ast.Call) -> Rank:
    """How sure it is that each other line that calls the module uses only its result."""
    worst = Rank.NATURAL
    for document, use in _uses(target, call):
        other = document.parents[use]
        if other is call:
            continue
        if not (isinstance(other, ast.Call) and other.func is use and len(other.args) == 1):
            raise Declined(f"line {use.lineno} hands the module on to code that may rely on it")
        if isinstance(document.parents[other], ast.Expr):
            raise Declined(f"line {use.lineno} calls the same module only for its write")
        scope = document.index.scope_of(other)
        aliasing = target.write.aliasing_of(scope) or Aliasing(document, scope)
        sharing = aliasing.sharing(other, other.args[0])
        if sharing:
            other_passes.check_unread(document, other, sharing.names)
        if sharing is None or sharing.escaped or sharing.outer or sharing.given:
            worst = Rank.UNPROVEN
    return worst


def _uses(target: Target, call: ast.Call) -> Iterator[tuple[Document, ast.expr]]:
    documents = source.documents_near(target.write.call.stack, *target.write.passes.documents)
    if not isinstance(call.func, ast.Attribute):
        for document in filter(lambda each: each.tree, documents):
            for use in document.index.reads_ending(ast.unparse(call.func)):
                yield document, use
        return
    family = _family(_class_around(target.document, call), documents)
    for document in documents:
        for use in document.index.reads_ending(f".{call.func.attr}"):
            is_own = ast.unparse(use) == f"self.{call.func.attr}"
            if not is_own or _class_around(document, use) in family:
                yield document, use


def _class_around(document: Document, node: ast.AST) -> str:
    around = (each for each in document.ancestors(node) if isinstance(each, ast.ClassDef))
    return next((each.name for each in around), "")


def _family(name: str, documents: list[Document]) -> set[str]:
    """The classes in which `self` can be an instance that this one's constructor has built."""
    bases: dict[str, set[str]] = {}
    for document in documents:
        for node in document.parents:
            if isinstance(node, ast.ClassDef):
                names = {ast.unparse(base).rpartition(".")[2] for base in node.bases}
                bases.setdefault(node.name, set()).update(names)
    family = [name]
    for member in family:
        parents = bases.get(member, set()) & bases.keys()
        children = {child for child, its_bases in bases.items() if member in its_bases}
        family += (parents | children) - set(family)
    return set(family)
