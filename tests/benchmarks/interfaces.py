"""What the command and the magic cost around a tiny program, as ratios from one run.

python -m tests.benchmarks.interfaces
"""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

FAULTY = """\
import torch
gate = torch.ones(4, requires_grad=True).sigmoid()
gate *= 2
gate.sum().backward()
"""
CELLS = 1000
ROUNDS = 5


def seconds_for(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report_command(script):
    def median_for(*words):
        def run():
            subprocess.run([sys.executable, *words, script], capture_output=True, check=False)

        return statistics.median(seconds_for(run) for _ in range(ROUNDS))

    plain = median_for()
    print(f"a tiny faulty script, which takes {plain:.1f} s to fail under plain Python")
    for flags in ([], ["--verify"], ["--verify", "--diff"]):
        ratio = median_for("-m", "inplace_magic", *flags) / plain
        print(f"  {' '.join(['autograd-check', *flags]):32} {ratio:.1f}")


def report_cells():
    shell = InteractiveShell.instance()

    def run(cell):
        with contextlib.redirect_stdout(io.StringIO()):
            return seconds_for(lambda: shell.run_cell(cell, store_history=True))

    run("%load_ext inplace_magic\n%autograd_check on")
    early = statistics.median(run(FAULTY) for _ in range(ROUNDS))
    for number in range(CELLS):
        run(f"def scale(x):\n    return x * {number}\nvalue{number % 100} = scale(torch.ones(3))")
    first, *later = (run(FAULTY) / early for _ in range(1 + ROUNDS))
    print(
        f"a faulty cell after {CELLS:,} others, over the {early * 1000:.0f} ms that it took before"
    )
    print(f"  the first {first:.1f}, and those after it {statistics.median(later):.1f}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "tiny.py")
        script.write_text(FAULTY)
        report_command(script)
    report_cells()


if __name__ == "__main__":
    main()
