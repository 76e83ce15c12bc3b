"""Puts an edit of another cell or of a file into effect, for one run and in memory only."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FunctionType

from inplace_magic.code import source
from inplace_magic.code.cell_text import line_map
from inplace_magic.code.running_code import codes_in
from inplace_magic.code.source import Document
from inplace_magic.render.diff import apply_edits
from inplace_magic.report import Edit, Source
from inplace_magic.verify.cells.reachable import Variable
from inplace_magic.verify.runs import Unverifiable


@contextlib.contextmanager
def patched(
    text: Source,
    edits: Sequence[Edit],
    functions: Sequence[FunctionType],
    to_python: Callable[[str], str],
) -> Iterator[None]:
    """Give the functions that were compiled from this text the code of its edited form."""
    own: dict[FunctionType, Document] = {}
    for function in functions:
        document = source.document_of(function.__code__)
        if document and document.source.text.strip() == text.text.strip():
            own[function] = document
    if not own or not all(_can_be_patched(next(iter(own.values())), edit) for edit in edits):
        raise Unverifiable(
            f"the edit is to code in {text.label} that has already run: apply it and run that"
        )
    edited = replace(text, text=apply_edits(text.text, edits))
    before, after = text.text, edited.text
    shown = Document(f"{text.label}, edited", edited)
    if not text.path:  # a cell, which may have magics
        before, after = to_python(before), to_python(after)
        shown = replace(shown, compiled=after, typed_lines=line_map(edited.text, after))
    filename = next(iter(own)).__code__.co_filename
    old, new = _functions_in(before, filename), _functions_in(after, filename)
    added = {each.co_qualname for each in new} - {each.co_qualname for each in old}
    if any("<" not in name for name in added):
        raise Unverifiable(f"the edit adds a method in {text.label}: apply it and run that")
    new_ids = set(map(id, new))

    def resolve(code: CodeType) -> Document | None:
        return shown if id(code) in new_ids else None

    with contextlib.ExitStack() as undo:
        source.resolvers.append(resolve)
        undo.callback(source.resolvers.remove, resolve)
        for function in own:
            variable = Variable(function, "__code__")
            undo.callback(variable.set, variable.get())
            variable.set(_counterpart(function.__code__, old, new))
        yield


def _can_be_patched(document: Document, edit: Edit) -> bool:
    """A constructor has done its work, like a line outside any function."""
    around = [
        node.name
        for node in document.parents
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if node.lineno < edit.line <= (node.end_lineno or 0)
    ]
    return bool(around) and not ("__init__" in around and "inplace" in edit.text.casefold())


def _functions_in(python: str, filename: str) -> list[CodeType]:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return list(codes_in(compile(python, filename, "exec", flags, dont_inherit=True)))


def _counterpart(code: CodeType, old: list[CodeType], new: list[CodeType]) -> CodeType:
    before = [each for each in old if each.co_qualname == code.co_qualname]
    after = [each for each in new if each.co_qualname == code.co_qualname]
    for one, other in zip(before, after, strict=False):
        if (one.co_firstlineno, other.co_freevars) == (code.co_firstlineno, code.co_freevars):
            return other
    raise Unverifiable(f"`{code.co_qualname}` cannot be given the edited code while it is in use")
