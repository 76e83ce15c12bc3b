import atexit
import os
import sys
import textwrap

import pytest

# A fault in the checker is a note for users, and must be an exception here.
os.environ["INPLACE_MAGIC_STRICT"] = "1"


@pytest.fixture
def one_of_two_ranks():
    """This process as rank 0 of torch's fake group, whose collectives move no data."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A real IPython shell in an empty folder, with the extension not yet loaded."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from inplace_magic.source import cells

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, colors="nocolor")
    # IPython prints and swallows an exception in an event's callback. Here it must fail the test.
    shell.events.trigger = lambda event, *args: [
        callback(*args) for callback in shell.events.callbacks[event][:]
    ]
    yield shell
    shell.extension_manager.unload_extension("inplace_magic")
    cells.unregister()
    atexit.unregister(shell.atexit_operations)
    shell.user_ns.clear()
    InteractiveShell.clear_instance()


@pytest.fixture
def run_cell(shell):
    """Run a cell, dedented, in a shell that has the extension and torch. Gives IPython's result."""
    shell.run_line_magic("load_ext", "inplace_magic")
    shell.ex("import torch")
    return lambda text: shell.run_cell(textwrap.dedent(text).lstrip("\n"), store_history=True)


@pytest.fixture
def check_cell(run_cell):
    """Run a cell's body under `%%autograd_check`, which becomes line 1. Gives the report."""

    def check(body, flags=""):
        import inplace_magic

        magic = f"%%autograd_check {flags}".rstrip()
        result = run_cell(magic + "\n" + textwrap.dedent(body).lstrip("\n"))
        assert result.error_before_exec is None
        return inplace_magic.last_report()

    return check


@pytest.fixture
def process_group(monkeypatch):
    """A group of this process alone, which is enough for DistributedDataParallel."""
    import torch.distributed as distributed

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def default_device():
    """With DEVICE=cuda in the environment, the tests make their tensors there."""
    if "DEVICE" not in os.environ:
        yield
        return
    import torch

    with torch.device(os.environ["DEVICE"]):
        yield
