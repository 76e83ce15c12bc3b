"""Each run of autograd's engine is told once, and torch gets its own function back."""

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.torch_api import engine
from tests.capture.torch_api.samples import leaf


def told_by(action):
    told = []
    before = torch.autograd._engine_run_backward
    with engine.backwards_observed(told.append):
        action()
    assert torch.autograd._engine_run_backward is before
    return told


def test_a_backward_is_told_with_its_loss():
    loss = leaf().sum()
    (ended,) = told_by(loss.backward)
    assert isinstance(ended, engine.EndedBackward)
    assert ended.request.outputs[0] is loss and ended.request.accumulates
    assert (tuple(ended.returned), ended.nested) == ((), False)


def test_a_grad_that_was_imported_by_name_is_told_with_its_result():
    weight = leaf()
    (ended,) = told_by(lambda: grad((2 * weight).sum(), weight))
    assert ended.returned[0].tolist() == [2, 2, 2] and not ended.request.accumulates


def test_a_backward_that_raises_has_returned_nothing():
    def fail():
        with pytest.raises(RuntimeError, match="inplace"):
            leaf().exp().add_(1).sum().backward()

    (ended,) = told_by(fail)
    assert ended.returned is None


def test_the_backward_of_a_reentrant_checkpoint_is_nested():
    loss = checkpoint(torch.sin, leaf(), use_reentrant=True).sum()
    assert [each.nested for each in told_by(loss.backward)] == [True, False]
