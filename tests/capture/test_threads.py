"""The threads that checked code starts are checked too. Each numbers its own nodes."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import inplace_magic
from inplace_magic.capture.torch_api.modes import mode_stack
from tests.capture.helpers import assert_unchanged_and_quiet, checked, labelled


def in_a_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return results[0]


def in_a_pool(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def two_threads_down(function, *args):
    return in_a_thread(in_a_pool, function, *args)


ELSEWHERE = pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_pool, two_threads_down])


def gate_of(x, nodes_before=0):
    for _ in range(nodes_before):
        x = x + 1
    return x.sigmoid()


@ELSEWHERE
@pytest.mark.parametrize("silent", [False, True])
def test_a_forward_in_another_thread_gets_its_line(elsewhere, silent):
    def program():
        gate = elsewhere(gate_of, torch.ones(2, requires_grad=True), 5)
        (gate.data if silent else gate).mul_(2)
        gate.sum().backward()

    _, report = checked(program)
    assert labelled(report, "saved") == ["return x.sigmoid()"]
    assert labelled(report, "write") == ["(gate.data if silent else gate).mul_(2)"]
    assert (report.errors[0].gradient_error is not None) == silent
    assert report.operations == 8 - silent


@pytest.mark.parametrize("nodes_before", [0, 3, 50])
def test_no_line_is_blamed_for_the_nodes_of_a_thread_that_was_not_checked(nodes_before):
    def in_a_new_thread():  # whose numbers start from 0 too
        gate = in_a_thread(gate_of, torch.ones(2, requires_grad=True), nodes_before + 1)
        with inplace_magic.check() as watcher, pytest.raises(RuntimeError, match="inplace"):
            gate *= 2
            gate.sum().backward()
        return watcher.report

    report = in_a_thread(in_a_new_thread)
    assert (labelled(report, "saved"), labelled(report, "write")) == ([], ["gate *= 2"])


class Replica(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.dense, self.in_place = nn.Linear(3, 3), in_place

    def forward(self, rows):
        out = self.dense(rows).relu()
        if self.in_place:
            out += rows
            return out
        return out + rows


def data_parallel_steps(in_place):
    """As `nn.DataParallel` does on several devices."""
    model = Replica(in_place)
    for _ in range(5):
        parts, results = (torch.randn(4, 3) * model.dense.bias).chunk(2), {}

        def run(index, parts=parts, results=results):
            results[index] = model(parts[index])

        threads = [threading.Thread(target=run, args=(index,)) for index in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.cat([results[0], results[1]]).square().sum().backward()
    return model.dense.weight.grad.round(decimals=3)


def test_replicas_that_run_in_threads_give_one_finding_with_an_edit():
    assert_unchanged_and_quiet(lambda: data_parallel_steps(False))
    _, report = checked(lambda: data_parallel_steps(True))
    assert labelled(report, "saved") == ["out = self.dense(rows).relu()"]
    assert labelled(report, "write") == ["out += rows"]
    assert report.errors[0].fixes[0].edits


@ELSEWHERE
def test_a_step_in_another_thread_is_named_and_gets_no_edit(elsewhere):
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def train():
            model(torch.ones(2)).backward()
            optimizer.step()

        loss = model(torch.ones(2))
        elsewhere(train)
        loss.backward()

    _, report = checked(program)
    (finding,) = report.errors
    assert labelled(report, "write") == ["optimizer.step()"]
    assert [cause.name for cause in finding.causes] == ["other-thread"]
    assert (finding.fixes, report.backwards) == ((), 2)


def test_threads_that_hold_the_advised_lock_train_without_a_finding():
    model, lock = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), threading.Lock()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(_):
        with lock:
            optimizer.zero_grad()
            model(torch.ones(2)).square().backward()
            optimizer.step()

    with inplace_magic.check() as watcher, ThreadPoolExecutor(4) as pool:
        list(pool.map(step, range(40)))
    assert str(watcher.report).endswith("no in-place fault in 120 ops and 40 backward calls")


def test_an_error_in_a_task_has_its_finding_and_none_of_our_frames():
    def task():
        torch.ones(1, requires_grad=True).add_(1)

    with inplace_magic.check() as watcher, ThreadPoolExecutor(1) as pool:
        error = pool.submit(task).exception()
    assert [finding.kind for finding in watcher.report.errors] == ["leaf-write"]
    assert not [x for x in traceback.extract_tb(error.__traceback__) if "intercept" in x.filename]


def test_a_pool_is_checked_only_for_the_tasks_that_a_check_gives_it():
    with ThreadPoolExecutor(1) as pool:
        with inplace_magic.check():
            assert pool.submit(mode_stack).result()
        assert pool.submit(mode_stack).result() == []


def test_a_thread_that_outlives_the_check_adds_nothing_to_it_and_can_start_its_own():
    def later():
        began.set()
        ended.wait()
        for options in (None, {}):
            with pytest.raises(RuntimeError, match="inplace"):
                spoil() if options is None else inplace_magic.check(**options)(spoil)()
        reports.append(inplace_magic.last_report())

    def spoil():
        gate_of(torch.ones(1, requires_grad=True)).mul_(2).backward()

    began, ended, reports = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=later)
    with inplace_magic.check() as watcher:
        thread.start()
        began.wait()
    ended.set()
    thread.join()
    assert "run" not in vars(thread)
    assert (watcher.report.findings, len(reports[0].errors)) == ((), 1)
