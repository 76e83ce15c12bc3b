"""Marks for tests of what only some Pythons or torches have."""

import pytest
import torch

from inplace_magic.capture.torch_api.slots import SLOTS_ARE_OPEN

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
needs_open_slots = pytest.mark.skipif(
    not SLOTS_ARE_OPEN, reason="this torch shows what a slot holds only by unpacking it"
)
