"""A torch that lacks one of the attributes that a check replaces."""

import sys
import types

import pytest
import torch

import inplace_magic
from inplace_magic.capture import is_checking
from inplace_magic.capture.intercept.replacements import PATCHES
from inplace_magic.capture.torch_api.modes import mode_stack
from tests.capture.helpers import checked, labelled

PRESENT = [target for target in PATCHES.wraps if target.owner()]
REQUIRED = [target for target in PRESENT if not target.optional]
OPTIONAL = [target for target in PRESENT if target.optional]
OWNERS = [(target.owner(), target.name) for target in PRESENT]


def attributes():
    return [vars(owner).get(name) for owner, name in OWNERS]


def hide(target, monkeypatch):
    """The module seems to have lost it. Torch's own code keeps the real one, as after a move."""
    module = types.ModuleType(target.module)
    vars(module).update(vars(sys.modules[target.module]))
    vars(module).pop("__getattr__", None)
    if target.holder is None:
        delattr(module, target.name)
    elif target.name.startswith("__"):  # every class has it, so the class goes
        delattr(module, target.holder)
    else:
        setattr(module, target.holder, type(target.holder, (), {}))
    monkeypatch.setitem(sys.modules, target.module, module)


def faulty():
    gate = torch.ones(2, requires_grad=True).sigmoid()
    gate *= 2
    gate.sum().backward()


@pytest.mark.parametrize("target", REQUIRED, ids=lambda target: target.name)
def test_a_missing_required_target_stops_the_check_in_one_line(target, monkeypatch):
    before = attributes()
    with monkeypatch.context() as patch:
        hide(target, patch)
        with (
            pytest.raises(inplace_magic.UnsupportedTorch) as raised,
            inplace_magic.check(deep=True),
        ):
            pytest.fail("the block ran")
    (line,) = str(raised.value).splitlines()
    assert f"cannot check torch {torch.__version__}" in line
    assert f"{target.holder or target.module} has no {target.name}" in line
    assert (attributes(), mode_stack(), is_checking()) == (before, [], False)
    assert labelled(checked(faulty)[1], "write") == ["gate *= 2"]


@pytest.mark.parametrize("target", OPTIONAL, ids=lambda target: target.name)
def test_a_missing_optional_target_is_skipped(target, monkeypatch):
    before = attributes()
    hide(target, monkeypatch)
    assert target.owner() is None
    report = checked(faulty)[1]
    assert (labelled(report, "write"), report.notes) == (["gate *= 2"], ())
    assert attributes() == before
