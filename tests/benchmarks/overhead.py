"""What a check costs, as ratios to plain PyTorch that are measured in one run.

python -m tests.benchmarks.overhead [WORKLOAD ...] [--modes MODE ...] [--no-memory]

With DEVICE=cuda in the environment, the models run there, and only their time is measured.
"""

import argparse
import contextlib
import gc
import operator
import os
import random
import re
import statistics
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path
from types import FunctionType

import torch

import inplace_magic
from tests.benchmarks.small_loops import SMALL_LOOPS
from tests.benchmarks.workloads import WORKLOADS, Recurrent, regression

DEVICE = torch.device(os.environ.get("DEVICE", "cpu"))
EVERY_WORKLOAD = SMALL_LOOPS | WORKLOADS
KERNEL_DEPTH = 20
WARM_UP_STEPS = 3
CLOSE_TO_PLAIN = ("plain", "empty-mode", "default", "later-steps")  # timed in every round


class EmptyMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


MODES = {
    "plain": contextlib.nullcontext,
    "empty-mode": EmptyMode,
    "default": inplace_magic.check,
    "later-steps": inplace_magic.check,
    "first-run": inplace_magic.check,
    "deep": lambda: inplace_magic.check(deep=True),
    "keep-going": lambda: inplace_magic.check(keep_going=True),
    "anomaly": torch.autograd.detect_anomaly,
    "allow-mutation": torch.autograd.graph.allow_mutation_on_saved_tensors,
}


def clock():
    """CPU time, or wall time once an accelerator is in use and has finished its work."""
    if DEVICE.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def timed(mode, step, steps, depth=KERNEL_DEPTH):
    """Seconds, leaving the check and building its report included."""
    if depth:
        return timed(mode, step, steps, depth - 1)
    if mode == "later-steps":
        return timed_after_first_steps(step, steps)
    # A copy of the code is as strange to the checker as a cell that has just been typed.
    cell = FunctionType(train.__code__.replace(), globals()) if mode == "first-run" else train
    started = clock()
    cell(mode, step, steps)
    return clock() - started


def timed_after_first_steps(step, steps):
    """What a step of a long run costs, once the check has seen who learns from what."""
    with inplace_magic.check():
        for number in range(WARM_UP_STEPS + steps):
            if number == WARM_UP_STEPS:
                started = clock()
            step()
        return clock() - started


def train(mode, step, steps):
    with MODES[mode]():
        for _ in range(steps):
            step()


def time_ratios(workload, modes):
    build, steps, rounds = EVERY_WORKLOAD[workload]
    torch.manual_seed(0)
    with DEVICE:
        step = build()
    order, usable = random.Random(0), []
    for mode in modes:
        try:
            timed(mode, step, WARM_UP_STEPS)
            usable.append(mode)
        except (RuntimeError, AssertionError) as error:
            print(f"  {mode} fails on this workload: {str(error)[:70]}")
    ratios, plain = {mode: [] for mode in usable}, []
    for turn in range(rounds):
        due = [mode for mode in usable if mode in CLOSE_TO_PLAIN or not turn % 4]
        times = {mode: timed(mode, step, steps) for mode in order.sample(due, len(due))}
        plain.append(times["plain"])
        for mode, seconds in times.items():
            ratios[mode].append(seconds / times["plain"])
    print(f"  a plain step takes {statistics.median(plain) / steps * 1000:.3g} ms")
    return ratios


def peak_memory(workload, mode):
    """Of a fresh process, whose allocator gives freed tensors back at once."""
    command = [sys.executable, "-m", __spec__.name, workload, "--peak-of", mode]
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    return int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def print_own_peak(workload, mode):
    """The growth from the imports on, so that torch's own footprint does not hide ours."""
    for each in ("plain", "default"):
        timed(each, regression(Recurrent(), 2, 1, 32), 1)
    floor = kilobytes("VmRSS")
    timed(mode, WORKLOADS[workload][0](), 2)
    print(kilobytes("VmHWM") - floor)


def report_workload(workload, modes, memory):
    print(workload)
    ratios = time_ratios(workload, modes)
    plain_peak = peak_memory(workload, "plain") if memory else 0
    for mode in list(ratios)[1:]:
        low, middle, high = statistics.quantiles(ratios[mode], n=4)
        peak = f"   peak memory {peak_memory(workload, mode) / plain_peak:.2f}" if memory else ""
        spread = f"({low:.2f} to {high:.2f}, mean {statistics.mean(ratios[mode]):.2f})"
        print(f"  {mode:15} time {middle:5.2f} {spread}{peak}", flush=True)
    if {"default", "empty-mode"} <= ratios.keys():
        over_empty = map(operator.truediv, ratios["default"], ratios["empty-mode"])
        print(f"  default over the empty mode: {statistics.median(over_empty):.2f}")


def kilobytes(field):
    """From Linux. `getrusage` would give a child process its parent's peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def report_long_run():
    step, marks = regression(Recurrent(), 2, 8, 32), {}
    with inplace_magic.check():
        for number in range(1, 20_001):
            step()
            if number % 1000 == 0:
                marks[number] = time.process_time(), kilobytes("VmRSS") / 1000
    early, late = (marks[end][0] - marks[end - 1000][0] for end in (2000, 20_000))
    print("from step 2,000 to step 20,000 of one check")
    print(f"  memory grows by {marks[20_000][1] - marks[2000][1]:.2f} MB")
    print(f"  a step's time changes by a factor of {late / early:.2f}")


def report_growth():
    def cost(length):
        step = regression(Recurrent(), length, 8, 32)
        gc.collect()
        seconds = min(timed("default", step, 1) for _ in range(5))
        tracemalloc.start()
        timed("default", step, 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak

    small, large = cost(1000), cost(10_000)
    print("ten times the ops in one graph (4,000 to 40,000)")
    print(f"  time {large[0] / small[0]:.1f} times, Python memory {large[1] / small[1]:.1f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(EVERY_WORKLOAD))
    parser.add_argument("--modes", nargs="+", choices=list(MODES)[1:], default=list(MODES)[1:])
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options.peak_of:
        print_own_peak(options.workloads[0], options.peak_of)
        return
    print(f"torch {torch.__version__}, one thread; medians of ratios to plain, with quartiles")
    for workload in options.workloads or EVERY_WORKLOAD:
        if workload in SMALL_LOOPS:
            modes = [mode for mode in options.modes if mode in ("empty-mode", "default", "anomaly")]
            report_workload(workload, ["plain", *modes], memory=False)
            continue
        memory = sys.platform == "linux" and not options.no_memory
        memory = memory and DEVICE.type == "cpu" and not workload.startswith("rnn")
        report_workload(workload, ["plain", *options.modes], memory)
    if not options.workloads and DEVICE.type == "cpu":
        report_growth()
        if sys.platform == "linux":
            report_long_run()


if __name__ == "__main__":
    main()
