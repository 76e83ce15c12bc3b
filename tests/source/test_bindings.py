"""The index of a document, and what `flow` and `sharing` work out from it."""

import ast

import pytest

from inplace_magic.source import aliasing, flow, syntax
from tests.diagnose.traces import Program

TEXT = """
    x = make()
    def shadow(x):
        return x + 1
    def share():
        global x
        x = x * 2
    for i, (x, y) in pairs:
        x += y
        self.items[i] = self.items[0]
    mark(x.shape, other.items)
"""


def lines(nodes):
    return sorted(node.lineno for node in nodes)


@pytest.fixture
def program():
    return Program(TEXT)


def test_the_index_is_built_once_for_a_document(program):
    assert program.document.index is program.document.index


def test_a_binding_belongs_to_its_own_scope_alone(program):
    index, tree = program.document.index, program.document.tree
    assert lines(index.bindings(tree, "x")) == [1, 7]
    assert lines(index.bindings(index.scope_of(program.place("x * 2").node), "x")) == [6]
    assert lines(index.bindings(tree, "self.items[i]")) == [9]
    assert index.scope_of(tree.body[1]) is tree, "a definition is not its own scope"


def test_uses_are_reads_and_updates_within_the_node_asked_for(program):
    index, tree = program.document.index, program.document.tree
    assert lines(index.uses(tree, "x")) == [3, 6, 8, 10]
    assert lines(index.uses(tree.body[3], "x")) == [8]
    assert lines(index.uses(tree, "self.items[0]")) == [9]
    assert index.uses(tree, "self.items[i]") == []
    assert lines(index.reads_ending(".items")) == [9, 9, 10]


def test_a_declared_global_is_not_a_functions_own(program):
    index, tree = program.document.index, program.document.tree
    assert [index.is_local(scope, "x") for scope in (tree, *tree.body[1:3])] == [True, True, False]


def test_the_last_binding_may_not_have_run_but_the_birth_has(program):
    document, node = program.document, program.place("x.shape").node
    assert document.index.last_binding(node, "x").lineno == 7
    assert flow.birth(document, node, "x").lineno == 1
    assert document.index.last_binding(program.place("make()").node, "x") is None


def test_later_reads_leave_out_shadows_and_metadata(program):
    node = program.place("self.items[0]").node
    assert lines(flow.later_reads(program.document, node, "x")) == [6]


@pytest.mark.parametrize(
    ("code", "reaches_y", "escapes"),
    [
        ("y = x.view(3)", True, False),
        ("z = x; y = [z[0]]", True, False),
        ("y = x * 2", False, False),
        ("y = unknown(x)", False, False),
        ("seen.append(x)", False, True),
        ("a.b = x", False, True),
    ],
)
def test_a_tensor_spreads_to_the_names_that_get_the_same_memory(code, reaches_y, escapes):
    document = Program(f"{code}\ny").document
    spread = aliasing.spread(document, document.tree, document.index.uses(document.tree, "x"))
    assert (document.tree.body[-1].value in spread.expressions) == reaches_y
    assert spread.escaped == escapes


@pytest.mark.parametrize(
    ("code", "written"),
    [
        ("x[0] += 1", {"x"}),
        ("x.view(3).add_(y)", {"x"}),
        ("torch.add(a, b, out=x)", {"x"}),
        ("F.relu(x, inplace=True)", {"x"}),
        ("x['key'] = y", set()),
    ],
)
def test_what_a_statement_visibly_writes_to(code, written):
    assert syntax.written_names(ast.parse(code)) == written


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("a, x, b = [], f(), [g(), h()]", "f()"),
        ("a, x = [f(), g()], []", "[]"),
        ("x = [f()]", "[f()]"),
        ("x = a = f(), g()", "(f(), g())"),
        ("a, (b, x) = f(), (g(), h())", "h()"),
        ("a, x = *f(), g()", "(*f(), g())"),
    ],
)
def test_each_name_of_an_assignment_is_paired_with_its_own_value(code, value):
    assert ast.unparse(syntax.value_of(ast.parse(code).body[0], "x")) == value
