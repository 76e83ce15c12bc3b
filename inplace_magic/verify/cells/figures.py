"""Keeps the figures that an extra run draws from appearing, and the user's from being drawn on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def figures_set_aside() -> Iterator[None]:
    """pyplot starts with no open figure, and those that are open at the end are closed."""
    users_own = {}
    if registry := _registry():
        users_own = dict(registry.figs)
        registry.figs.clear()
    # The inline backend notes on its `show` function what to display when the next cell ends.
    waiting = {}
    if show := _inline_show():
        waiting = dict(vars(show))
        show._to_draw = []
    try:
        yield
    finally:
        if registry := _registry():  # the run may be the first to import pyplot
            if registry.figs:
                registry.destroy_all()
            registry.figs.update(users_own)
        if show := _inline_show():
            vars(show).update({"_to_draw": [], "_draw_called": False}, **waiting)


def _registry() -> Any:
    return getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)


def _inline_show() -> Any:
    return getattr(sys.modules.get("matplotlib_inline.backend_inline"), "show", None)
