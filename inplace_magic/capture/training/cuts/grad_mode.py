"""Where grad mode went off. It is recorded in every step, so it reads no more than a few frames."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import NamedTuple

from inplace_magic.capture.calls.stack import outward_from
from inplace_magic.capture.torch_api import cuts
from inplace_magic.capture.torch_api.frames import passes_call_on
from inplace_magic.code import source


class Switch(NamedTuple):
    """The instruction outside torch that switched it off."""

    code: CodeType
    offset: int
    callee: CodeType | None  # the function of torch's that it called


class GradMode:
    """The switch that is in force."""

    def __init__(self) -> None:
        self.switch: Switch | None = None
        self.is_for_a_step = False  # an optimizer has switched it off, to update its parameters

    def went_off(self, frame: FrameType) -> None:
        if frame.f_code.co_name == "__exit__":
            return  # of an `enable_grad` block, after which the earlier switch holds again
        callee = None
        self.is_for_a_step = False
        for each in outward_from(frame):
            code = each.f_code
            if cuts.is_optimizer(code):
                self.switch, self.is_for_a_step = None, True
                return
            if source.origin_of(code.co_filename) != "torch" and not passes_call_on(code):
                self.switch = Switch(code, each.f_lasti, callee)
                return
            callee = code

    def went_on(self, frame: FrameType) -> None:
        if frame.f_code.co_name != "__enter__":
            self.switch, self.is_for_a_step = None, False
