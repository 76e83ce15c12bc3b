import pytest
import torch

from inplace_magic.capture.torch_api import outside, patches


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

    for target, position in (outside.PATH_READERS | outside.PATH_WRITERS).items():
        assert path in [call[position] for call in arguments_of(target, use_them_all)], target


def test_a_mapped_checkpoint_is_not_written_through(tmp_path):
    torch.save(torch.ones(2), path := str(tmp_path / "file"))
    assert arguments_of(outside.MAP_FILE, lambda: torch.load(path, mmap=True))[0][:2] == (
        path,
        False,
    )


def test_the_store_of_a_group_is_told_its_size():
    def meet():
        next(torch.distributed.rendezvous("tcp://127.0.0.1:0", rank=0, world_size=1))

    assert arguments_of(outside.RENDEZVOUS, meet)[0][2:4] == (0, 1)


def test_inductor_can_be_told_to_start_no_workers():
    from torch._inductor import config

    with config.patch(compile_threads=4):
        with outside.compiling_without_workers():
            assert config.compile_threads == 1
        assert config.compile_threads == 4


@pytest.mark.slow
def test_a_loader_keeps_an_iterator_only_for_persistent_workers():
    loader = torch.utils.data.DataLoader([1], num_workers=1, persistent_workers=True)
    assert outside.kept_iterator(loader) is None
    assert iter(loader) is outside.kept_iterator(loader)
