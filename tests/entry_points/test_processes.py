"""Programs that start processes of their own: `mp.spawn`, and DataLoader workers."""

import glob
import multiprocessing
import subprocess
import sys
import tempfile

import pytest

from tests.entry_points.helpers import COMMAND, labelled, read_report, run

pytestmark = pytest.mark.slow

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks with torch loaded")

# The ranks are the reverse of the indices, and only rank 1 has the fault.
DATA_PARALLEL = """\
import pathlib, sys
import torch, torch.distributed as dist
from torch import nn
from torch.multiprocessing import spawn

def train(index, store):
    rank = 1 - index
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
    for step in range(2):
        gate = model(torch.randn(3, 4)).sigmoid()
        if rank == 1:
            gate.data.mul_(2)
        gate.sum().backward()
    pathlib.Path(f"{sys.argv[1]}{rank}").write_text(str(model.module.weight.grad.tolist()))
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    spawn(train, (pathlib.Path(f"{sys.argv[1]}.store").absolute().as_uri(),), nprocs=2)
"""
FORKED = """\
import os, time, torch

def healthy(index):
    torch.ones(2, requires_grad=True).exp().sum().backward()

def broken(index):
    level = torch.ones(2, requires_grad=True).exp()
    level += 1
    level.sum().backward()

def launch(function, nprocs=1):
    torch.multiprocessing.start_processes(function, nprocs=nprocs, start_method="fork")

"""


def check(folder, program, *flags):
    (folder / "train.py").write_text(program)
    words = [*flags, "--json", "r.json", "train.py", "checked"]
    with tempfile.TemporaryDirectory() as scratch:  # short enough for a worker's socket
        done = run(COMMAND, *words, cwd=folder, env=LOOPBACK | {"TMPDIR": scratch})
        assert not glob.glob("autograd-check-*", root_dir=scratch)
    return done


def test_spawned_ranks_report_by_rank_and_compute_what_they_do_unchecked(tmp_path):
    done = check(tmp_path, DATA_PARALLEL)
    assert run(sys.executable, "train.py", "plain", cwd=tmp_path, env=LOOPBACK).returncode == 0
    for rank in (0, 1):
        assert (tmp_path / f"checked{rank}").read_text() == (tmp_path / f"plain{rank}").read_text()
    assert done.returncode == 1
    assert "[rank 0] autograd-check: no in-place fault in" in done.stderr
    assert "[rank 1] error[silent]" in done.stderr
    assert "nothing was tested" not in done.stderr
    assert labelled(read_report(tmp_path / "r.rank0.json")) == []
    assert labelled(read_report(tmp_path / "r.rank1.json")) == [
        ("train.py", 14, "gate.data.mul_(2)")
    ]
    assert "rank 1" in read_report(tmp_path / "r.json")["inconclusive"][0]


@needs_fork
def test_a_childs_error_reaches_the_parent_unchanged_and_its_fix_is_printed_once(tmp_path):
    catch = "try:\n    launch(broken)\nexcept Exception as error:\n    print(error)\n"
    done = check(tmp_path, FORKED + catch + "launch(broken, 2)\n", "--diff")
    plain = run(sys.executable, "train.py", cwd=tmp_path)
    frames = [line for line in plain.stdout.splitlines() if "train.py" in line or "spawn" in line]
    assert len(frames) == 2 and all(frame in done.stdout for frame in frames)
    assert "inplace_magic" not in done.stdout
    assert done.stdout.count("\n+    level = ") == 1
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=tmp_path, check=True)
    assert run(COMMAND, "train.py", cwd=tmp_path).returncode == 0


@needs_fork
@pytest.mark.parametrize("flags", [(), ("--verify",)])
def test_a_second_launch_does_not_hide_the_error_of_the_first(tmp_path, flags):
    program = "try:\n    launch(broken)\nexcept Exception:\n    launch(healthy)\nhealthy(0)\n"
    done = check(tmp_path, FORKED + program, *flags)
    assert done.returncode == 1
    assert labelled(read_report(tmp_path / "r.rank0.json")) == [("train.py", 8, "level += 1")]
    assert read_report(tmp_path / "r.rank0.2.json")["backwards"] == 1
    assert "\nautograd-check: no verdict: an error was found in the spawned" in done.stderr
    assert ("cannot verify" in done.stderr) == bool(flags)


@needs_fork
def test_a_child_that_leaves_no_report_gets_no_all_clear(tmp_path):
    done = check(tmp_path, FORKED + "healthy(0)\nlaunch(lambda index: os._exit(0))\n")
    assert done.returncode == 0
    assert "no verdict: 1 spawned process had left no report" in done.stderr


@needs_fork
def test_a_rank_that_is_stopped_because_another_failed_still_reports(tmp_path):
    program = """\
ready = torch.multiprocessing.get_context("fork").Event()
def work(index):
    if index == 0:
        healthy(index)
        ready.set()
        while True:
            time.sleep(0.1)
    ready.wait()
    broken(index)
launch(work, 2)
"""
    assert check(tmp_path, FORKED + program).returncode == 1
    stopped = read_report(tmp_path / "r.rank0.json")
    assert stopped["backwards"] == 1
    assert "SIGTERM" in stopped["notes"][0]


def test_loader_workers_of_every_start_method_return_the_scripts_classes(tmp_path):
    program = """\
import multiprocessing, torch
from torch.utils.data import DataLoader

class Squares:
    def __len__(self): return 3
    def __getitem__(self, index): return float(index * index)

class Batch:
    def __init__(self, rows): self.rows = torch.tensor(rows)

if __name__ == "__main__":
    weight = torch.ones(1, requires_grad=True)
    for method in multiprocessing.get_all_start_methods():
        options = dict(num_workers=1, collate_fn=Batch, multiprocessing_context=method)
        for batch in DataLoader(Squares(), **options):
            assert type(batch) is Batch
            (weight * batch.rows).sum().backward()
    print(weight.grad.item())
"""
    done, methods = check(tmp_path, program), len(multiprocessing.get_all_start_methods())
    assert (done.returncode, done.stdout) == (0, f"{5.0 * methods}\n"), done.stderr
    assert done.stderr.count("autograd-check: no") == 1
    assert read_report(tmp_path / "r.json")["backwards"] == 3 * methods
