"""Each run of autograd's engine is told once, and torch gets its own function back."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from inplace_magic.capture.torch_api import patches, reruns
from tests.capture.torch_api.samples import leaf
from tests.versions import needs_torchscript


def told_by(action):
    told = []
    before = torch.autograd._engine_run_backward
    with reruns.backwards_observed(told.append):
        action()
    assert torch.autograd._engine_run_backward is before
    return told


def test_a_backward_is_told_with_its_loss():
    loss = leaf().sum()
    (ended,) = told_by(loss.backward)
    assert isinstance(ended, reruns.EndedBackward)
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
    with reruns.dropout_drawn_alike("cpu"):
        assert dropped(inplace=True) == dropped(inplace=False)
    with reruns.dropout_drawn_alike("cuda"):
        assert dropped(inplace=True) != dropped(inplace=False)
    assert "dropout_" not in vars(torch._VF)


@needs_torchscript
def test_torchscript_still_compiles_dropout():
    with reruns.dropout_drawn_alike("cpu"):
        scripted = torch.jit.script(nn.Dropout(0.5, inplace=True))
    assert set(scripted(torch.ones(100)).tolist()) == {0, 2}


def noting(target, calls):
    def wrap(original):
        def noted(*args, **kwargs):
            calls.append(args)
            return original(*args, **kwargs)

        return noted

    return patches.Patches({target: wrap})


def arguments_of(target, action):
    calls = []
    patched = noting(target, calls)
    patched.install(__name__)
    try:
        action()
    finally:
        patched.uninstall(__name__)
    return calls


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_each_compiled_reader_and_writer_is_given_the_path_at_its_position(tmp_path):
    path, ones = str(tmp_path / "file"), torch.ones(2)

    def use_them_all():
        torch.save(ones, path)
        torch.load(path, mmap=True)
        torch.jit.save(torch.jit.trace(torch.relu, ones), path)
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), ones), path)
        torch.jit.load(path)
        torch._C.PyTorchFileReader(path)

    for target, position in (reruns.PATH_READERS | reruns.PATH_WRITERS).items():
        assert path in [call[position] for call in arguments_of(target, use_them_all)], target


def test_a_mapped_checkpoint_is_not_written_through(tmp_path):
    torch.save(torch.ones(2), path := str(tmp_path / "file"))
    assert arguments_of(reruns.MAP_FILE, lambda: torch.load(path, mmap=True))[0][:2] == (
        path,
        False,
    )


def test_the_store_of_a_group_is_told_its_size():
    def meet():
        next(torch.distributed.rendezvous("tcp://127.0.0.1:0", rank=0, world_size=1))

    assert arguments_of(reruns.RENDEZVOUS, meet)[0][2:4] == (0, 1)


def test_inductor_can_be_told_to_start_no_workers():
    from torch._inductor import config

    with config.patch(compile_threads=4):
        with reruns.compiling_without_workers():
            assert config.compile_threads == 1
        assert config.compile_threads == 4


@pytest.mark.slow
def test_a_loader_keeps_an_iterator_only_for_persistent_workers():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert reruns.kept_iterator(loader) is None
    assert iter(loader) is reruns.kept_iterator(loader)
