"""Makes pytest run one test, as it was collected before, and write none of its reports."""

import os
from collections.abc import Callable, Generator, Mapping
from types import CodeType
from typing import Any

import pytest

from inplace_magic.run import pytest_item
from inplace_magic.run.program import Failure
from inplace_magic.verify.processes.jobs import OneTest

Begin = Callable[[CodeType, Mapping[str, Any]], None]
End = Callable[[Failure | None], None]

# Options that would wait for somebody, run the test elsewhere or twice, or overwrite a report.
_SWITCHED_OFF: dict[str, object] = {
    "usepdb": False,
    "trace": False,
    "numprocesses": None,
    "distload": False,
    "dist": "no",
    "tx": [],
    "looponfail": False,
    "forked": False,
    "reruns": 0,
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "pastebin": None,
    "log_file": os.devnull,
}


class OnlyOneTest:
    """The plugin. Under its name, the usual one checks nothing."""

    __name__ = pytest_item.RERUN_PLUGIN

    def __init__(self, test: OneTest, begin: Begin, end: End) -> None:
        self._test, self._begin, self._end = test, begin, end
        self._has_run = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        vars(config.option).update(_SWITCHED_OFF)
        config.args = [str(self._test.path)]
        config.option.pyargs = False
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, None]:
        wanted = [item for item in items if pytest_item.names_of(item) == self._test.names]
        yield
        items[:] = wanted[:1]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._begin(pytest_item.boundary_of(item), pytest_item.namespace_of(item))
        yield
        self._has_run = True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        yield  # only now is the exception of a `unittest.TestCase` in `call`
        if self._has_run:  # and this is not the report of a subtest
            self._has_run = False
            self._end(Failure.of(call.excinfo.value) if call.excinfo else None)
