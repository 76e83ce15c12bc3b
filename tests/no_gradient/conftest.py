import textwrap

import pytest

from tests.no_gradient.programs import SETUP


@pytest.fixture
def check(run_cell, check_cell):
    """As `check_cell`, with two layers, a scale, their optimizer and `train` defined."""
    assert run_cell(SETUP).success
    return check_cell


@pytest.fixture
def check_loss(check):
    """Train on the loss that this body of a function returns. Gives the report."""

    def run(body, flags=""):
        indented = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        return check(f"def loss_of():\n{indented}\ntrain(loss_of)", flags)

    return run
