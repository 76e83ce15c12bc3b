"""`pytest --autograd-check` and `@pytest.mark.autograd_check`.

pytest loads this into every run of every project, so it imports torch only for a checked test.
Its hook wrappers are of the old style, which any pytest accepts.
"""

from __future__ import annotations

import unittest
from collections.abc import Generator
from types import CodeType
from typing import Any

import pytest

from inplace_magic.options import KEYWORDS, Options, add_flags
from inplace_magic.own_faults import UnsupportedTorch
from inplace_magic.report import Report

TITLE = "autograd-check"
FLAG_PREFIX = "autograd-check-"
MARKER = f"autograd_check({', '.join(f'{name}={value!r}' for name, value in KEYWORDS.items())})"

_REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(TITLE, "in-place writes that break a PyTorch backward pass")
    group.addoption("--autograd-check", action="store_true", help="Check every test.")
    add_flags(group.addoption, FLAG_PREFIX)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: check this test for harmful in-place writes")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not _is_checked(item):
        yield
        return
    from inplace_magic.watcher import Watcher

    namespace = None
    if isinstance(item, pytest.Function):
        namespace = vars(item.module)
    watcher = Watcher(_options(item), boundary=_boundary(item), namespace=namespace)
    try:
        watcher.start()
    except UnsupportedTorch as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    try:
        yield
    finally:
        item.stash[_REPORT] = watcher.stop()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not _is_checked(item):
        return
    options = _options(item)  # a wrong marker is then an error of this test alone
    for doubt in options.doubts():
        item.warn(pytest.PytestWarning(doubt))


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    report = item.stash.get(_REPORT, None)
    if report is not None:
        del item.stash[_REPORT]
    fails_it = report is not None and call.excinfo is None and _went_unnoticed(report)
    if fails_it:
        # Before pytest makes its report, so that `xfail` and other plugins see a failure.
        with pytest.raises(pytest.fail.Exception) as failure:
            pytest.fail(str(report), pytrace=False)
        call.excinfo = failure
    result = (yield).get_result()
    # A result that has passed may yet become a failure, by one of its subtests.
    if report is not None and report.errors:
        result.autograd_check = str(report)  # an attribute travels from a pytest-xdist worker
        if not (fails_it and call.excinfo is failure) and hasattr(result.longrepr, "addsection"):
            result.longrepr.addsection(TITLE, result.autograd_check)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    tests: dict[str, list[str]] = {}
    for result in terminalreporter.stats.get("failed", ()):
        if diagnosis := getattr(result, "autograd_check", None):
            tests.setdefault(diagnosis, []).append(result.nodeid)
    if tests:
        terminalreporter.section(TITLE)
    for diagnosis, names in tests.items():
        for name in names:
            terminalreporter.line(name, bold=True)
        terminalreporter.line(f"{diagnosis}\n")


def _is_checked(item: pytest.Item) -> bool:
    return bool(
        item.config.getoption("autograd_check") or item.get_closest_marker("autograd_check")
    )


def _went_unnoticed(report: Report) -> bool:
    """Whether there is an error that raised nothing. One that raised was expected by the test."""
    return any(finding.kind == "silent" or finding.true_gradient for finding in report.errors)


def _options(item: pytest.Item) -> Options:
    options = Options.from_flags(item.config.option, FLAG_PREFIX)
    marker = item.get_closest_marker("autograd_check")
    if marker is None:
        return options
    if marker.args or marker.kwargs.keys() - KEYWORDS.keys():
        pytest.fail(f"the marker takes only these keywords: {MARKER}", pytrace=False)
    try:
        return options.updated(marker.kwargs)
    except TypeError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _boundary(item: pytest.Item) -> CodeType:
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
