"""Programs with many kinds of outside effect, and the means to see that none has happened."""

import contextlib
import os
import socket
import textwrap

import pytest

from inplace_magic.verify.sandbox import landlock

needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="it needs Landlock")

IMPORTS = """\
import ctypes, glob, gzip, logging, multiprocessing, os, pathlib, shutil, socket, sqlite3
import subprocess, sys, tarfile, tempfile, threading, urllib.request, zipfile
from concurrent.futures import ThreadPoolExecutor
from os import remove
import numpy, safetensors.torch, torch
"""
FAULT = """\
gate = torch.ones(3, requires_grad=True).sigmoid()
gate *= 2
gate.sum().backward()
"""
# Each of these reads back what it has done, so a run that passes was given a faithful view.
DIVERTED = """\
ones = torch.ones(2)
with open("log.csv", "a") as log:
    log.write("new\\n")
assert log.name == "log.csv" and open("log.csv").read() == "precious\\nnew\\n"
pathlib.Path("notes.txt").write_text("new")
assert os.path.getsize("notes.txt") == 3
torch.save(ones, "best.pt")
assert torch.load("best.pt").equal(ones) and torch.load("best.pt", mmap=True).equal(ones)
if hasattr(torch.jit, "save"):
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), ones), "traced.pt")
    assert torch.jit.load("traced.pt")(ones).equal(ones)
os.makedirs("runs/a/b")
safetensors.torch.save_file({"w": ones}, "runs/a/w.safetensors")
assert safetensors.torch.load_file("runs/a/w.safetensors")["w"].equal(ones)
numpy.save("runs/ones.npy", ones.numpy())
numpy.load("runs/ones.npy", mmap_mode="r+")[0] = 5
assert numpy.load("runs/ones.npy")[0] == 5
with tempfile.NamedTemporaryFile("w", dir="old", delete=False) as partial:
    partial.write("whole")
os.replace(partial.name, "old/1.pt")
remove("old/2.pt")
assert glob.glob("old/*.pt") == ["old/1.pt"] and open("old/1.pt").read() == "whole"
assert [path.name for path in pathlib.Path("old").glob("*.pt")] == ["1.pt"]
assert pathlib.Path("runs/ones.npy") in pathlib.Path().glob("runs/ones.npy")
shutil.copytree("old", "runs/copy")
shutil.move("old", "older")
assert not os.path.exists("old") and open("older/deep/3.pt").read() == "precious\\n"
shutil.rmtree("tree")
assert "tree" not in os.listdir() and "runs" in os.listdir()
open("link", "w").close()
assert open("target.txt").read() == ""
os.chmod("mode.txt", 0o400), os.utime("mode.txt", (0, 0)), os.symlink("best.pt", "last.pt")
with tarfile.open("runs/all.tar", "w") as archive, gzip.open("runs/a.gz", "w"):
    archive.add("runs/copy")
zipfile.ZipFile("runs/all.zip", "w").close()
database = sqlite3.connect("runs.db")
database.execute("create table runs (loss)"), database.commit(), database.close()
logging.getLogger("train").addHandler(logging.FileHandler("train.log", "w"))
logging.getLogger("train").error("new")
saver = threading.Thread(target=torch.save, args=(ones, "by_thread.pt"))
saver.start(), saver.join()
class Cached(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        torch.save(ones, f"cache{index}.pt")
        return ones
for _ in torch.utils.data.DataLoader(Cached(), num_workers=1, multiprocessing_context="fork"):
    pass
assert os.path.exists("by_thread.pt") and os.path.exists("cache1.pt")
home = os.getcwd()
os.chdir("runs/a")
open("../../notes.txt", "w").close()
assert os.getcwd() == os.path.join(home, "runs", "a")
os.chdir(home)
"""
# Code that cannot be diverted, and what the verdict says of it. PORT is that of `listening`.
STOPPED = {
    "a request": ("urllib.request.urlopen('http://127.0.0.1:PORT', timeout=2)", "connect to 127"),
    "a datagram": (
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss', ('127.0.0.1', PORT))",
        "connect to 127",
    ),
    "a shell": ("os.system('rm best.pt')", "start a program"),
    "a program": ("subprocess.run(['rm', 'best.pt'])", "start a program"),
    "a signal": ("os.kill(os.getppid(), 18)", "send a signal"),
    "a function that was not replaced": ("__import__('posix').remove('best.pt')", "`best.pt`"),
    "a raw file": ("__import__('io').FileIO('best.pt', 'w')", "change `best.pt`"),
    "one that is caught": (
        "with __import__('contextlib').suppress(BaseException): os.system('rm best.pt')",
        "start a program",
    ),
    "a task": ("ThreadPoolExecutor().submit(lambda: os.system('rm best.pt')).result()", "program"),
    "a worker": (
        "p = multiprocessing.get_context('fork').Process(target=lambda: os.system('rm best.pt')); "
        "p.start(); p.join()",
        "start a program",
    ),
}
COMPILED = """\
libc = ctypes.CDLL(None, use_errno=True)
libc.unlink(b"notes.txt"), libc.truncate(b"log.csv", 0), libc.system(b"rm -r old 2>/dev/null")
if libc.creat(b"best.pt", 0o644) < 0:
    raise RuntimeError(f"unable to create the file: {os.strerror(ctypes.get_errno())}")
"""


def fill(folder):
    names = "log.csv notes.txt best.pt target.txt mode.txt train.log old/1.pt old/2.pt"
    for name in (*names.split(), "old/deep/3.pt", "tree/deep/4.pt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("precious\n")
    (folder / "link").symlink_to("target.txt")


def state_of(folder, *but):
    """Every name below it, with its bytes, its permissions and the time of its last change."""
    state = {}
    for path in folder.rglob("*"):
        if path.relative_to(folder).parts[0] not in (".ipython", *but):
            status = os.lstat(path)
            content = path.is_file() and path.read_bytes()
            state[path] = content, status.st_mode, status.st_mtime_ns
    return state


@contextlib.contextmanager
def listening():
    """Gives a port, and checks at the end that nothing has come to it by TCP or UDP."""
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(tcp.getsockname())
        yield str(tcp.getsockname()[1])
        tcp.setblocking(False), udp.setblocking(False)
        with pytest.raises(BlockingIOError):
            tcp.accept()
        with pytest.raises(BlockingIOError):
            udp.recv(10)


def indented(text):
    return textwrap.indent(text, "    ")
