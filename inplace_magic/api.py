"""`check()`: the entry point for Python code."""

from collections.abc import Iterable

from inplace_magic.options import Options
from inplace_magic.run.watcher import Watcher


def check(
    deep: bool = False,
    keep_going: bool = False,
    eager: bool = False,
    ignore: str | Iterable[str] = (),
) -> Watcher:
    """Check a block, as `with check() as watcher:`, or each call of a function, as `@check()`.

    `deep` compares the contents of every saved tensor, which finds writes from outside torch.
    `keep_going` runs past spoiled tensors, with their true values. `eager` runs compiled code
    uncompiled. `ignore` names modules whose silent writes or cuts are deliberate: Python modules,
    or `nn.Module`s by their class name or their path, such as `"model.layers.0"`.
    """
    if callable(deep):
        raise TypeError("as a decorator, check needs its brackets: @check()")
    keywords = {"deep": deep, "keep_going": keep_going, "eager": eager, "ignore": ignore}
    return Watcher(Options().updated(keywords))
