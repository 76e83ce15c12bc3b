"""Hears of each optimizer's step, through torch's global hook."""

from __future__ import annotations

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.monitor import Monitor, current_monitor
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.torch_api.nodes import next_node_number


def listen(monitor: Monitor) -> RemovableHandle:
    """After the step, because one with a closure runs its backwards itself."""

    def after_step(optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            _record(monitor, optimizer)

    return register_optimizer_step_post_hook(after_step)


@guarded
def _record(monitor: Monitor, optimizer: torch.optim.Optimizer) -> None:
    if current_monitor() is monitor and monitor.backwards.running is None:
        call = Call(next_node_number())
        monitor.calls.place(call, "step")
        monitor.ledger.after_step(call, optimizer)
        for detector in monitor.detectors:
            detector.after_step(call, optimizer)
