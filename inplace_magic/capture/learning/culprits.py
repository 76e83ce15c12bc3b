"""The calls that keep a gradient back, and the losses that miss it. They hold no tensor."""

from __future__ import annotations

import functools
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from inplace_magic.capture.calls.sites import Call, Instruction, Site
from inplace_magic.capture.evidence.outline import UNMARKED, Mark, Strand
from inplace_magic.capture.torch_api.frames import passes_call_on
from inplace_magic.report import TensorInfo
from inplace_magic.source import lookup
from inplace_magic.trace import Items, Way


class Switch(NamedTuple):
    """The instruction outside torch that switched grad mode off."""

    code: CodeType
    offset: int
    callee: CodeType | None  # the function of torch's that it called


@dataclass
class Loss:
    """What one backward started from."""

    call: Call
    previous: int  # the time of the same site's backward before it
    mark: Mark = UNMARKED
    strands: list[Strand] = field(default_factory=list)
    parameters: int = 0  # those that it reaches
    accumulates: bool = True


@dataclass(eq=False)
class Culprit:
    """One call's part in a gradient that does not arrive."""

    way: Way
    call: Call
    strands: list[Strand] = field(default_factory=list)  # what lies behind it
    parameters: int = 0  # behind the inputs that had a graph. None for a value that was cut already
    module: int | None = None  # it is the call of this one of the site's modules, and not the op
    switch: Switch | None = None
    given: TensorInfo | None = None
    items: Items = ""

    # Filled in on a copy, when it is blamed.
    loss: Loss | None = None  # on the way to which it lies
    later: Sequence[Culprit] = ()
    relied_on: bool = False
    rival: Call | None = None  # another backward, which goes through the graph behind it

    @property
    def line(self) -> Instruction:
        """Equal for those that one change of the source would take away."""
        if self.switch is not None:
            return id(self.switch.code), self.switch.offset
        code, offset = blamed_frame(self.call.site)
        return id(code), offset


@dataclass(eq=False)
class Origin(Culprit):
    """The runs of one site between two backwards, whose values carry its bit in their marks."""

    bit: int = 0
    before: Mark = UNMARKED  # of its inputs
    runs: int = 0
    is_entry: bool = False  # no cut, but an op that took a number or an array which a cut may give
    took_array: bool = False  # for an entry

    @property
    def leaves_torch(self) -> bool:
        return self.way in ("number", "numpy")


@dataclass
class Explanation:
    """Some parameters, and why they go without."""

    parameters: int
    culprits: list[Culprit] = field(default_factory=list)
    suspects: list[Culprit] = field(default_factory=list)  # these cut too, and may be meant to
    loss: Loss | None = None


@functools.lru_cache(maxsize=4096)
def blamed_frame(site: Site) -> tuple[CodeType | None, int]:
    for code, offset in reversed(site.frames):
        is_torch = passes_call_on(code) or lookup.origin_of(code.co_filename) == "torch"
        if not (is_torch or is_pythons_own(code.co_filename)):
            return code, offset
    return None, 0


def is_pythons_own(filename: str) -> bool:
    """As `copy.py` is, which only passes the user's call on."""
    return filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
