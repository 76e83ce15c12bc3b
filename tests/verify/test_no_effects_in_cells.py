"""A cell's extra runs change nothing outside, with Landlock and without."""

import logging
import os
import signal
import socket
import tempfile
import threading
import time

import pytest
import torch

import inplace_magic
from inplace_magic.verify.cells import offers, sealed
from inplace_magic.verify.sandbox import file_view, landlock
from tests.verify.effects import (
    COMPILED,
    DIVERTED,
    FAULT,
    IMPORTS,
    STOPPED,
    fill,
    listening,
    needs_landlock,
    state_of,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning"),
]


@pytest.fixture(params=[pytest.param("landlock", marks=needs_landlock), "python alone"])
def layers(request, monkeypatch):
    if request.param != "landlock":
        monkeypatch.setattr(landlock, "is_available", lambda: False)


@pytest.fixture
def verify(run_cell, check_cell, tmp_path):
    """Gives the first fix, once it has seen that the folder is as it was."""
    fill(tmp_path)
    run_cell(IMPORTS).raise_error()

    def verify(cell):
        before = state_of(tmp_path), dict(os.environ), os.getcwd(), open, os.remove
        report = check_cell(cell, "--verify")
        assert (state_of(tmp_path), dict(os.environ), os.getcwd(), open, os.remove) == before
        return report.errors[0].fixes[0]

    return verify


def assert_whole_run_verified(fix):
    assert fix.verdict == "verified" and "raises" not in fix.verdict_reason, fix.verdict_reason
    assert "not compared" not in fix.verdict_reason


def test_common_writes_are_diverted_and_can_be_read_back(layers, verify):
    assert_whole_run_verified(verify(FAULT + DIVERTED))
    assert logging.getLogger("train").handlers == []


def test_the_button_changes_nothing_either(verify, check_cell, tmp_path):
    report, before = check_cell(FAULT + DIVERTED), state_of(tmp_path)
    judged = offers.verify_fix(report, 0, 0, lambda progress: None)
    assert_whole_run_verified(judged.report.errors[0].fixes[0])
    assert state_of(tmp_path) == before


@pytest.mark.parametrize("kind", STOPPED)
def test_any_other_effect_stops_the_run_and_the_verdict_covers_what_ran(layers, verify, kind):
    code, words = STOPPED[kind]
    with listening() as port:
        fix = verify(FAULT + code.replace("PORT", port))
    assert fix.verdict == "verified", fix.verdict_reason
    assert "stopped before line 5 of the cell" in fix.verdict_reason
    assert words in fix.verdict_reason


def test_an_effect_before_the_fault_gives_no_verdict_and_its_line(layers, verify):
    fix = verify("x = 1\nos.system('true')\n" + FAULT)
    assert fix.verdict == "not-run"
    assert "line 3 of the cell would start a program" in fix.verdict_reason
    assert "--allow-effects" in fix.verdict_reason


def test_effects_can_be_allowed(verify, check_cell, tmp_path):
    report = check_cell("os.system('echo >> count')\n" + FAULT, "--verify --allow-effects")
    assert_whole_run_verified(report.errors[0].fixes[0])
    assert (tmp_path / "count").read_text() == "\n" * 3
    assert "outside effects happened" in report.notes[-1]


@needs_landlock
def test_the_system_refuses_compiled_code_and_the_kernel_can_still_write(
    verify, run_cell, tmp_path
):
    fix = verify(FAULT + COMPILED)
    assert (
        fix.verdict == "verified" and "line 8 of the cell, where the system" in fix.verdict_reason
    )
    run_cell(COMPILED).raise_error()
    assert (tmp_path / "best.pt").read_text() == ""


def test_a_file_that_is_too_large_to_copy_stops_the_run(verify, monkeypatch):
    monkeypatch.setattr(file_view, "LARGEST_COPY", 3)
    assert "`log.csv`, which is too large" in verify(FAULT + "open('log.csv', 'a')").verdict_reason


def test_files_and_loggers_of_earlier_cells_get_nothing_and_still_work(
    layers, verify, run_cell, tmp_path
):
    run_cell("""
        log, raw = open("log.csv", "a"), open("raw.npy", "wb")
        descriptor = os.open("notes.txt", os.O_WRONLY)
        text = __import__("io").StringIO()
        logger = logging.getLogger("earlier")
        logger.addHandler(logging.FileHandler("late.log", delay=True))
    """).raise_error()
    uses = """\
print("row", file=log, flush=True), numpy.save(raw, numpy.ones(2)), os.write(descriptor, b"x")
text.write("x"), logger.error("row")
log.close(), raw.close(), logger.handlers.pop().close()
"""
    assert_whole_run_verified(verify(FAULT + uses))
    run_cell(uses + "assert text.getvalue() == 'x'\nos.close(descriptor)").raise_error()
    assert (tmp_path / "log.csv").read_text() == "precious\nrow\n"
    assert (tmp_path / "late.log").read_text() == "row\n"


def test_a_file_that_is_being_read_keeps_its_place(verify, run_cell, shell):
    run_cell("rows = open('log.csv')")
    verify(FAULT + "rows.read()")
    assert shell.ev("rows.read()") == "precious\n"


@pytest.mark.parametrize(
    ("held", "use"),
    [
        ("socket.socketpair()", "tracker.held[0].sendall(b'loss')"),
        ("__import__('queue').Queue()", "tracker.held.put(1)"),
        ("open(os.pipe()[1], 'w')", "tracker.held.write('loss')"),
    ],
)
def test_a_librarys_open_channel_is_not_used(layers, verify, run_cell, held, use):
    run_cell(f"tracker = type(os)('tracker')\ntracker.held = {held}").raise_error()
    assert "before line 5 of the cell" in verify(FAULT + use).verdict_reason


def test_a_queue_that_a_thread_serves_is_neither_fed_nor_copied(verify, run_cell, shell):
    run_cell("""
        rows = __import__("queue").Queue()
        server = threading.Thread(target=lambda: open(rows.get(), "w").close())
        server.start()
        __import__("time").sleep(0.2)
    """).raise_error()
    fix = verify(FAULT + "rows.put('best.pt'), rows.join()")
    run_cell("rows.put(os.devnull), server.join()").raise_error()
    assert fix.verdict == "verified" and "a thread or a process that was" in fix.verdict_reason


def test_a_process_pool_from_before_stops_the_run_and_goes_on_working(verify, run_cell):
    run_cell("""
        from concurrent.futures import ProcessPoolExecutor
        pool = ProcessPoolExecutor(1)
        pool.submit(abs, 1).result()
    """).raise_error()
    fix = verify(FAULT + "with pool: pool.submit(os.remove, 'best.pt').result()")
    run_cell("with pool: assert pool.submit(abs, -1).result(30) == 1").raise_error()
    assert fix.verdict == "verified" and "a process that was running" in fix.verdict_reason


def test_persistent_workers_are_left_to_the_users_loader(verify, run_cell):
    run_cell("""
        loader = torch.utils.data.DataLoader([1, 2], num_workers=1, persistent_workers=True)
        list(loader)
    """).raise_error()
    assert_whole_run_verified(verify(FAULT + "assert len(list(loader)) == 2"))
    run_cell("assert len(list(loader)) == 2\ndel loader").raise_error()


def test_a_librarys_pool_is_confined_for_the_run_and_only_for_that(verify, run_cell, tmp_path):
    run_cell("tracker = type(os)('tracker')\ntracker.pool = ThreadPoolExecutor(1)").raise_error()
    task = "tracker.pool.submit(os.remove, 'best.pt').result()\ntracker.pool.shutdown()"
    assert_whole_run_verified(verify(FAULT + task))
    run_cell(task).raise_error()
    assert not (tmp_path / "best.pt").exists()


@pytest.mark.parametrize(
    ("effect", "verdict"),
    [("open('log.csv', 'w')", "verified"), ("os.system('rm log.csv')", "not-run")],
)
def test_the_copying_itself_changes_nothing(verify, run_cell, effect, verdict):
    run_cell(f"""
        class Log:
            def __setstate__(self, state):
                {effect}
        log = Log()
        log.rows = 0
    """).raise_error()
    assert verify("log.rows = 1\n" + FAULT).verdict == verdict


def test_a_copys_finalizer_deletes_nothing(verify, run_cell, tmp_path):
    run_cell("""
        class Owner:
            def __init__(self, path): self.path = path
            def __del__(self): open(self.path, "w").close()
        owner = Owner("best.pt")
    """)
    verify("owner.path\n" + FAULT + "other = Owner('notes.txt')")
    run_cell("import gc; gc.collect()")
    assert (tmp_path / "best.pt").read_text() == (tmp_path / "notes.txt").read_text() != ""
    run_cell("del owner")


def test_the_kernels_other_threads_go_on_writing_and_connecting(layers, verify, shell, tmp_path):
    asked, done = threading.Lock(), threading.Lock()
    asked.acquire(), done.acquire()
    shell.user_ns.update(asked=asked, done=done)

    def work(folder, address):
        for _ in range(2):
            asked.acquire(timeout=60)
            with open(os.path.join(folder, "rows"), "a") as rows:
                rows.write("x")
            socket.create_connection(address).close()
            done.release()

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=work, args=(folder, server.getsockname())).start()
        assert_whole_run_verified(verify(FAULT + "asked.release(), done.acquire(timeout=60)"))
        with open(os.path.join(folder, "rows")) as rows:
            assert rows.read() == "xx"


def test_a_thread_that_outlives_the_run_cannot_write_later(layers, verify, shell, tmp_path):
    threads, gate = set(threading.enumerate()), threading.Lock()
    shell.user_ns["held"] = gate
    with gate:
        late = "def late(held=held):\n    with held: open('best.pt', 'w')\n"
        verify(FAULT + late + "threading.Thread(target=late).start()")
    leftovers = set(threading.enumerate()) - threads
    assert leftovers
    for thread in leftovers:
        thread.join(30)
    assert (tmp_path / "best.pt").read_text() == "precious\n"


def test_signal_handlers_and_exit_functions_are_not_left_behind(layers, verify):
    import atexit

    before = signal.getsignal(signal.SIGUSR1), atexit._ncallbacks()
    code = "import atexit, signal\nsignal.signal(signal.SIGUSR1, print), atexit.register(print)"
    assert_whole_run_verified(verify(FAULT + code))
    assert (signal.getsignal(signal.SIGUSR1), atexit._ncallbacks()) == before


@needs_landlock
def test_a_run_that_waits_for_its_stopped_thread_does_not_hang_the_kernel(
    verify, shell, monkeypatch
):
    monkeypatch.setattr(sealed, "SECONDS_TO_END", 0.2)
    shell.user_ns["held"] = held = threading.Lock()
    with held:
        fix = verify(
            FAULT + "threading.Thread(target=os.system, args=['true']).start()\nheld.acquire()"
        )
    assert fix.verdict == "not-run" and "start a program" in fix.verdict_reason
    for thread in threading.enumerate():
        if thread.name == "autograd-check":
            thread.join(30)
    torch.ones(1, requires_grad=True).sum().backward()


def test_an_interrupt_ends_the_extra_run(layers, verify, shell):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    shell.user_ns["held"] = held = threading.Lock()
    held.acquire()

    def interrupt():
        held.acquire(timeout=60)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    try:
        fix = verify(FAULT + "held.release()\nwhile True: made = 1")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert fix.verdict_reason == "verification was interrupted" and "made" not in shell.user_ns


def test_a_cell_that_resumes_from_its_own_checkpoint_gets_a_verdict(verify, check_cell, tmp_path):
    time.sleep(0.05)
    cell = "if not os.path.exists('out/done'):\n" + "".join(
        f"    {line}\n"
        for line in (*FAULT.replace("gate *=", "gate.data *=").splitlines(), "os.mkdir('out')")
    )
    report = check_cell(cell + "    open('out/done', 'w').close()", "--verify")
    assert_whole_run_verified(report.errors[0].fixes[0])
    assert "did not see the files" in inplace_magic.last_report().notes[-1]
    assert (tmp_path / "out/done").exists()
