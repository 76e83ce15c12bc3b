"""`pytest --autograd-check` and `@pytest.mark.autograd_check`.

pytest loads this into every run of every project, so it imports torch only for a checked test.
Its hook wrappers are of the old style, which any pytest accepts.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from inplace_magic.options import KEYWORDS, Options, add_flags
from inplace_magic.own_faults import UnsupportedTorch
from inplace_magic.programs.pytest_item import RERUN_PLUGIN, boundary_of, namespace_of
from inplace_magic.report import Report

if TYPE_CHECKING:
    from inplace_magic.watcher import VerifiableWatcher

TITLE = "autograd-check"
FLAG_PREFIX = "autograd-check-"
MARKER = f"autograd_check({', '.join(f'{name}={value!r}' for name, value in KEYWORDS.items())})"

_WATCHER: pytest.StashKey[VerifiableWatcher] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(TITLE, "in-place writes that break a PyTorch backward pass")
    group.addoption("--autograd-check", action="store_true", help="Check every test.")
    group.addoption(
        "--autograd-check-verify",
        action="store_true",
        help="Check every test. Run one that fails again with each fix, and compare its gradients "
        "with the true ones.",
    )
    group.addoption(
        "--autograd-check-fail-on-warning",
        action="store_true",
        help="Check every test, and fail one that has a warning, such as a parameter that never "
        "gets a gradient.",
    )
    add_flags(group.addoption, FLAG_PREFIX)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: check this test for harmful in-place writes")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not _is_checked(item):
        yield
        return
    from inplace_magic.watcher import VerifiableWatcher

    watcher = VerifiableWatcher(
        _options(item), boundary=boundary_of(item), namespace=namespace_of(item)
    )
    try:
        watcher.start()
    except UnsupportedTorch as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    try:
        yield
    finally:
        watcher.stop()
        item.stash[_WATCHER] = watcher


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
    watcher = item.stash.get(_WATCHER, None)
    if watcher is None:
        yield
        return
    del item.stash[_WATCHER]
    report = watcher.report
    warnings_fail = bool(report.warnings and item.config.option.autograd_check_fail_on_warning)
    fails_it = call.excinfo is None and (warnings_fail or _went_unnoticed(report))
    if report.errors and (fails_it or _has_failed(item, call)):
        report = _with_verdicts(item, watcher, call.duration)
    if fails_it:
        # Before pytest makes its report, so that `xfail` and other plugins see a failure.
        with pytest.raises(pytest.fail.Exception) as failure:
            pytest.fail(str(report), pytrace=False)
        call.excinfo = failure
    result = (yield).get_result()
    # A result that has passed may yet become a failure, by one of its subtests.
    if report.warnings and result.passed:
        result.autograd_warning = str(report)
    if report.errors or report.warnings:
        result.autograd_check = str(report)  # an attribute travels from a pytest-xdist worker
        if not (fails_it and call.excinfo is failure) and hasattr(result.longrepr, "addsection"):
            result.longrepr.addsection(TITLE, result.autograd_check)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    tests: dict[str, list[str]] = {}
    for result in terminalreporter.stats.get("failed", ()):
        if diagnosis := getattr(result, "autograd_check", None):
            tests.setdefault(diagnosis, []).append(result.nodeid)
    for result in terminalreporter.stats.get("passed", ()):
        if diagnosis := getattr(result, "autograd_warning", None):
            tests.setdefault(diagnosis, []).append(result.nodeid)
    if tests:
        terminalreporter.section(TITLE)
    for diagnosis, names in tests.items():
        for name in names:
            terminalreporter.line(name, bold=True)
        terminalreporter.line(f"{diagnosis}\n")


def _is_checked(item: pytest.Item) -> bool:
    if item.config.pluginmanager.has_plugin(RERUN_PLUGIN):
        return False
    option = item.config.option
    every_test = option.autograd_check or option.autograd_check_verify
    every_test = every_test or option.autograd_check_fail_on_warning
    return bool(every_test or item.get_closest_marker("autograd_check"))


def _has_failed(item: pytest.Item, call: pytest.CallInfo[None]) -> bool:
    # pytest keeps the exception of a `unittest.TestCase` on the item, until it makes the report.
    return bool(call.excinfo or getattr(item, "_excinfo", None))


def _with_verdicts(item: pytest.Item, watcher: VerifiableWatcher, seconds: float) -> Report:
    if not item.config.option.autograd_check_verify:
        return watcher.report
    from inplace_magic.verify.processes.tests import verified

    return verified(item, watcher, _options(item), seconds)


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
