"""Two real ranks on gloo over loopback, started by PyTorch's own launcher."""

import socket
import sys

import pytest

from tests.entry_points.helpers import labelled, read_report, run

pytestmark = pytest.mark.slow

HEAD = """\
import hashlib, pathlib, sys
import torch, torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 1))
torch.manual_seed(rank)
"""
WRAP = {
    "ddp": "model = nn.parallel.DistributedDataParallel(net)\n",
    "fsdp2": """\
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh("cpu", (2,))
fully_shard(net[0], mesh=mesh)
fully_shard(net[3], mesh=mesh)
model = fully_shard(net, mesh=mesh)
""",
}
TRAIN = """\
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(6, 4)).square().mean().backward()
    optimizer.step()
state = [getattr(value, "to_local", lambda: value)() for value in net.state_dict().values()]
bits = hashlib.sha256(b"".join(value.numpy().tobytes() for value in state)).hexdigest()
"""
# The count is read after the program's end, so that it includes any call made for the report.
RESULT = """\
import atexit
group = dist.group.WORLD
def save():
    collectives = group._get_sequence_number_for_group()
    pathlib.Path(f"{sys.argv[1]}{rank}").write_text(f"{bits} {collectives}")
    # Gloo's thread needs the GIL to drop the last collective, and aborts if Python is ending.
    dist.barrier()
    dist.destroy_process_group()
atexit.register(save)
"""
# Recent torch hides the broadcast from the version counter, and so raises nothing. Older torch
# does not, and taking that one wrapper away makes every version behave so.
TWO_FORWARDS = """\
import contextlib
torch.autograd._unsafe_preserve_version_counter = contextlib.nullcontext
first = model(torch.randn(6, 4))
second = model(torch.randn(6, 4))
loss = (first + second).sum()
"""
# The ranks wait for each other, so that the launcher does not stop one before it meets the fault.
FAIL_TOGETHER = """\
try:
    loss.backward()
except RuntimeError:
    dist.barrier()
dist.destroy_process_group()
"""


def torchrun(folder, *words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return run(sys.executable, *launcher, *address, *words, cwd=folder, env=loopback)


def checked(folder, *words):
    done = torchrun(folder, "-m", "inplace_magic", "--json", "r.json", "train.py", *words)
    reports = [read_report(folder / f"r.rank{rank}.json") for rank in (0, 1)]
    assert [report["rank"] for report in reports] == [0, 1]
    return done, reports


@pytest.mark.parametrize("wrapper", WRAP)
def test_a_clean_run_has_the_same_bits_and_the_same_count_of_collectives(tmp_path, wrapper):
    (tmp_path / "train.py").write_text(HEAD + WRAP[wrapper] + TRAIN + RESULT)
    assert torchrun(tmp_path, "train.py", "plain").returncode == 0
    done, reports = checked(tmp_path, "checked")
    assert done.returncode == 0, done.stderr
    for rank, report in enumerate(reports):
        assert (report["findings"], report["backwards"]) == ([], 3)
        assert (tmp_path / f"checked{rank}").read_text() == (tmp_path / f"plain{rank}").read_text()


def test_two_forwards_through_batch_norm_are_explained_on_each_rank(tmp_path):
    (tmp_path / "train.py").write_text(HEAD + WRAP["ddp"] + TWO_FORWARDS + FAIL_TOGETHER)
    done, reports = checked(tmp_path)
    assert done.returncode != 0
    for rank, report in enumerate(reports):
        assert f"[rank {rank}] error[saved-mutated]" in done.stderr
        assert {code for *_, code in labelled(report)} == {"second = model(torch.randn(6, 4))"}
        assert any(
            "broadcast_buffers" in cause["text"] for cause in report["findings"][0]["causes"]
        )


def test_a_write_in_a_sharded_model_is_located(tmp_path):
    spoil = "net[2].register_forward_hook(lambda module, inputs, out: out.add_(1))\n"
    loss = "loss = model(torch.randn(6, 4)).sum()\n"
    (tmp_path / "train.py").write_text(HEAD + WRAP["fsdp2"] + spoil + loss + FAIL_TOGETHER)
    _, reports = checked(tmp_path)
    for report in reports:
        assert [code for *_, code in labelled(report)] == [spoil.strip()]


DISTRIBUTED_WRITES = """\
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce

points = torch.arange(6.0).view(2, 3).requires_grad_()
total = points[rank] * 3
dist.all_reduce(total)
(wrong,) = torch.autograd.grad(total.sin().sum(), points)
(offered,) = torch.autograd.grad(all_reduce(points[rank] * 3).sin().sum(), points)
(true,) = torch.autograd.grad(2 * (points * 3).sum(0).sin().sum(), points)
assert offered[rank].allclose(true[rank]) and not wrong[rank].allclose(true[rank])

stack = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2))))
mesh = init_device_mesh("cpu", (2,))
fully_shard(stack[1], mesh=mesh)
fully_shard(stack, mesh=mesh)
stack[1].register_forward_hook(lambda module, inputs, out: out.add_(1))
loss = stack(torch.randn(3, 4)).sum()
"""


def test_an_undifferentiated_collective_and_a_write_to_a_sharded_output_are_named(tmp_path):
    (tmp_path / "train.py").write_text(HEAD + DISTRIBUTED_WRITES + FAIL_TOGETHER)
    done, reports = checked(tmp_path)
    for report in reports:
        assert [finding["kind"] for finding in report["findings"]] == ["view-write"], done.stderr
        assert "out.add_(1)" in labelled(report)[0][-1]
        (warning,) = report["warnings"]
        assert "torch.distributed.nn.functional.all_reduce" in warning["fixes"][0]["title"]
