"""Begins and ends the confinement of one run: for a whole process, or inside a kernel."""

import contextlib
import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

from inplace_magic.capture import Attribute, Patches, compiling_without_workers
from inplace_magic.verify.sandbox import effects, file_calls, inherited, landlock, members
from inplace_magic.verify.sandbox.file_view import FileView
from inplace_magic.verify.sandbox.members import Confinement, Function, Substitute
from inplace_magic.verify.sandbox.workspace import Scratch

# Python's imports go through these, and should not be slowed.
_BUILT_IN = ("posix", "nt", "_io")

Gates = dict[int, Function]  # what stands in for each function, by that one's id

_until_exit = contextlib.ExitStack()


def confine_process(scratch: Scratch) -> None:
    """For the rest of its life, since threads and `atexit` go on after the program's last line."""
    landlock.restrict(scratch.folder)
    run = Confinement(scratch, FileView(scratch), is_in_kernel=False)
    _confine(run, {}, _until_exit)


@contextlib.contextmanager
def confined_in_kernel(scratch: Scratch) -> Iterator[Gates]:
    """This thread, and those that it starts. The kernel's other threads go on as before."""
    run = Confinement(scratch, FileView(scratch), is_in_kernel=True)
    with contextlib.ExitStack() as undo:
        undo.callback(reset, os.environ, dict(os.environ))
        os.environ.update(scratch.temporary_folders)
        # The hub's client then takes from its cache what the user's own run has put there.
        if hub := sys.modules.get("huggingface_hub.constants"):
            undo.callback(setattr, hub, "HF_HUB_OFFLINE", hub.HF_HUB_OFFLINE)
            vars(hub)["HF_HUB_OFFLINE"] = True
        undo.enter_context(compiling_without_workers())
        undo.enter_context(inherited.set_aside(run))
        # The user's own garbage must be able to close its files, so it is left for later.
        undo.callback(gc.unfreeze)
        gc.freeze()
        gates = _confine(run, inherited.substitutes(), undo)
        undo.callback(gc.collect)  # the run's garbage must not be able to
        yield gates


def _confine(
    run: Confinement, further: dict[Attribute, Substitute], undo: contextlib.ExitStack
) -> Gates:
    substitutes = file_calls.substitutes() | effects.substitutes(confine_process) | further
    substitutes[Attribute("threading", "start", "Thread")] = members.start_as_member
    wraps, gates = {}, {}
    for target, substitute in substitutes.items():
        if target.holder:
            wraps[target] = _method_gate(target, substitute)
        elif module := target.owner():
            original = getattr(module, target.name)
            gates[id(original)] = members.gate(substitute, original)
    wraps |= dict.fromkeys(_names_for(gates), lambda original: gates.get(id(original), original))
    # `shutil` asks these sets what a function can do.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        added = {gates[id(function)] for function in able if id(function) in gates}
        undo.callback(able.difference_update, added)
        able.update(added)
    patches = Patches(wraps)
    undo.callback(patches.uninstall, run)
    patches.install(run)
    undo.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
    sys.dont_write_bytecode = True
    undo.enter_context(effects.sockets_in(run.scratch))
    effects.listen()
    undo.enter_context(members.joined(run))
    return gates


def _method_gate(target: Attribute, substitute: Substitute) -> Callable[[Function], Any]:
    gate = functools.partial(members.gate, substitute)
    if isinstance(inspect.getattr_static(target.owner(), target.name, None), staticmethod):
        return lambda original: staticmethod(gate(original))
    return gate


def _names_for(functions: Gates) -> Iterator[Attribute]:
    """In every module, since many have a name of their own for `open` and its like."""
    for module_name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and module_name not in _BUILT_IN:
            # Not `vars`, which makes a lazy module load.
            names = object.__getattribute__(module, "__dict__").copy()
            yield from (
                Attribute(module_name, name) for name in names if id(names[name]) in functions
            )


def reset(variables: MutableMapping[str, Any], content: dict[str, Any]) -> None:
    """Without emptying it first, since the kernel's other threads go on reading it."""
    for name in variables.keys() - content.keys():
        del variables[name]
    variables.update(content)
