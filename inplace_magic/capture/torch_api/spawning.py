"""Where `torch.multiprocessing` starts a child, and where a child learns its rank."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from inplace_magic.capture.torch_api.patches import Patches, Target

# Runs in the child, in place of `function(index, *arguments)`, and is given all three.
_Runner = Callable[..., object]

# `spawn` and `start_processes` look both up at each call, so it does not matter how they were
# imported. The first is each child's target, and the second is made once all have started.
_MODULE = "torch.multiprocessing.spawn"
_CHILD_MAIN = Target(_MODULE, "_wrap")
_STARTED = Target(_MODULE, "__init__", "ProcessContext")
_SET_DEFAULT_GROUP = Target("torch.distributed.distributed_c10d", "_update_default_pg")


@contextlib.contextmanager
def spawned_through(runner: _Runner, on_start: Callable[[int], object]) -> Iterator[None]:
    """Have each child of `spawn` or `start_processes` call `runner`, which must be picklable.

    `on_start` is told in the parent how many children a call has started.
    """

    def counting(original: Any) -> Any:
        @functools.wraps(original)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            on_start(len(self.processes))

        return __init__

    wraps = {_CHILD_MAIN: lambda original: _ChildMain(runner, original), _STARTED: counting}
    if isinstance(getattr(_CHILD_MAIN.owner(), _CHILD_MAIN.name, None), _ChildMain):
        wraps = {}  # a forked child has inherited both
    with _patched(Patches(wraps)):
        yield


@contextlib.contextmanager
def rank_observed(on_rank: Callable[[int], object]) -> Iterator[None]:
    """Tell of this process's rank when it joins a group. Torch forgets it with the group."""

    def telling(original: Any) -> Any:
        def set_default_group(group: Any) -> None:
            original(group)
            if hasattr(group, "rank"):
                on_rank(group.rank())

        return set_default_group

    with _patched(Patches({_SET_DEFAULT_GROUP: telling})):
        yield


class _ChildMain:
    """Stands in for the target of a child. Torch's own still hands errors to the parent."""

    def __init__(self, runner: _Runner, original: Any = None) -> None:
        self._runner = runner
        self._original = original

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would look for the original under its name, and find this object there.
        return _ChildMain, (self._runner,)

    def __call__(self, function: Any, *rest: Any) -> None:
        original = self._original or importlib.import_module(_MODULE)._wrap
        original(functools.partial(self._runner, function), *rest)


@contextlib.contextmanager
def _patched(patches: Patches) -> Iterator[None]:
    patches.install(patches)
    try:
        yield
    finally:
        patches.uninstall(patches)
