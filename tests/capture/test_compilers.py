"""Torch's compilers do not notice the attributes that a check replaces."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from inplace_magic import Report
from tests.capture.helpers import assert_unchanged_and_quiet, labelled
from tests.versions import needs_open_slots, needs_torchscript

FIRST_COMPILE_IN_A_CHECK = """
import torch, inplace_magic

def whole_graph():
    torch.compiler.reset()
    torch.compile(lambda x: torch.sin(1 - x), backend="eager", fullgraph=True)(torch.ones(2))

with inplace_magic.check():
    whole_graph()
with torch.device("cpu"):  # a mode of the user's
    whole_graph()
"""


@pytest.mark.slow
def test_a_first_compile_inside_a_check_causes_no_graph_break_then_or_later():
    subprocess.run([sys.executable, "-c", FIRST_COMPILE_IN_A_CHECK], check=True)


def compiled_whole(layer):
    torch.compiler.reset()
    return torch.compile(layer, backend="eager", fullgraph=True)


def scripted(layer):
    return torch.jit.script(layer)


@pytest.mark.parametrize(
    "compiler", [pytest.param(scripted, marks=needs_torchscript), compiled_whole]
)
def test_a_transformer_layer_can_be_compiled_inside_a_check(compiler):
    def program():
        class Layer(nn.TransformerEncoderLayer):
            """A new class for each run, since TorchScript compiles a class only once."""

        layer = Layer(4, 2, 4, batch_first=True).eval()
        return compiler(layer)(torch.randn(2, 3, 4))

    assert_unchanged_and_quiet(program)


SPOILED_UNDER_COMPILE = """
import torch

def scaled_after_use(x, weight):
    hidden = x * weight
    energy = hidden.pow(3).sum()
    hidden[0] = 0
    return energy + hidden.sum()

def through_a_helper(x, weight):
    return scaled_after_use(x, weight).exp()

torch.compile(through_a_helper, backend="aot_eager")(torch.ones(3), torch.ones(3).requires_grad_())
"""


@pytest.mark.slow
@needs_open_slots
def test_an_error_that_the_compiler_meets_as_it_traces_backward_gets_its_lines(tmp_path):
    """In a process of its own, since a compile that fails changes Python's reference counts."""
    (tmp_path / "train.py").write_text(SPOILED_UNDER_COMPILE)
    command = [sys.executable, "-m", "inplace_magic", "--json", "report.json", "train.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    report = Report.from_dict(json.loads((tmp_path / "report.json").read_text()))
    assert labelled(report, "saved") == ["energy = hidden.pow(3).sum()"]
    assert labelled(report, "write") == ["hidden[0] = 0"]
    # Neither hooks, which break a compiled graph, nor a backward in the middle of the forward.
    assert all("a clone" in fix.title for fix in report.errors[0].fixes)
