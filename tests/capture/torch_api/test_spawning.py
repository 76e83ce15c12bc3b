import multiprocessing
import pickle
import sys

import pytest
import torch
import torch.distributed as dist

from inplace_magic.capture.torch_api import spawning


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_each_child_runs_through_the_runner_and_the_parent_hears_how_many(tmp_path):
    def runner(function, index, folder):
        (folder / str(index)).write_text(function())

    module, started = sys.modules["torch.multiprocessing.spawn"], []
    before = dict(vars(module)), dict(vars(module.ProcessContext))
    with spawning.spawned_through(runner, started.append):
        torch.multiprocessing.start_processes(lambda: "ran", (tmp_path,), 2, start_method="fork")
    assert started == [2]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"0": "ran", "1": "ran"}
    assert (vars(module), vars(module.ProcessContext)) == before


def test_the_target_of_a_child_can_be_pickled():
    with spawning.spawned_through(print, print):
        target = sys.modules["torch.multiprocessing.spawn"]._wrap
        assert type(pickle.loads(pickle.dumps(target))) is type(target)


def test_joining_a_group_tells_its_rank_and_leaving_it_does_not():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ranks = []
    with spawning.rank_observed(ranks.append):
        dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
        dist.destroy_process_group()
    assert ranks == [5]
