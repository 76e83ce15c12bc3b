"""`pytest --autograd-check` and `@pytest.mark.autograd_check`.

pytest loads this into every run of every project, so it imports torch only for a checked test.
Its hook wrappers are of the old style, which any pytest accepts.
"""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from inplace_magic.errors import UnsupportedTorch
from inplace_magic.options import KEYWORDS, Options, add_flags
from inplace_magic.quantities import counted
from inplace_magic.report import Report
from inplace_magic.run.pytest_item import RERUN_PLUGIN, boundary_of, namespace_of

if TYPE_CHECKING:
    from inplace_magic.run.watcher import VerifiableWatcher

TITLE = "autograd-check"
FLAG_PREFIX = "autograd-check-"
MARKER = f"autograd_check({', '.join(f'{name}={value!r}' for name, value in KEYWORDS.items())})"

# An attribute of the item, since pytest 6 has no stash.
_WATCHER = "_autograd_check_watcher"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(TITLE, "in-place writes that break a PyTorch backward pass")
    add_switch = functools.partial(group.addoption, action="store_true")
    add_switch("--autograd-check", help="Check every test, as --autograd-check-verify does too.")
    add_switch(
        "--autograd-check-fail-on-warning",
        help="Check every test, and fail one that has a warning, such as a parameter that never "
        "gets a gradient.",
    )
    add_flags(group.addoption, FLAG_PREFIX)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: check this test for harmful in-place writes")
    if config.option.autograd_check_allow_effects and not config.option.autograd_check_verify:
        raise pytest.UsageError("--autograd-check-allow-effects needs --autograd-check-verify")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not _is_checked(item):
        yield
        return
    from inplace_magic.run.watcher import VerifiableWatcher

    watcher = VerifiableWatcher(_options(item))
    try:
        watcher.start(boundary_of(item), namespace_of(item))
    except UnsupportedTorch as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    try:
        outcome = yield
        if outcome.excinfo is not None:
            watcher.explains(outcome.excinfo[1])
    finally:
        watcher.stop()
        setattr(item, _WATCHER, watcher)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if _is_checked(item):
        _options(item)  # a wrong marker is then an error of this test alone


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    watcher: VerifiableWatcher | None = vars(item).pop(_WATCHER, None)
    if watcher is None:
        yield
        return
    report = watcher.report
    warnings_fail = bool(report.warnings and item.config.option.autograd_check_fail_on_warning)
    fails_it = call.excinfo is None and (warnings_fail or _went_unnoticed(report))
    has_failed = fails_it or _has_failed(item, call)
    if report.errors and has_failed and item.config.option.autograd_check_verify:
        from inplace_magic.verify.processes.tests import verified

        report = verified(item, watcher, _options(item), call)
    if fails_it:
        first, *_ = report.errors + report.warnings  # the diagnosis follows in its own section
        # Before pytest makes its report, so that `xfail` and other plugins see a failure.
        with pytest.raises(pytest.fail.Exception) as failure:
            pytest.fail(f"{TITLE}: {first.message}", pytrace=False)
        call.excinfo = failure
    result = (yield).get_result()
    result.autograd_backwards = report.backwards  # an attribute travels from a pytest-xdist worker
    # A result that has passed may yet become a failure, by one of its subtests.
    if report.warnings and result.passed:
        result.autograd_warning = str(report)
    if report.errors or report.warnings:
        result.autograd_check = str(report)
        if hasattr(result.longrepr, "addsection"):  # for JUnit files and editors
            result.longrepr.addsection(TITLE, result.autograd_check)


# A wrapper, so that it runs before pytest prints the failures, and again after.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: Any) -> Generator[None, Any, None]:
    tests: dict[str, list[str]] = {}
    for result in terminalreporter.stats.get("failed", ()):
        if diagnosis := getattr(result, "autograd_check", None):
            tests.setdefault(diagnosis, []).append(result.nodeid)
            _refer_to_summary(result)
    for result in terminalreporter.stats.get("passed", ()):
        if diagnosis := getattr(result, "autograd_warning", None):
            tests.setdefault(diagnosis, []).append(result.nodeid)
    yield
    if tests:
        terminalreporter.section(TITLE)
    for diagnosis, names in tests.items():
        for name in names:
            terminalreporter.line(name, bold=True)
        terminalreporter.line(f"{diagnosis}\n")
    _say_what_was_checked(terminalreporter)


def _refer_to_summary(result: Any) -> None:
    """Many tests can share one diagnosis, which the terminal shows only once."""
    sections = getattr(result.longrepr, "sections", [])
    for index, (title, _, separator) in enumerate(sections):
        if title == TITLE:
            sections[index] = title, "The diagnosis is at the end of the output.", separator


def _say_what_was_checked(terminalreporter: Any) -> None:
    """A suite that never calls backward passes too, and that must not look like an all-clear."""
    backwards: dict[str, int] = {}
    for results in terminalreporter.stats.values():
        for result in results:
            if hasattr(result, "autograd_backwards"):
                backwards[result.nodeid] = result.autograd_backwards
    config = terminalreporter.config
    if not backwards and (config.option.collectonly or not _checks_every_test(config)):
        return
    total = sum(backwards.values())
    line = (
        f"{TITLE}: checked {counted(len(backwards), 'test')} and {counted(total, 'backward call')}"
    )
    if not total:
        line += ", so no gradient was tested"
    terminalreporter.line(line, yellow=not total)


def _is_checked(item: pytest.Item) -> bool:
    if item.config.pluginmanager.has_plugin(RERUN_PLUGIN):
        return False
    return _checks_every_test(item.config) or bool(item.get_closest_marker("autograd_check"))


def _checks_every_test(config: pytest.Config) -> bool:
    flags = ("autograd_check", "autograd_check_verify", "autograd_check_fail_on_warning")
    return any(map(config.getoption, flags)) and not config.pluginmanager.has_plugin(RERUN_PLUGIN)


def _has_failed(item: pytest.Item, call: pytest.CallInfo[None]) -> bool:
    # pytest keeps the exception of a `unittest.TestCase` on the item, until it makes the report.
    return bool(call.excinfo or getattr(item, "_excinfo", None))


def _went_unnoticed(report: Report) -> bool:
    """Whether there is an error that raised nothing. One that raised was expected by the test."""
    return any(not finding.traits.raises or finding.true_gradient for finding in report.errors)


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
