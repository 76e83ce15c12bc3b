"""The story that only a comparison with an earlier run can tell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from inplace_magic.diagnose.causes.base import TypedCause
from inplace_magic.report import Cause


@dataclass(frozen=True)
class LostGradient(TypedCause):
    """An edit has made the error go away, and a gradient with it."""

    name: ClassVar[str] = "lost-gradient"

    def reported(self) -> Cause:
        return Cause(self.name, "A backward of the run that failed reached these parameters.")
