"""Installed from a wheel and from a git URL, and used outside the checkout."""

import shutil
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.entry_points.helpers import BROKEN, ROOT, labelled, read_report, run

pytestmark = pytest.mark.slow

IN_A_SHELL = """\
import sys, inplace_magic
from IPython.core.interactiveshell import InteractiveShell
assert inplace_magic.__file__.startswith(sys.prefix), inplace_magic.__file__
shell = InteractiveShell.instance()
shell.run_cell("%load_ext inplace_magic")
shell.run_cell("%%autograd_check\\n" + open("train.py").read())
print("widget:", "render" in inplace_magic.explore(inplace_magic.last_report())._esm)
"""


def succeed(*command, cwd):
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the package as it stands, whether or not that is committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "inplace_magic", folder / "inplace_magic")
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=no",
    ]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Package"]):
        succeed("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_carries_every_file_of_the_package(repository, wheel):
    tracked = succeed("git", "ls-files", "inplace_magic", cwd=repository).split()
    assert {name.rpartition(".")[2] for name in tracked} >= {"py", "js", "css"}
    assert set(tracked) <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_diagnoses_a_script_and_a_cell(repository, wheel, tmp_path, origin):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    requirement = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--python", python]
    succeed(*pip, "install", "--no-deps", requirement, cwd=tmp_path)
    # Torch is borrowed from this environment. A path in a .pth file brings no editable install.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (tmp_path / "train.py").write_text(BROKEN)
    command = python.with_name("autograd-check")
    done = run(command, "--json", "r.json", "--html", "r.html", "train.py", cwd=tmp_path)
    assert done.returncode == 1
    assert labelled(read_report(tmp_path / "r.json")) == [("train.py", 4, "gate *= 2")]
    assert "svg" in (tmp_path / "r.html").read_text()
    shown = succeed(python, "-c", IN_A_SHELL, cwd=tmp_path)
    assert " 5 | gate *= 2" in shown
    assert "widget: True" in shown


@pytest.mark.parametrize(
    ("libc", "free_threaded", "is_asked_for"),
    [("glibc", 0, True), ("", 0, False), ("glibc", 1, False)],
)
def test_pygraphviz_is_asked_for_only_where_it_has_a_wheel(
    monkeypatch, libc, free_threaded, is_asked_for
):
    import hatch_build

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(hatch_build.platform, "libc_ver", lambda: (libc, ""))
    monkeypatch.setattr(hatch_build.sysconfig, "get_config_var", lambda name: free_threaded)
    hook = hatch_build.Dependencies("", {"dependencies": ["torch"], "pygraphviz": "pygraphviz"})
    hook.update(metadata := {})
    assert metadata["dependencies"] == ["torch", "pygraphviz"][: 1 + is_asked_for]
