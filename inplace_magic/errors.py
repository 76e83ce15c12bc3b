"""The errors of the checker itself: a file that it cannot use, and a fault of its own."""

import os

TESTED_TORCHES = "2.9 to 2.16"  # as in docs/limits.md
OWN_FAULT = "inplace-magic met a fault of its own"


class BadFile(Exception):
    """A file cannot be read or written. The message is one line, with its name and the cause."""


class Unpatchable(Exception):
    """Why some edits cannot be made in the files as they are now."""


class UnsupportedTorch(RuntimeError):
    """The installed torch lacks some private API that a check relies on."""

    @classmethod
    def lacking(cls, version: str, what: str) -> "UnsupportedTorch":
        return cls(
            f"inplace-magic cannot check torch {version}, whose private API differs from the one "
            f"it knows ({what}). Upgrade inplace-magic, or use torch {TESTED_TORCHES}."
        )


def is_strict() -> bool:
    """Whether a fault in the checker should raise, as it must in our tests."""
    return bool(os.environ.get("INPLACE_MAGIC_STRICT"))


def own_fault_note(error: Exception) -> str:
    """A fault in the checker is a note for users, and an exception in our tests."""
    if is_strict():
        raise error
    return (
        f"{OWN_FAULT} ({type(error).__name__}: {error}). "
        "Your code ran as usual, but this report may be incomplete."
    )
