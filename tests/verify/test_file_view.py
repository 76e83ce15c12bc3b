"""Any sequence of file operations looks the same in a confined run, and changes no real file."""

import glob
import os
import random
import shutil
from pathlib import Path

import pytest

from inplace_magic.verify.sandbox.confining import confined_in_kernel
from inplace_magic.verify.sandbox.workspace import Workspace
from tests.verify.effects import state_of

PATHS = ["a", "b", "new", "d", "d/a", "d/new", "d/e", "d/e/a", "new/a", "link", "up/a", "d/../a"]


def write(path, mode):
    with open(path, mode) as file:
        return file.write(mode)


ONE_PATH = [
    *(lambda path, mode=mode: write(path, mode) for mode in ("w", "a", "x", "r+")),
    lambda path: Path(path).read_text(),
    lambda path: sorted(os.listdir(path)),
    lambda path: (os.path.exists(path), os.path.isdir(path), os.path.islink(path)),
    lambda path: os.truncate(path, 1),
    lambda path: os.mkdir(path),
    lambda path: os.makedirs(path, exist_ok=True),
    lambda path: os.remove(path),
    lambda path: os.rmdir(path),
    lambda path: shutil.rmtree(path),
    lambda path: os.symlink("b", path),
]
TWO_PATHS = [lambda old, new: os.replace(old, new), lambda old, new: shutil.copy(old, new)]


def random_steps(seed):
    draw = random.Random(seed)
    operations = draw.choices(ONE_PATH + TWO_PATHS * 3, k=draw.randint(2, 12))
    return [(step, *draw.choices(PATHS, k=1 + (step in TWO_PATHS))) for step in operations]


def filled(folder):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/e/a"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("d/a")
    (folder / "up").symlink_to("d")
    return folder


def outcomes(steps, folder):
    os.chdir(folder)
    found = []
    for operation, *paths in steps:
        try:
            found.append(operation(*paths))
        except OSError:
            found.append("refused")
    names = sorted(glob.glob("*") + glob.glob("*/*") + glob.glob("*/*/*"))
    return found, [(name, os.path.isfile(name) and Path(name).read_text()) for name in names]


@pytest.mark.slow
def test_the_view_behaves_as_a_file_system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs, plain, kept = (
        list(map(random_steps, range(500))),
        tmp_path / "plain",
        tmp_path / "kept",
    )
    expected = [outcomes(steps, filled(plain / str(n))) for n, steps in enumerate(programs)]
    folders = [filled(kept / str(number)) for number in range(len(programs))]
    before = state_of(kept)
    with Workspace.made(False) as workspace, confined_in_kernel(workspace.for_next_run()):
        seen = list(map(outcomes, programs, folders))
        os.chdir(tmp_path)
    assert state_of(kept) == before
    for steps, one, other in zip(programs, seen, expected, strict=True):
        assert one == other, [(step[0].__code__.co_firstlineno, *step[1:]) for step in steps]
