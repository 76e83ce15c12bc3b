"""`F.dropout` finds its in-place kernel where we replace it."""

import torch
from torch import nn

from inplace_magic.capture.torch_api import dropout
from tests.versions import needs_torchscript


def dropped(inplace):
    torch.manual_seed(0)
    weight = torch.ones(100, requires_grad=True)
    given = weight * 2
    result = nn.Dropout(0.5, inplace)(given)
    assert (result is given) == inplace
    result.sum().backward()
    return result.tolist(), weight.grad.tolist()


def test_the_two_forms_agree_even_where_one_is_fused(monkeypatch):
    def fused(tensor, p, train):
        return tensor * (torch.rand_like(tensor).flip(0) > p) / (1 - p)

    monkeypatch.setattr(torch, "dropout", fused)
    monkeypatch.setitem(vars(torch._VF), "dropout", fused)
    assert dropped(inplace=True) != dropped(inplace=False)
    with dropout.dropout_drawn_alike("cpu"):
        assert dropped(inplace=True) == dropped(inplace=False)
    with dropout.dropout_drawn_alike("cuda"):
        assert dropped(inplace=True) != dropped(inplace=False)
    assert "dropout_" not in vars(torch._VF)


@needs_torchscript
def test_torchscript_still_compiles_dropout():
    with dropout.dropout_drawn_alike("cpu"):
        scripted = torch.jit.script(nn.Dropout(0.5, inplace=True))
    assert set(scripted(torch.ones(100)).tolist()) == {0, 2}
