import multiprocessing
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from inplace_magic.capture.torch_api import distributed, messages


class Keywords(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.given = kwargs


def test_a_collective_has_peers_unless_its_group_is_one_rank(one_of_two_ranks):
    tensor, alone = torch.ones(1), dist.new_group([0])
    with Keywords() as seen:
        dist.all_reduce(tensor)
    assert distributed.has_peers(seen.given)
    with Keywords() as seen:
        dist.all_reduce(tensor, dist.ReduceOp.SUM, alone)
    assert not distributed.has_peers(seen.given)


def test_additions_and_scalings_are_told_from_ops_that_use_their_inputs_values():
    x = torch.ones(2, requires_grad=True)
    additions = [x + 1, x - x, -x, x.sum(), x.sum(0), x.mean(), x.mean(0), x.clone(), x.double()]
    additions += [x.view(1, 2), x[0], x[None], x.unbind()[0], torch.stack([x]), torch.cat([x, x])]
    assert all(distributed.only_adds(each.grad_fn) for each in additions)
    assert all(distributed.only_scales(each.grad_fn) for each in (x * 2, 2 * x, x / 2))
    for other in (x * x, x / x, torch.ones(2) / x, x.exp()):
        assert not distributed.only_adds(other.grad_fn)
        assert not distributed.only_scales(other.grad_fn)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_write_to_a_sharded_modules_view_drops_the_hook_and_backward_fails(one_of_two_ranks):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    layer = nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2)))
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    given = torch.ones(3, 4, requires_grad=True)
    assert distributed.sharded_module_hooked_on(given) is None
    view = layer(given)
    module = distributed.sharded_module_hooked_on(view)
    assert distributed.lacks_its_parameters(module)
    view += 1
    with pytest.raises(RuntimeError) as raised:
        view.sum().backward()
    assert messages.FREED_STORAGE in str(raised.value)
    layer.unshard()
    assert not distributed.lacks_its_parameters(module)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_each_child_runs_through_the_runner_and_the_parent_hears_how_many(tmp_path):
    def runner(function, index, folder):
        (folder / str(index)).write_text(function())

    module, started = sys.modules["torch.multiprocessing.spawn"], []
    before = dict(vars(module)), dict(vars(module.ProcessContext))
    with distributed.spawned_through(runner, started.append):
        torch.multiprocessing.start_processes(lambda: "ran", (tmp_path,), 2, start_method="fork")
    assert started == [2]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"0": "ran", "1": "ran"}
    assert (vars(module), vars(module.ProcessContext)) == before


def test_the_target_of_a_child_can_be_pickled():
    with distributed.spawned_through(print, print):
        target = sys.modules["torch.multiprocessing.spawn"]._wrap
        assert pickle.loads(pickle.dumps(target)).func is target.func


def test_joining_a_group_tells_its_rank_and_leaving_it_does_not():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ranks = []
    with distributed.rank_observed(ranks.append):
        dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
        dist.destroy_process_group()
    assert ranks == [5]
