"""Collectives on tensors in the graph, and writes to what an FSDP2 module returns.

`tests/entry_points/test_distributed.py` has both on two real ranks.
"""

import inspect
import textwrap

import pytest
import torch.distributed as dist

from tests.capture.helpers import labelled

pytestmark = [
    pytest.mark.usefixtures("one_of_two_ranks"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

START = """\
import torch.distributed as dist
weight = torch.randn(4, requires_grad=True)
usage = weight * 2
loss = usage.sin().sum()
"""
SHARDED = """\
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

class Block(torch.nn.Linear):
    def forward(self, x):
        return {returned}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.kept, self.freed = torch.nn.Linear(4, 4), Block(4, 4), Block(4, 4)

    def forward(self, x):
        x = self.stem(x)
        inner = self.freed(x)
        {write}
        outer = self.kept(inner)
        outer += x
        return outer.sum()

net, mesh = Net(), init_device_mesh("cpu", (2,))
fully_shard(net.freed, mesh=mesh)
fully_shard(net.kept, mesh=mesh, reshard_after_forward=False)
fully_shard(net, mesh=mesh)
net(torch.ones(3, 4)).backward()
"""
A_VIEW = "super().forward(x).view(-1, 4)"


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize(
    "collective",
    [
        "dist.all_reduce(usage)",
        "dist.all_reduce(usage.view(2, 2), async_op=True)",
        "dist.broadcast(usage, src=1)",
        "dist.reduce(usage, dst=0)",
    ],
)
def test_computing_with_the_result_of_a_collective_is_a_warning(check_cell, collective, flags):
    name = collective.partition("(")[0].removeprefix("dist.")
    if "handle_torch_function" not in inspect.getsource(getattr(dist, name)):
        pytest.skip(f"this torch does not show {name} to a function mode")
    report = check_cell(f"{START}{collective}\n(usage + 1).cos().sum().backward()", flags)
    (warning,) = report.warnings
    assert not report.errors
    assert warning.message.startswith("`usage")
    assert [(each.role, each.line) for each in warning.labels][:2] == [("write", 6), ("also", 7)]
    assert f"torch.distributed.nn.functional.{name}`" in warning.fixes[0].title


@pytest.mark.parametrize(
    "healthy",
    [
        "loss.backward(); dist.all_reduce(loss)",
        "dist.all_reduce(loss); loss.item(); loss.backward()",
        "dist.all_reduce(loss); (loss / 2 * 1024 + weight.square().sum()).backward()",
        "dist.all_reduce(loss); perplexity = loss.exp(); loss.backward()",
        "cost = (loss + 1).cos(); dist.all_reduce(loss); cost.backward()",
        "count = usage.detach().clone(); dist.all_reduce(count); (usage / count).sum().backward()",
        "dist.broadcast(weight, src=0); weight.cos().sum().backward()",
        "alone = dist.new_group([0]); dist.all_reduce(loss, group=alone); loss.cos().backward()",
        """
        with torch.no_grad():
            dist.all_reduce(loss)
        loss.cos().backward()
        """,
        """
        from torch.distributed.nn.functional import all_reduce
        all_reduce(usage).cos().sum().backward()
        """,
    ],
)
def test_a_collective_that_misleads_no_gradient_is_passed_over(check_cell, healthy):
    report = check_cell(START + textwrap.dedent(healthy))
    assert (report.findings, report.warnings, report.backwards) == ((), (), 1)


def test_a_collective_that_overwrites_a_saved_result_is_offered_no_clone_of_it(check_cell):
    # The fake group moves no data, so this stands in for the other rank's.
    report = check_cell(
        START
        + textwrap.dedent("""
        from unittest import mock
        shares = weight.softmax(0)
        values = shares.detach().numpy()
        with mock.patch.object(type(dist.group.WORLD), "allreduce", lambda *_: values.fill(2)):
            dist.all_reduce(shares)
        shares.log().sum().backward()
        """)
    )
    (error,) = report.errors
    assert labelled(report, "write") == ["dist.all_reduce(shares)"]
    assert not report.warnings
    assert "nn.functional.all_reduce" in error.fixes[0].title
    assert not any(fix.edits for fix in error.fixes)


@pytest.mark.parametrize("write", ["inner += x", "inner[:, :2] *= 2", "inner.relu_()"])
def test_only_the_write_that_starved_a_sharded_module_is_blamed(check_cell, write):
    report = check_cell(SHARDED.format(returned=A_VIEW, write=write))
    (error,) = report.errors
    assert (error.kind, labelled(report, "write")) == ("view-write", [write])
    assert "FSDP2" in error.message
    assert not report.inconclusive


@pytest.mark.parametrize(
    ("returned", "write"), [(A_VIEW, "inner = inner + x"), (f"{A_VIEW}.clone()", "inner += x")]
)
def test_each_fix_for_a_sharded_output_runs_clean(check_cell, returned, write):
    report = check_cell(SHARDED.format(returned=returned, write=write))
    assert (report.findings, report.inconclusive, report.backwards) == ((), (), 1)
