"""Every entry point takes the same options, and the same names for `ignore`."""

import inspect
import shlex
import sys
import warnings

import pytest
from IPython.core.error import UsageError

import inplace_magic
from inplace_magic import cli, magic_flags
from inplace_magic.options import KEYWORDS, Options
from inplace_magic.run.script import Command
from tests.entry_points.helpers import read_report, run

PROGRAM = """\
import torch
from torch import nn

class Doubler(nn.Module):
    def forward(self, gate):
        gate.data.mul_(2)
        return gate

class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = Doubler()
    def forward(self, gate):
        return self.fc(gate)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Doubler())
        self.heads = nn.ModuleDict({"en-de": Doubler(), "en/fr": Doubler()})
    def forward(self, gate, head=None):
        return self.heads[head](gate) if head else self.layers(gate)

def gate():
    return torch.ones(3, requires_grad=True).sigmoid()

model, nets, named = Model(), [Holder()], {"g": Holder()}
"""
# A name, and a call whose silent write it accepts.
NAMES = {
    "Doubler": "model(gate())",
    "model.layers.0": "model(gate())",
    "model.heads.en-de": "model(gate(), 'en-de')",
    "model.heads.en/fr": "model(gate(), 'en/fr')",
    "nets[0].fc": "nets[0](gate())",
    "named['g']": "named['g'](gate())",
    'named["g"].fc': "named['g'](gate())",
    "named[g]": "named['g'](gate())",  # what a shell leaves of `named['g']`
}
MISTAKES = ["ema.py", "package/ema", "package\\ema", "./ema", "../ema.py", ""]


def is_accepted(report):
    assert len(report.errors) + len(report.accepted) == 1
    return bool(report.accepted)


@pytest.mark.parametrize(("name", "call"), NAMES.items())
def test_check_takes_the_name(run_cell, name, call):
    run_cell(PROGRAM + "import inplace_magic")
    for given, expected in ((name, True), ("other", False)):
        cell = f"with inplace_magic.check(ignore={given!r}):\n    {call}.sum().backward()"
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert run_cell(cell).success
        assert is_accepted(inplace_magic.last_report()) == expected


@pytest.mark.parametrize(("name", "call"), NAMES.items())
def test_the_magic_takes_the_name_with_or_without_quotes(run_cell, check_cell, name, call):
    run_cell(PROGRAM)
    for word in (name, shlex.quote(name)):
        assert is_accepted(check_cell(f"{call}.sum().backward()", f"--ignore {word}"))


@pytest.mark.parametrize("name", NAMES)
def test_the_command_line_reads_the_name_as_the_magic_does(name):
    flags, command = cli._parse(["--ignore", name, "train.py"])
    assert (command.name, command.arguments) == ("train.py", ())
    assert Options.from_flags(flags) == magic_flags.parse(f"--ignore {shlex.quote(name)}").options


@pytest.mark.slow
def test_the_command_line_accepts_a_write_by_its_modules_path(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM + "model(gate()).sum().backward()\n")
    words = ["--ignore", "model.layers.0", "--json", "r.json", "train.py"]
    assert run(sys.executable, "-m", "inplace_magic", *words, cwd=tmp_path).returncode == 0
    assert len(read_report(tmp_path / "r.json")["accepted"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("by_marker", [True, False], ids=["marker", "flags"])
def test_pytest_takes_the_names(tmp_path, by_marker):
    suite, flags = PROGRAM + "import pytest\n", ["--autograd-check"]
    for number, (name, call) in enumerate(NAMES.items()):
        if by_marker:
            suite += f"@pytest.mark.autograd_check(ignore={name!r})\n"
        elif name != "Doubler":  # it would accept every write
            flags += ["--autograd-check-ignore", name]
        suite += f"def test_{number}():\n    {call}.sum().backward()\n"
    suite += "def test_unnamed():\n    Holder()(gate()).sum().backward()\n"
    if by_marker:
        suite += f"@pytest.mark.autograd_check(ignore={MISTAKES!r})\ndef test_doubtful(): pass\n"
        suite += "@pytest.mark.autograd_check(ignore=[Doubler])\ndef test_class(): pass\n"
    (tmp_path / "test_names.py").write_text(suite)
    output = run(sys.executable, "-m", "pytest", *flags, cwd=tmp_path).stdout
    assert "FAILED test_names.py::test_unnamed" in output
    if by_marker:
        assert f"1 failed, {len(NAMES)} passed, 2 errors" in output
        assert "ignore takes the names of modules" in output
    else:
        assert f"1 failed, {len(NAMES)} passed" in output


@pytest.mark.parametrize("name", MISTAKES)
def test_every_entry_point_refuses_a_plain_mistake(name, capsys, pytester):
    with pytest.raises(SystemExit):
        cli._parse(["--ignore", name, "train.py"])
    assert "not a module's name" in capsys.readouterr().err
    with pytest.raises(UsageError, match="not a module's name"):
        magic_flags.parse(f"--ignore {shlex.quote(name)}")
    with pytest.raises(pytest.UsageError, match="not a module's name"):
        pytester.parseconfig(f"--autograd-check-ignore={name}")
    with pytest.raises(ValueError, match="not a module's name"):
        inplace_magic.check(ignore=name)


@pytest.mark.parametrize("given", [None, 3, [sys], [b"ema"]])
def test_check_refuses_what_is_not_a_string(given):
    with pytest.raises(TypeError, match="names of modules"):
        inplace_magic.check(ignore=given)


def test_check_has_a_keyword_for_each_option():
    parameters = inspect.signature(inplace_magic.check).parameters
    assert {name: each.default for name, each in parameters.items()} == KEYWORDS


def test_keywords_override_switches_and_add_names():
    options = Options(deep=True, ignore=("a",)).updated({"deep": 0, "eager": 1, "ignore": "b"})
    assert options == Options(eager=True, ignore=("a", "b"))


@pytest.mark.parametrize("ours", [[], ["--deep", "--json", "r.json"], ["--deep", "--"], ["-m"]])
@pytest.mark.parametrize("own", [["--", "--deep"], ["--help", "--"], ["-hidden", "-m", "--ver"]])
def test_all_that_follows_the_program_is_its_own(ours, own):
    _, command = cli._parse([*ours, "train", *own])
    assert command == Command("train", tuple(own), is_module="-m" in ours)
