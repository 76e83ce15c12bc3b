"""Gives the package its dependencies, since no marker can say where pygraphviz has a wheel."""

import platform
import sys
import sysconfig
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


def has_wheel_of_pygraphviz() -> bool:
    """Elsewhere its build needs Graphviz's headers, and the pictures come from `dot`."""
    is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    return not (is_musl or sysconfig.get_config_var("Py_GIL_DISABLED"))


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = list(self.config["dependencies"])
        if has_wheel_of_pygraphviz():
            metadata["dependencies"].append(self.config["pygraphviz"])
