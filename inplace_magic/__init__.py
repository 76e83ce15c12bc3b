"""Names the line whose in-place write broke a PyTorch backward pass.

In IPython: `%load_ext inplace_magic`, then `%%autograd_check` on top of the failing cell.
Elsewhere: `with inplace_magic.check():`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from inplace_magic.errors import UnsupportedTorch
from inplace_magic.report import Report, ReportError

if TYPE_CHECKING:
    from inplace_magic.api import check
    from inplace_magic.explorer import explore
    from inplace_magic.magic import load_ipython_extension, unload_ipython_extension
    from inplace_magic.run.watcher import last_report

__all__ = [
    "Report",
    "ReportError",
    "UnsupportedTorch",
    "check",
    "explore",
    "last_report",
    "load_ipython_extension",
    "unload_ipython_extension",
]

# Imported on first use: pytest loads this package in every run, checked or not.
_HOMES = {
    "check": "api",
    "last_report": "run.watcher",
    "explore": "explorer",
    "load_ipython_extension": "magic",
    "unload_ipython_extension": "magic",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
