"""The options of a check: their flags, their help, and their only validation.

Each field of `Options` is a flag of the magic, of the command line and of pytest, and a keyword
of the pytest marker. `check()` spells the same keywords out, for editors and type checkers.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

# Only before the first dot or bracket: a ModuleDict's or a dict's key may have a slash.
_FILE_PATH = re.compile(r"\.|[^.\[]*[/\\]")
_DICT_KEY = re.compile(r"""\[(?:"([^"]*)"|(?!-?\d+\])([^\]'"]+))\]""")

_VERIFY_FLAGS = {
    "verify": "Run the code again with each fix, and compare its gradients with the true ones.",
    "allow-effects": "Let the extra runs of a verification write, connect and start programs. "
    "They can then overwrite or delete your checkpoints.",
}


class NotAModuleName(ValueError, argparse.ArgumentTypeError):
    """Of the errors of a flag's value, argparse shows the words only for the second kind."""


def _switch(help_text: str) -> bool:
    return field(default=False, metadata={"action": "store_true", "help": help_text})


def _module_name(name: str) -> str:
    if not name.strip():
        raise NotAModuleName(f"{name!r} is blank, and not a module's name, such as package.ema")
    if name.endswith(".py") or _FILE_PATH.match(name):
        raise NotAModuleName(
            f"{name!r} looks like a file, and not a module's name, such as package.ema"
        )
    return name


@dataclass(frozen=True, slots=True)
class Options:
    """How to check. A field's metadata is what argparse needs to make its flag."""

    deep: bool = _switch(
        "Compare the contents of every saved tensor. Slower, and finds writes made outside "
        "torch, such as through NumPy."
    )
    keep_going: bool = _switch(
        "Do not stop at a spoiled tensor: run on with the true gradients and report every "
        "write. Keeps a copy of each saved tensor."
    )
    eager: bool = _switch(
        "Run compiled code uncompiled, so that a write inside torch.compile gets its line."
    )
    ignore: tuple[str, ...] = field(
        default=(),
        metadata={
            "action": "append",
            "default": [],
            "type": _module_name,
            "metavar": "MODULE",
            "help": "Accept a module's silent writes and cuts as deliberate. Name a Python module, "
            "or an nn.Module by its class or its path, such as model.layers.0. Repeatable.",
        },
    )

    @property
    def copies_saved_tensors(self) -> bool:
        return self.deep or self.keep_going

    @classmethod
    def from_flags(cls, parsed: argparse.Namespace, prefix: str = "") -> Options:
        """The options in what a parser made of the flags of `add_flags`."""
        given = {}
        for option in fields(cls):
            given[option.name] = getattr(parsed, (prefix + option.name).replace("-", "_"))
        return cls().updated(given)

    def updated(self, keywords: Mapping[str, object]) -> Options:
        """These options, with switches overridden and names added to `ignore`.

        Raises `TypeError` or `ValueError` for an unknown keyword, or for what is no module's name.
        """
        changes: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword == "ignore":
                changes[keyword] = (*self.ignore, *_names(value))
            else:
                changes[keyword] = bool(value)
        return replace(self, **changes)


KEYWORDS = {option.name: option.default for option in fields(Options)}


def add_flags(add_argument: Callable[..., object], prefix: str = "") -> None:
    """Declare the flags that every host has, through argparse's `add_argument` or pytest's."""
    for option in fields(Options):
        add_argument(f"--{prefix}{option.name.replace('_', '-')}", **option.metadata)
    for name, help_text in _VERIFY_FLAGS.items():
        add_argument(f"--{prefix}{name}", action="store_true", help=help_text)


def _names(given: object) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    names = []
    for name in given:
        if not isinstance(name, str):
            raise TypeError("ignore takes the names of modules, such as 'mypackage.quantise'")
        names.append(_module_name(name))
        # A module's path is spelled `nets['g']`, and a shell or the magic makes that `nets[g]`.
        quoted = _DICT_KEY.sub(lambda key: f"[{key[1] or key[2]!r}]", name)
        if quoted != name:
            names.append(quoted)
    return names
