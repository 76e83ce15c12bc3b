"""SIGTERM, sent to real processes."""

import signal
import sys

import pytest

from tests.entry_points.helpers import COMMAND, ROOT, SILENT, labelled, read_report, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows delivers no SIGTERM")

# These need no torch, and so start quickly.
HEAD = """\
import ctypes, os, signal, time
from inplace_magic.run import termination
termination.PATIENCE_SECONDS = 0.2
guard = termination.before_termination(lambda: print("report", flush=True))
guard.__enter__()

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)

"""


def guarded(folder, body, **options):
    return run(
        sys.executable, "-c", HEAD + body, cwd=folder, env={"PYTHONPATH": str(ROOT)}, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--verify",)])
def test_the_report_is_written_and_the_program_dies_as_it_would_have(tmp_path, flags):
    ending = """\
import os, signal, time
try:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
finally:
    print("cleaned up", flush=True)
"""
    (tmp_path / "train.py").write_text(SILENT + ending)
    done = run(COMMAND, *flags, "--json", "r.json", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "")
    report = read_report(tmp_path / "r.json")
    assert labelled(report) == [("train.py", 4, "gate.data.mul_(2)")]
    assert any("SIGTERM" in note for note in report["notes"])


def test_the_programs_handler_runs_alone_until_it_restores_the_default(tmp_path):
    body = """\
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
earlier = signal.signal(signal.SIGTERM, lambda *_: print("checkpoint", flush=True))
assert earlier is signal.SIG_DFL
terminate()
print("went on", flush=True)
signal.signal(signal.SIGTERM, earlier)
terminate()
"""
    done = guarded(tmp_path, body)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "checkpoint\nwent on\nreport\n")


def test_an_event_loops_handler_is_respected(tmp_path):
    body = """\
import asyncio
async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    terminate()
    await stop.wait()
asyncio.run(main())
print("went on", flush=True)
terminate()
"""
    done = guarded(tmp_path, body)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "went on\nreport\n"), done.stderr


def test_a_signal_that_was_ignored_from_the_start_stays_so(tmp_path):
    done = guarded(
        tmp_path, "terminate()", preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN)
    )
    assert (done.returncode, done.stdout) == (0, "")


def test_a_forked_worker_that_is_terminated_at_once_dies_alone_and_silently(tmp_path):
    body = """\
import multiprocessing
for _ in range(10):
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
    worker.start()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM
time.sleep(0.5)
"""
    done = guarded(tmp_path, body)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="a mutex of zeros is valid only there")
def test_a_process_that_is_stuck_in_compiled_code_still_dies(tmp_path):
    body = """\
import threading
threading.Timer(0.5, terminate).start()
mutex = ctypes.create_string_buffer(128)
for _ in range(2):
    ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""
    done = guarded(tmp_path, body)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "")
    assert "no report" in done.stderr
