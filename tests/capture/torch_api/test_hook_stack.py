"""The stack of saved-tensor hooks."""

import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.torch_api import hook_stack
from tests.capture.torch_api.samples import inside_grad, leaf


def test_only_the_pair_on_top_is_used_and_it_stays_with_the_tensor():
    below = (lambda tensor: 1 / 0, lambda packed: 1 / 0)
    ours = (lambda tensor: "packed", lambda packed: torch.zeros(3))
    angle = leaf()
    assert hook_stack.top_hooks() is None
    with saved_tensors_hooks(*below):
        hook_stack.push_hooks(*ours)
        try:
            assert hook_stack.top_hooks() == ours
            result = angle.sin()
        finally:
            hook_stack.pop_hooks()
        assert hook_stack.top_hooks() == below
    result.sum().backward()
    assert angle.grad.tolist() == [1, 1, 1]


def test_a_hook_switches_off_the_version_check():
    with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        result = leaf().exp()
    result.detach().add_(1)
    result.sum().backward()


def test_hooks_are_not_allowed_where_torch_has_disabled_them():
    assert hook_stack.hooks_allowed()
    assert not inside_grad(lambda _: hook_stack.hooks_allowed())
    with disable_saved_tensors_hooks("not here"):
        assert not hook_stack.hooks_allowed()


def test_a_checkpoints_hooks_are_told_from_others():
    def look(tensor):
        seen.append(hook_stack.is_checkpoint(hook_stack.top_hooks()))
        return tensor

    seen = []
    checkpoint(look, leaf(), use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        look(None)
    assert seen == [True, False]
