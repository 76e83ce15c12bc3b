"""Finds the lines behind a version error that `torch.compile` meets as it traces backward.

None of the user's code is running then, so the calls are made up from the compiler's graph.
"""

from __future__ import annotations

from torch import Tensor

from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call
from inplace_magic.capture.detectors.stale_search import Match
from inplace_magic.capture.saved.write_log import Culprits, LoggedWrite
from inplace_magic.capture.torch_api import compiling, tensors
from inplace_magic.capture.torch_api.compiling import TracedCall
from inplace_magic.capture.torch_api.nodes import Node


def with_lines(match: Match, saver: Node, calls: CallRecorder) -> Match:
    """`saver` is the node that holds the match's tensor, in the compiler's trial run."""
    traced, traceback = compiling.traced_calls(), compiling.traceback_of(saver)
    for position, saving in enumerate(traced):
        if match.tensor is None or not traceback or saving.traceback != traceback:
            continue
        candidates = saving.results if match.saver.is_result else saving.arguments
        writers = _writers_of_one(candidates, tensors.version(match.tensor), traced[position + 1 :])
        stacks = [compiling.frames_of(each) for each in (saving, *writers)]
        if writers and all(stacks):
            ops = [each.op for each in (saving, *writers)]
            first, *rest = map(calls.imagine, ops, stacks)
            culprits = Culprits(list(map(_logged, rest, writers)), some_unseen=False)
            return Match(match.saver._replace(call=first), match.tensor, culprits)
    return match


def _logged(call: Call, writer: TracedCall) -> LoggedWrite:
    return LoggedWrite(call, recorded=any(each.grad_fn is not None for each in writer.written))


def _writers_of_one(
    candidates: list[Tensor], version: int, later: list[TracedCall]
) -> list[TracedCall]:
    """The calls that write to the one candidate which ends at this version, if there is one."""
    found = []
    for storage in {tensors.storage_of(x) for x in candidates if tensors.version(x) == version}:
        writers = [call for call in later if storage in map(tensors.storage_of, call.written)]
        if writers:
            found.append(writers)
    return found[0] if len(found) == 1 else []
