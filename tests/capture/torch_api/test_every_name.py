"""No public name of `capture/torch_api/` goes without a contract test."""

import ast
from pathlib import Path

import pytest

from inplace_magic.capture import torch_api

MODULES = sorted(Path(torch_api.__file__).parent.glob("[!_]*.py"))
TYPE_ALIASES = {
    "Args",
    "Argument",
    "Function",
    "Gradients",
    "Hooks",
    "Kwargs",
    "Node",
    "Role",
    "Targets",
    "Wrap",
}


def defined_in(body):
    """The public names of a module, with the methods and fields of its public classes."""
    for statement in body:
        match statement:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ) if not name.startswith("_"):
                yield name
                if isinstance(statement, ast.ClassDef):
                    yield from defined_in(statement.body)


@pytest.mark.parametrize("module", MODULES, ids=lambda path: path.stem)
def test_each_public_name_is_used_by_its_modules_tests(module):
    tests = ast.parse(Path(__file__).with_name(f"test_{module.name}").read_text())
    used = {node.attr for node in ast.walk(tests) if isinstance(node, ast.Attribute)}
    public = set(defined_in(ast.parse(module.read_text()).body))
    assert public
    assert public - used - TYPE_ALIASES == set()
