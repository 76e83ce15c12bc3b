"""Who can hold the tensor that a function's last statement writes to, on any pass."""

import ast
import textwrap

import pytest

from inplace_magic.report import Source
from inplace_magic.source import syntax
from inplace_magic.source.aliasing import Aliasing
from inplace_magic.source.handling import NEW_RESULT, PASSES_ON, UNKNOWN, Handling
from inplace_magic.source.lookup import Document

CALLEES = {"new": NEW_RESULT, "same": PASSES_ON, "keep": Handling(keeps_argument=True)}


def analysed(body):
    text = "def f(given, flag):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    document = Document("cell", Source("In[1]", text + "\n"))
    (scope,) = document.tree.body
    calls = document.index.calls_in(scope)
    handlings = {call: CALLEES.get(syntax.called(call), UNKNOWN) for call in calls}
    return Aliasing(document, scope, handlings)


def at_the_write(body):
    aliasing = analysed(body)
    (write,) = [each for each in ast.walk(aliasing.scope) if isinstance(each, ast.AugAssign)]
    return aliasing.sharing(write, write.target)


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("h = new()\nh += 1", {"h"}),
        ("h = new()\na = h\na = new()\nh += 1", {"h"}),
        ("h = new()\nif flag:\n    a = h\nh += 1", {"h", "a"}),
        ("h = new()\na = h.T[0]\nb = a + 1\nh += 1", {"h", "a"}),
        ("a = new()\nh = same(a)\nh += 1", {"h", "a"}),
        ("h, a = new(), new()\nh += 1", {"h"}),
        ("h, log = new(), []\nlog.append(h)\nh += 1", {"h", "log"}),
        ("h = new()\nfor _ in flag:\n    h += 1\n    a = h", {"h", "a"}),
        ("for _ in flag:\n    h = new()\n    h += 1\n    a = h", {"h"}),
        ("h = new()\ntry:\n    a = h\n    a = new()\nexcept E:\n    pass\nh += 1", {"h", "a"}),
    ],
)
def test_the_variables_that_can_share_it(body, names):
    sharing = at_the_write(body)
    assert sharing.names == names
    assert not (sharing.escaped or sharing.given)


@pytest.mark.parametrize(
    "middle",
    [
        "if flag:\n    keep(h)",
        "given.last = h",
        "given[0] = h",
        "yield h",
        "recall = lambda: h",
        "def recall(t=h): pass",
        "unknown([h.T])",
    ],
)
def test_it_escapes_to_what_outlives_the_function(middle):
    assert at_the_write(f"h = new()\n{middle}\nh += 1").escaped


def test_it_can_be_the_callers_or_an_attribute():
    assert at_the_write("h = same(given) if flag else new()\nh += 1").given == {"given"}
    assert at_the_write("h = given.state\nh += 1").escaped


@pytest.mark.parametrize(
    ("body", "handling"),
    [
        ("return new(given)", NEW_RESULT),
        ("if flag:\n    return given\nreturn new()", PASSES_ON),
        ("keep(given)", Handling(keeps_argument=True)),
        ("h = new()\nkeep(h)\nreturn h", Handling(keeps_result=True)),
        ("return CACHE", Handling(keeps_result=True)),
    ],
)
def test_what_a_function_does_with_its_arguments(body, handling):
    assert analysed(body).as_callee() == handling
