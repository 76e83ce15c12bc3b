"""After `--verify`, everything is as after one ordinary checked run."""

import gc
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.entry_points.helpers import run

SETUP = """
    import random
    import numpy as np
    from torch import nn

    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    noise = torch.Generator().manual_seed(1)
    log, made_here = [], None
    del made_here

    class Counter:
        calls = 0

    def batch():
        Counter.calls += 1
        return torch.randn(6, 4, generator=noise) * random.random() + np.random.rand()

    net(batch()).sum().backward()
    optimizer.step()
"""
CELL = """
    for step in range(3):
        optimizer.zero_grad()
        made_here = net(batch()).sigmoid()
        if step:
            {write}
        made_here.square().sum().backward()
        optimizer.step()
        schedule.step()
        log.append(step)
"""


def state_of(names):
    net, optimizer = names["net"], names["optimizer"]
    return {
        "model": net.state_dict(),
        "gradients": [each.grad for each in net.parameters()],
        "versions": [each._version for each in net.parameters()],
        "optimizer": optimizer.state_dict()["state"],
        "rate": optimizer.param_groups[0]["lr"],
        "variables": [names["made_here"], names["log"], names["Counter"].calls],
        "generators": [torch.get_rng_state(), names["noise"].get_state()],
        "next draws": [random.random(), np.random.rand()],
    }


@pytest.mark.parametrize("write", ["made_here *= 2", "made_here.data *= 2"])
def test_leaves_the_state_of_one_checked_run(shell, run_cell, check_cell, write):
    run_cell(SETUP).raise_error()
    check_cell(CELL.format(write=write))
    ordinary = state_of(shell.user_ns)

    run_cell(SETUP).raise_error()
    net, weight = shell.user_ns["net"], shell.user_ns["net"][0].weight
    report = check_cell(CELL.format(write=write), "--verify")

    assert report.errors[0].fixes[0].verdict == "verified"
    torch.testing.assert_close(state_of(shell.user_ns), ordinary, rtol=0, atol=0)
    assert shell.user_ns["net"] is net and net[0].weight is weight


def test_the_extra_runs_print_nothing_and_bind_nothing(shell, check_cell, capsys):
    report = check_cell(
        """
        print("once", "only")
        y = torch.ones(2, requires_grad=True).exp()
        y += 1
        y.sum().backward()
        never = 1
        """,
        "--verify",
    )
    assert report.errors[0].fixes[0].verdict == "verified"
    assert capsys.readouterr().out.count("once only") == 1
    assert "never" not in shell.user_ns


def test_a_clean_cell_runs_once(check_cell, tmp_path):
    check_cell("with open('runs', 'a') as file: file.write('x')", "--verify")
    assert (tmp_path / "runs").read_text() == "x"


FAULT = """
    tick()
    gate = torch.ones(3, requires_grad=True).sigmoid()
    gate *= 2
    gate.sum().backward()
"""
# Code whose `tick` counts its calls, and an expression for the count.
COUNTERS = {
    "a private class attribute": ("class C: _n = 0\ndef tick(): C._n += 1", "C._n"),
    "a new class attribute": (
        "class C: pass\ndef tick(): C.n = getattr(C, 'n', 0) + 1",
        "C.n",
    ),
    "a function attribute": ("def tick(): tick.n += 1\ntick.n = 0", "tick.n"),
    "a method's attribute": (
        "class C:\n  def f(self): C.f.n += 1\nC.f.n = 0\ntick = C().f",
        "C.f.n",
    ),
    "a default": ("def tick(log=[]): log.append(1)", "len(tick.__defaults__[0])"),
    "a keyword default": ("def tick(*, log=[]): log.append(1)", "len(tick.__kwdefaults__['log'])"),
    "a cached tensor": (
        "@functools.cache\ndef total(): return torch.zeros(())\ntotal()\n"
        "def tick(): total().add_(1)",
        "total()",
    ),
    "a bounded cache with keywords": (
        "@functools.lru_cache(4, True)\ndef total(a, b): return torch.zeros(())\ntotal(1, b=2)\n"
        "def tick(): total(1, b=2).add_(1)",
        "total(1, b=2)",
    ),
    "a cache that the cell fills": (
        "@functools.lru_cache\ndef total(): return torch.zeros(())\ndef tick(): total().add_(1)",
        "total()",
    ),
    "a cached method": (
        "class C:\n  @functools.cache\n  def total(self): return torch.zeros(())\n"
        "c = C()\nc.total()\ndef tick(): c.total().add_(1)",
        "c.total()",
    ),
    "a cached property": (
        "class C:\n  @functools.cached_property\n  def total(self): return torch.zeros(())\n"
        "c = C()\nc.total\ndef tick(): c.total.add_(1)",
        "c.total",
    ),
    "a partial": (
        "total = torch.zeros(())\ntick = functools.partial(torch.Tensor.add_, total, 1)",
        "total",
    ),
    "a thread's own": (
        "own = threading.local()\nown.n = 0\ndef tick(): own.n += 1",
        "own.n",
    ),
    "a counter beside a lock": (
        "class C: pass\nc = C()\nc.lock, c.n = threading.Lock(), 0\n"
        "def tick():\n  with c.lock: c.n += 1",
        "c.n",
    ),
    "a counter beside an unused generator": (
        "state = {'rows': (x for x in 'ab'), 'n': 0}\ndef tick(): state['n'] += 1",
        "state['n']",
    ),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_hidden_state_ends_as_after_one_run(shell, run_cell, check_cell, name):
    setup, count = COUNTERS[name]
    run_cell(f"import functools, threading\n{setup}").raise_error()
    fix = check_cell(FAULT, "--verify").errors[0].fixes[0]
    assert fix.verdict == "verified", fix.verdict_reason
    assert shell.ev(count) == 1


@pytest.mark.parametrize(
    ("setup", "named"),
    [
        ("state = {'rows': (x for x in 'ab')}\ndef tick(): next(state['rows'])", "in `state`"),
        (
            "rows = (x for x in 'ab')\ndef tick():\n  try: next(rows)\n  except Exception: pass",
            "`rows`",
        ),
        ("log = []\nadd = log.append\ndef tick(): add(1)", "`add`"),
    ],
)
def test_the_reason_names_an_object_that_is_needed_and_cannot_be_copied(
    run_cell, check_cell, setup, named
):
    run_cell(setup).raise_error()
    fix = check_cell(FAULT, "--verify").errors[0].fixes[0]
    assert fix.verdict == "not-run" and named in fix.verdict_reason


def test_a_tensor_from_an_earlier_cell_may_be_written_to(shell, run_cell, check_cell):
    run_cell("total = torch.ones(2, requires_grad=True) * 2\ndef tick(): total.add_(1)")
    assert check_cell(FAULT, "--verify").errors[0].fixes[0].verdict == "verified"
    assert shell.ev("total.tolist()") == [3, 3]


@pytest.mark.slow
def test_the_extra_runs_leave_no_figure_and_draw_on_none(run_cell, check_cell):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    setup = """
        import matplotlib.pyplot as plt
        axes = plt.figure().gca()
        def tick():
            plt.plot([1])
            axes.plot([2])
            plt.figure()
    """
    run_cell(setup).raise_error()
    try:
        assert check_cell(FAULT, "--verify").errors[0].fixes[0].verdict == "verified"
        first, _second = map(pyplot.figure, pyplot.get_fignums())
        assert len(first.gca().lines) == 2
    finally:
        pyplot.close("all")


MEASURED = """\
import resource, inplace_magic
from IPython.core.interactiveshell import InteractiveShell

CELL = '''%%autograd_check --verify
gate = torch.ones(1, requires_grad=True).expand({}).sigmoid()
gate *= 2
gate.sum().backward()'''
shell, peaks = InteractiveShell.instance(), []
shell.run_cell("%load_ext inplace_magic\\nimport torch")
for size in (4, 2**24):
    shell.run_cell(CELL.format(size), store_history=True)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
print((peaks[1] - peaks[0]) / 2**26, inplace_magic.last_report().errors[0].fixes[0].verdict)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_it_takes_at_most_eight_times_an_activations_memory(tmp_path):
    times, verdict = run(sys.executable, "-c", MEASURED, cwd=tmp_path).stdout.split()[-2:]
    assert verdict == "verified" and float(times) <= 8


def test_at_most_one_more_copy_of_the_tensors_is_held(run_cell, check_cell, monkeypatch):
    def measure():
        gc.unfreeze()  # or the tensors from before an extra run would not be listed
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
        storages = [x.untyped_storage() for x in tensors if x.layout is torch.strided]
        sys.copies.append(len({x._cdata for x in storages if x.nbytes() == 4 * 12_345}))

    monkeypatch.setattr(sys, "copies", [], raising=False)  # which no extra run copies
    monkeypatch.setattr(sys, "measure", measure, raising=False)
    run_cell("""
        import sys
        weight = torch.nn.Parameter(torch.rand(12_345))
        part, same = weight.detach()[5:], weight.detach().view(-1, 5)
        def tick():
            part.add_(1)
            assert same[1, 0] == weight[5] == part[0] >= 1
            assert weight.untyped_storage().resizable()
            sys.measure()
    """).raise_error()
    fix = check_cell(FAULT, "--verify").errors[0].fixes[0]
    assert fix.verdict == "verified" and "raises" not in fix.verdict_reason
    assert sys.copies == [2, 2, 2]


def test_a_device_that_has_not_started_is_left_alone(run_cell, check_cell, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("is_available", "get_rng_state_all", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: pytest.fail(f"it called {name}"))
    run_cell("def tick(): pass")
    assert check_cell(FAULT, "--verify").errors[0].fixes[0].verdict == "verified"


def test_the_extra_runs_have_the_cells_folder_and_switches(run_cell, check_cell, tmp_path):
    (tmp_path / "data").mkdir()
    run_cell("""
        import os
        torch.set_autocast_enabled("cpu", True)
        def tick():
            os.chdir("data")
            assert torch.is_autocast_enabled("cpu")
    """).raise_error()
    try:
        assert check_cell(FAULT, "--verify").errors[0].fixes[0].verdict == "verified"
    finally:
        torch.set_autocast_enabled("cpu", False)
    assert Path.cwd() == tmp_path / "data"
