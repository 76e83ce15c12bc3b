"""Takes a check into the threads that the checked code starts, and into a pool's tasks."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from inplace_magic.capture.fault_log import FaultLog
from inplace_magic.capture.intercept import packing
from inplace_magic.capture.intercept.mode import Mode
from inplace_magic.capture.monitor import Monitor, this_thread
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.torch_api import modes

Function = Callable[..., Any]


class _Submitting(threading.local):
    """A pool's own threads outlive the check, so only its tasks are followed."""

    on = False


_submitting = _Submitting()


def starting_checked(start: Function) -> Function:
    """Stands in for `Thread.start`."""

    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        monitor = None if _submitting.on else _monitor_to_pass_on()
        try:
            if monitor is not None and thread.ident is None and "run" not in vars(thread):
                run = _followed(monitor, thread.run)
                vars(thread)["run"] = functools.partial(_run_once, thread, run)
            start(thread)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return start_thread


def submitting_checked(submit: Function) -> Function:
    """Stands in for `ThreadPoolExecutor.submit`."""

    @functools.wraps(submit)
    def submit_task(pool: Any, task: Function, /, *args: Any, **kwargs: Any) -> Any:
        monitor = _monitor_to_pass_on()
        if monitor is not None:
            task = _followed(monitor, task)
        try:
            _submitting.on = True
            return submit(pool, task, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            _submitting.on = False

    return submit_task


def _monitor_to_pass_on() -> Monitor | None:
    monitor = this_thread.monitor
    if monitor is None or not monitor.checks.logs or torch.compiler.is_compiling():
        return None
    return monitor


def _followed(starter: Monitor, function: Function) -> Function:
    logs = starter.checks.concerned()
    return functools.partial(_run_checked, starter, logs, function)


def _run_once(thread: threading.Thread, run: Function) -> None:
    try:
        del vars(thread)["run"]
        run()
    except BaseException as error:
        hide_own_frames(error)
        raise


def _run_checked(
    starter: Monitor, logs: list[FaultLog], function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    worker = _begin(starter, logs)
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise
    finally:
        if worker is not None:
            _end(worker)


@guarded
def _begin(starter: Monitor, logs: list[FaultLog]) -> Monitor | None:
    if this_thread.monitor is not None:  # a pool of the user's own, which runs the task at once
        return None
    parent = starter.parent or starter
    worker = Monitor(_run_checked.__code__, parent)
    worker.set_checks(logs)
    parent.workers.add(worker)
    for log in logs:
        if log.has_ended:
            worker.stop_working_for(log)
    worker.mode = Mode(worker)
    this_thread.monitor = worker
    modes.push_mode(worker.mode)
    return worker


@guarded
def _end(worker: Monitor) -> None:
    for log in worker.checks.logs:
        worker.stop_working_for(log)
    worker.set_checks([])
    if worker.parent is not None:
        worker.parent.workers.discard(worker)
    if worker.mode is not None:
        modes.remove_mode(worker.mode)
    packing.pop_own_hooks()
    worker.follower.close()
    this_thread.monitor = worker.mode = None
