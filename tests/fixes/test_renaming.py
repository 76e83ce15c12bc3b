"""Other names for a program's variables, attributes and imports change no cause and no edit."""

import ast
import builtins
import io
import random
import re
import tokenize

import pytest
import torch

from inplace_magic.source.cells import register, unregister
from inplace_magic.source.handling import DRAWING
from tests.fixes import bench as benches
from tests.fixes.bench import applied, cells_of
from tests.fixes.test_training_edits import EDITS
from tests.fixes.test_traps import TRAPS
from tests.fixes.test_true_gradient import REPAIRABLE

PROGRAMS = {
    **{name: cells_of(program)[0] for name, (_, program) in REPAIRABLE.items()},
    **{name: cells_of(program)[0] for name, program in TRAPS.items()},
    **{name: case.cells("+") for name, case in EDITS.items()},
}
# Parts of the names that rules on spelling would look for.
STEMS = [
    "downsample",
    "random",
    "optim",
    "Adam",
    "dropout",
    "grad",
    "loss",
    "weight",
    "target",
    "q",
]
# Python's conventions, and `torch`, which an edit may have to write.
KEPT = {"self", "cls", "ctx", "torch", *vars(builtins)}
LIBRARIES = (torch, torch.Tensor, torch.nn, torch.nn.Linear(1, 1), torch.nn.functional, list, dict)


def own_names(text):
    """Those that the program binds, and that mean nothing to a library."""
    bound, foreign = set(), set(re.findall(r"\w+", " ".join(re.findall(r"['\"].*?['\"]", text))))
    for node in ast.walk(ast.parse(text)):
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.alias(asname=str(name))
            ):
                bound.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                bound.add(name)
            case ast.Attribute(value=owner, attr=name):
                is_own = isinstance(owner, ast.Name) and owner.id == "self"
                if not is_own or any(hasattr(library, name) for library in LIBRARIES):
                    foreign.add(name)
            case ast.keyword(arg=name) | ast.alias(name=name):
                foreign.add(name)
    return sorted(bound - foreign - KEPT)


def renamed(text, names):
    lines = text.splitlines(keepends=True)
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(text).readline))):
        if token.type == tokenize.NAME and token.string in names:
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = lines[row - 1][:start] + names[token.string] + lines[row - 1][end:]
    return "".join(lines)


def shape_of(cells):
    """The syntax tree, with each name numbered: an edit may derive a new one from the user's."""
    numbers = {}
    dump = ast.dump(ast.parse("".join(cells)))
    return re.sub(r"'\w+'", lambda name: str(numbers.setdefault(name[0], len(numbers))), dump)


def diagnosis(bench, cells):
    unregister()  # or the classes of the other spelling would be rivals
    bench.shell.history_manager.reset()
    register(bench.shell)
    report = bench.check(cells)
    return [
        (
            [cause.name for cause in error.causes],
            [(fix.scope, shape_of(applied(cells, report, fix))) for fix in error.fixes],
        )
        for error in report.errors
    ], str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_names_give_the_same_causes_and_edits(bench, monkeypatch, name):
    cells, draw = PROGRAMS[name], random.Random(name)
    old = own_names(benches.PRELUDE + "".join(cells))
    names = {name: f"{draw.choice(STEMS)}{number}" for number, name in enumerate(old)}
    expected, before = diagnosis(bench, cells)
    monkeypatch.setattr(benches, "PRELUDE", renamed(benches.PRELUDE, names))
    found, after = diagnosis(bench, [renamed(cell, names) for cell in cells])
    assert {"F", "np"} & names.keys()
    if found != expected:
        pytest.fail(f"{before}\n\n{after}")


def test_each_function_that_torch_tags_as_random_is_known():
    tagged = set()
    for name in {*dir(torch), *dir(torch.Tensor)}:
        packet = getattr(torch.ops.aten, name, None) if name[0] != "_" else None
        for overload in packet.overloads() if hasattr(packet, "overloads") else ():
            if torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags:
                tagged.add(name.rstrip("_"))
    # The recurrent layers are tagged for a dropout that is off by default.
    recurrent = {"gru", "lstm", "rnn_relu", "rnn_tanh", "miopen_rnn"}
    assert "poisson" in tagged and tagged - recurrent <= DRAWING


def edits_of(bench, program):
    fixes = bench.check(cells_of(program)[0]).errors[0].fixes
    return [(fix.title, [edit.text for edit in fix.edits]) for fix in fixes]


RERUN = """
    first, second = nn.Linear(3, 3), nn.Linear(3, 1)
    opt1, opt2 = (torch.optim.SGD(net.parameters(), 0.1) for net in (first, second))
    {setup}
    ---
    for step in range(2):
        fake = first(x)
        score = second({input}).mean()
        opt2.zero_grad()
        score.backward(retain_graph=True)
        opt2.step()
        opt1.zero_grad()
        (-score).backward()
        opt1.step()
"""


@pytest.mark.parametrize(
    ("setup", "given", "draws"),
    [
        ("dropout = nn.Tanh()", "dropout(fake)", False),
        ("def sample(t): return t * 2", "sample(fake)", False),
        ("shrink = nn.Dropout()", "shrink(fake)", True),
        ("idle = nn.Dropout().eval()", "idle(fake)", False),
        ("def thin(t): return t * torch.ones(3).bernoulli_()", "thin(fake)", True),
        (
            "g = np.random.default_rng(0)\n    def f(t): return t + g.normal()",
            "f(fake)",
            True,
        ),
        ("def jitter(t): return t + torch.poisson(torch.ones(3))", "jitter(fake)", True),
        ("from torch import randn as grid\n    def f(t): return t + grid(3)", "f(fake)", True),
    ],
)
def test_only_a_real_draw_is_said_to_be_made_anew(bench, setup, given, draws):
    report = bench.check(cells_of(RERUN.format(setup=setup, input=given))[0])
    (rerun,) = [fix for fix in report.errors[0].fixes if "forward again" in fix.title]
    assert rerun.edits and ("random numbers" in rerun.explanation) == draws


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        ("from torch.optim import Adagrad as Rule", "Rule([table])"),
        ("import torch as th", "th.optim.Rprop([table])"),
        ("def make(t): return torch.optim.SGD([t])", "make(table)"),
        ("class Own(torch.optim.SGD): pass", "Own([table])"),
    ],
)
def test_any_optimizer_gives_the_edits_that_adam_does(bench, setup, call):
    program = """
        {setup}
        ---
        table = torch.zeros(3, requires_grad=True)
        table[0] = w.sum()
        opt = {call}
        (table - 1).square().sum().backward()
    """
    adam = edits_of(bench, program.format(setup="pass", call="torch.optim.Adam([table])"))
    assert edits_of(bench, program.format(setup=setup, call=call)) == adam


def test_a_layer_that_is_named_as_its_op_is_no_method_of_a_tensor(bench):
    program = """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.NAME = nn.ReLU(inplace=True)
            def forward(self, t):
                kept = self.NAME(t)
                t += 1
                return kept + t
        ---
        Block()(w * 2).sum().backward()
    """
    as_op, other = (str(edits_of(bench, program.replace("NAME", n))) for n in ("relu", "act"))
    assert as_op == other.replace("self.act", "self.relu")


def test_a_target_networks_optimizer_that_never_steps_changes_no_edit(bench):
    program = """
        online, critic = nn.Linear(3, 3), nn.Linear(3, 1)
        target = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        opt = torch.optim.SGD(critic.parameters(), 0.1)
        {unused}
        ---
        features = target(x)
        for step in range(2):
            opt.zero_grad()
            critic(features).sum().backward(retain_graph=True)
            opt.step()
            target[1].load_state_dict(online.state_dict())
    """
    without = edits_of(bench, program.format(unused="pass"))
    beside = edits_of(bench, program.format(unused="own = torch.optim.Adam(target.parameters())"))
    assert beside == without and "detach" in without[0][0]
