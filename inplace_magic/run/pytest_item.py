"""Where the code of one pytest test begins, and which variables are its own."""

import unittest
from types import CodeType, ModuleType
from typing import Any

import pytest

RERUN_PLUGIN = "autograd-check-rerun"  # it is there only in a pytest that verifies a fix


def boundary_of(item: pytest.Item) -> CodeType:
    """The frame that calls the test, so that pytest's own stay out of the report."""
    caller: Any = type(item).runtest
    if isinstance(getattr(item, "instance", None), unittest.TestCase):
        caller = unittest.TestCase.run
    elif isinstance(item, pytest.Function):
        caller = getattr(
            item.config.pluginmanager.get_plugin("python"), "pytest_pyfunc_call", caller
        )
    code: CodeType = caller.__code__
    return code


def namespace_of(item: pytest.Item) -> dict[str, Any]:
    if isinstance(item, pytest.Function):
        module: ModuleType = item.module
        return vars(module)
    return {}


def names_of(item: pytest.Item) -> tuple[str, ...]:
    """What tells it from the others in its file. pytest-xdist can add to a node id."""
    in_file = (each for each in item.listchain() if each.path == item.path)
    return tuple(each.name for each in in_file if not isinstance(each, pytest.File))
