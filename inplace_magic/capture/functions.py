"""Custom autograd Functions, whose `apply` the function mode does not see.

Their saved tensors stay unhooked, so that `ctx.saved_tensors[0] is param` holds. We watch them
from the side, and check them as their node is about to run.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from inplace_magic.capture import hooks, incidents, nodes, refusals, torch_private
from inplace_magic.capture.ops import Args, Kwargs, tensors_in
from inplace_magic.capture.reads import Reads
from inplace_magic.capture.safety import guarded, hide_own_frames
from inplace_magic.capture.sites import Call
from inplace_magic.capture.state import Run, context, current_run
from inplace_magic.capture.torch_private import Node
from inplace_magic.capture.watch import Watch

_WATCHED = "inplace_magic_watched"


def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for torch's own `apply` during a check."""
    try:
        run = None if torch.compiler.is_compiling() else _run_to_tell()
        if run is None:
            return torch_private.apply_function(cls, args, kwargs)
        return _apply_watched(run, cls, args, kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise


@guarded
def _run_to_tell() -> Run | None:
    idle = (
        not torch.is_grad_enabled()
        or torch_private.in_transform()
        or torch_private.is_jit_tracing()
    )
    return None if idle else current_run()


def _apply_watched(run: Run, cls: type, args: Args, kwargs: Kwargs) -> Any:
    call = Call()
    call.first_node = torch_private.next_node_number()
    packer, reads = _begin(run, cls, call) or (None, None)
    outer = context.recording
    try:
        if reads is not None:
            context.recording, run.fast = reads, False
        if packer is not None:
            torch_private.push_hooks(packer.pack, hooks.unpack)
        result = torch_private.apply_function(cls, args, kwargs)
    except RuntimeError as error:
        refusals.explain(run, error, cls.__name__, list(tensors_in(args)), [], sys._getframe())
        raise
    finally:
        context.recording = outer
        run.choose_path()
        made = hooks.pop(packer)
    _end(run, call, result, reads, made)
    return result


for _function in (apply, _apply_watched, torch_private.apply_function):
    torch_private.never_compile(_function, callees=False)


@guarded
def _begin(run: Run, cls: type, call: Call) -> tuple[hooks.Packer | None, Reads | None]:
    run.tracker.place(call, cls.__name__, sys._getframe(2))
    if _is_compiled(cls):
        run.compiled = True
        return None, None
    user_hooks = hooks.user_hooks()
    packer = hooks.Packer(call, user_hooks, None) if user_hooks else None
    return packer, Reads(checkpoint=True) if "Checkpoint" in cls.__name__ else None


@guarded
def _end(run: Run, call: Call, result: Any, reads: Reads | None, made: list[hooks.Saved]) -> None:
    for saved in made if run.options.copies_saved_tensors else ():
        hooks.protect(run, saved)
    tagged = nodes.tag(result, call)
    run.operations += bool(tagged)
    for node in {tensor.grad_fn for tensor in tagged}:
        if torch_private.is_custom_node(node):
            watch_node(run, node, call, reads)
    run.journal.remember(tagged)


def watch_node(run: Run, node: Node, call: Call | None, reads: Reads | None = None) -> None:
    compiled = _is_compiled(torch_private.custom_function_of(node))
    if node.metadata.get(_WATCHED):
        return
    node.metadata[_WATCHED] = True
    opaque = not torch_private.SLOTS_ARE_OPEN and hooks.user_hooks() is not None
    watches = [] if opaque else _watch_slots(run, node, call, compiled)
    if reads is None and not compiled:
        reads = _watch_attributes(run, node, call)
    if watches or reads:
        guard = _NodeGuard(watches, reads)
        node.register_prehook(guard.before)
        node.register_hook(guard.after)


def _watch_slots(run: Run, node: Node, call: Call | None, compiled: bool) -> list[Watch]:
    slots = nodes.intact_slots(node)
    if run.options.keep_going and torch_private.hooks_allowed():
        for saved in hooks.hook_slots(slots, call):
            hooks.protect(run, saved)
        return []
    watches = []
    for slot in slots:
        watch = Watch()
        watch.describe(slot, call)
        watch.values_unused = compiled  # its slots include BatchNorm's statistics, unmarked
        watch.follow(slot.content)
        if run.options.deep and not compiled:
            hooks.protect(run, watch)
        watches.append(watch)
    return watches


def _watch_attributes(run: Run, node: Node, call: Call | None) -> Reads | None:
    reads = None
    for name, value in vars(node).items():
        for tensor in tensors_in(list(value.values()) if type(value) is dict else value):
            if torch_private.is_dense(tensor):
                watch = Watch()
                watch.call, watch.route, watch.slot = call, "attribute", name
                watch.node, watch.node_number = node.name(), torch_private.node_number(node)
                # A result on `ctx` is already in a cycle with its node, which gc can break only
                # if we stay out of it.
                watch.is_result = tensor.grad_fn is node
                watch.tensor = tensor.detach() if watch.is_result else tensor
                reads = reads or Reads(checkpoint=False)
                reads.add(run, watch, tensor)
    return reads


class _NodeGuard:
    def __init__(self, watches: list[Watch], reads: Reads | None) -> None:
        self.watches = watches
        self.reads = reads
        self.outer: Reads | None = None

    @guarded
    def before(self, _gradients: object) -> None:
        run = current_run()
        if run is None:
            return
        for watch in self.watches:
            tensor = watch.tensor
            if tensor is None or watch.is_stale() or watch.doomed:
                continue
            if watch.differs_from(tensor):
                watch.needed = True
                incidents.submit(run, incidents.silent(watch, tensor))
        if self.reads is not None:
            self.reads.begin_replay()
            self.outer, context.replaying = context.replaying, self.reads

    @guarded
    def after(self, *_gradients: object) -> None:
        if self.reads is not None and context.replaying is self.reads:
            context.replaying, self.outer = self.outer, None
        if not torch_private.backward_keeps_graph():
            for watch in self.watches:
                watch.release()
            if self.reads is not None:
                self.reads.release()


def _is_compiled(function: type) -> bool:
    return function.__module__.startswith(("torch._functorch", "torch._dynamo", "torch._inductor"))
