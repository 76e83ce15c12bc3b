"""A torch call off the hot path: it writes, or runs under the user's hooks, or needs copies."""

from __future__ import annotations

from types import FrameType
from typing import Any

from inplace_magic.capture import hooks, nodes, reads, torch_private
from inplace_magic.capture.history import history_of
from inplace_magic.capture.ops import Args, Kwargs, Op, tensor_arguments, tensors_in
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.sites import Call
from inplace_magic.capture.state import Run, context
from inplace_magic.capture.torch_private import next_node_number
from inplace_magic.capture.writes import Writing


class CarefulCall:
    def __init__(self, run: Run, op: Op, args: Args, kwargs: Kwargs) -> None:
        self.run, self.op, self.args, self.kwargs = run, op, args, kwargs
        targets = op.written(args, kwargs)
        if op.role == "unknown" and not targets:
            # A stranger's function may write to any of its arguments.
            targets = tensor_arguments(args, kwargs)
        self.writing = Writing(run, op, targets) if targets else None
        if self.writing is not None:
            self.writing.prepare(args)

        self.call = Call()
        self.call.first_node = next_node_number()
        user_hooks = hooks.user_hooks()
        self.packer = None
        if (run.hooking or user_hooks or targets) and op.role == "compute" and hooks.are_wanted():
            self.packer = hooks.Packer(self.call, user_hooks, self.writing)
        self.recording = context.recording
        if user_hooks is not None and torch_private.is_checkpoint(user_hooks):
            self.recording = reads.of_checkpoint(user_hooks)

    def finish(self, result: Any, made: list[hooks.Saved], caller: FrameType) -> None:
        if context.replaying is not None:
            context.replaying.replay(self.run, self.op, self.args, self.kwargs, result)
        recorded = next_node_number() != self.call.first_node
        if recorded or self.recording or (self.writing is not None and self.writing.matters):
            self._record(result, made, caller, recorded)

    @guarded
    def _record(
        self, result: Any, made: list[hooks.Saved], caller: FrameType, recorded: bool
    ) -> None:
        run, op, call = self.run, self.op, self.call
        run.tracker.place(call, op.name, caller)
        written = [] if self.writing is None or op.role == "unknown" else self.writing.targets
        if recorded:
            run.operations += 1
            tagged = nodes.tag([result, written], call)
            if self.packer is None or not run.hooking:
                run.journal.remember(tagged)
        if self.writing is not None:
            self.writing.finish(call)
        if self.recording is not None:
            for target in written:
                self.recording.disown(target)
            self.recording.record(run, op, call, self.args, self.kwargs, result)
        if made and run.options.copies_saved_tensors:
            self._copy(made, result)

    def _copy(self, made: list[hooks.Saved], result: Any) -> None:
        # The rest are the op's private work space, which backward itself may write to.
        given = tensors_in([result, *self.args, *self.kwargs.values()])
        visible = {history_of(tensor) for tensor in given}
        for saved in made:
            tensor = saved.current()
            if tensor is not None and history_of(tensor) in visible and not saved.is_stale():
                hooks.protect(self.run, saved)
