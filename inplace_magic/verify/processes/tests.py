"""Gives the fixes in a failed test's report their verdicts."""

from __future__ import annotations

from dataclasses import replace

import pytest

from inplace_magic.options import Options
from inplace_magic.report import Report
from inplace_magic.run.patch import Overlay
from inplace_magic.run.pytest_item import names_of
from inplace_magic.run.terminal import never_fatal
from inplace_magic.run.watcher import VerifiableWatcher
from inplace_magic.verify.processes.jobs import OneTest, Reply
from inplace_magic.verify.processes.rerun import Children, ProcessRerunner
from inplace_magic.verify.runs import StopRule
from inplace_magic.verify.sandbox.workspace import OwnRun, Workspace
from inplace_magic.verify.verdicts import INTERRUPTED, FixJudge, not_run


def verified(
    item: pytest.Item, watcher: VerifiableWatcher, options: Options, call: pytest.CallInfo[None]
) -> Report:
    """After Ctrl-C, pytest reports this test and stops."""
    config, report = item.config, watcher.report
    reporter = config.pluginmanager.get_plugin("terminalreporter")

    def progress(message: str) -> None:
        if reporter:
            reporter.write_line(f"autograd-check: {item.name}: {message}")
            reporter.flush()

    arguments = list(map(str, config.invocation_params.args))
    if hasattr(config.option, "no_cov"):  # pytest-cov starts before any plugin of ours is asked
        arguments.insert(0, "--no-cov")
    has_cache = config.pluginmanager.has_plugin("cacheprovider")
    test = OneTest(arguments, item.path, names_of(item), has_cache)
    cwd = config.invocation_params.dir
    own_run = OwnRun(str(cwd.resolve()), call.start)
    with Workspace.made(config.option.autograd_check_allow_effects, own_run) as workspace:
        children = Children(test, options, workspace, cwd, progress, Reply(seconds=call.duration))
        rerunner = ProcessRerunner(children, Overlay(item.path, {}), StopRule())
        judge = FixJudge(report, watcher.unproven, rerunner)
        try:
            with never_fatal("verify the fixes"):
                report = judge.judged()
        except pytest.fail.Exception as reason:  # a plugin's time limit for the test
            report = not_run(report, str(reason))
    if judge.interrupted:
        item.session.shouldstop = INTERRUPTED
    return replace(report, notes=(*report.notes, *workspace.notes("test")))
