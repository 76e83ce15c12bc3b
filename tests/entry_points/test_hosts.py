"""The command among launchers, environment variables, git, and notebooks' own magics."""

import json
import os
import subprocess
import sys

import pytest

from inplace_magic.errors import Unpatchable
from inplace_magic.run.patch import FileChange, write_changes
from tests.entry_points.helpers import BROKEN, COMMAND, REPAIRED, notebook_json, read_report, run

pytestmark = pytest.mark.slow


def check(folder, text, *words, name="train.py", **options):
    (folder / name).write_text(text)
    return run(COMMAND, *words, name, cwd=folder, **options)


@pytest.mark.parametrize("flags", [[], ["--verify", "--allow-effects"]], ids=["plain", "verify"])
def test_torch_reads_the_variables_that_the_script_sets_first(tmp_path, flags):
    first = 'import os\nassert os.environ["OMP_NUM_THREADS"] == "2"\n'
    first += 'os.environ["OMP_NUM_THREADS"] = "1"\n'
    noting = 'import torch\nprint(torch.get_num_threads(), file=open("threads", "a"))\n'
    done = check(tmp_path, first + noting + BROKEN, *flags, env={"OMP_NUM_THREADS": "2"})
    assert "saved-mutated" in done.stderr
    assert (tmp_path / "threads").read_text().split() == ["1"] * (3 if flags else 1)


def test_torch_may_first_be_imported_for_a_thread(tmp_path):
    early = "import threading\nloader = threading.Thread(target=__import__, args=['torch'])\n"
    assert "gate *= 2" in check(tmp_path, f"{early}loader.start()\nloader.join()\n{BROKEN}").stderr


def test_asking_whether_torch_is_installed_does_not_import_it(tmp_path):
    asks = "import importlib.util, sys\nimportlib.util.find_spec('torch')\n"
    asks += "print('torch' in sys.modules)\n"
    done = check(tmp_path, asks + BROKEN)
    assert done.stdout == "False\n" and "saved-mutated" in done.stderr


def test_a_launchers_rank_goes_to_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint(sys.argv[1:])")
    done = run(COMMAND, "--local_rank=0", "--deep", "train.py", "--epochs", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "['--local_rank=0', '--epochs']\n")


def test_a_notebook_has_an_event_loop_and_the_kernels_magics(tmp_path):
    cells = (
        "%clear\nimport asyncio, torch\nloop = asyncio.get_running_loop()",
        "%%capture\nassert asyncio.get_running_loop() is loop",
        "await asyncio.sleep(0)\n%load_ext inplace_magic",
        f"%%autograd_check\n{BROKEN}",
    )
    check(tmp_path, notebook_json(*cells), "--json", "report.json", name="a.ipynb")
    assert [x["kind"] for x in read_report(tmp_path / "report.json")["findings"]] == [
        "saved-mutated"
    ]


def test_what_numpy_keeps_in_a_context_variable_lasts_from_cell_to_cell(tmp_path):
    cells = "import numpy\nnumpy.seterr(divide='raise');", "print(numpy.geterr()['divide'])"
    assert check(tmp_path, notebook_json(*cells), name="a.ipynb").stdout == "raise\n"


@pytest.mark.parametrize(
    ("first", "encoding", "flags"),
    [("\ufeff# é", "utf-8", []), ("# coding: latin-1\n# é", "latin-1", ["--verify"])],
)
def test_fix_keeps_the_encoding_the_line_ends_and_the_mode(tmp_path, first, encoding, flags):
    def saved(text):
        return f"{first}\n{text}".replace("\n", "\r\n").encode(encoding)

    script = tmp_path / "train.py"
    script.write_bytes(saved(BROKEN))
    script.chmod(0o750)
    done = run(COMMAND, "--fix", *flags, "train.py", cwd=tmp_path)
    assert "edited train.py" in done.stderr and not done.stdout
    assert script.read_bytes() == saved(REPAIRED) and script.stat().st_mode & 0o777 == 0o750
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_fix_leaves_a_file_that_was_edited_during_the_run(tmp_path):
    text = f"print('# mine', file=open(__file__, 'a'), flush=True)\n{BROKEN}"
    assert "has changed" in check(tmp_path, text, "--fix").stderr
    assert (tmp_path / "train.py").read_text() == f"{text}# mine\n"


def test_no_file_is_written_if_one_has_changed(tmp_path):
    paths = tmp_path / "a.py", tmp_path / "b.py"
    for path, content in zip(paths, (b"old", b"newer"), strict=True):
        path.write_bytes(content)
    with pytest.raises(Unpatchable, match="has changed"):
        write_changes(dict.fromkeys(paths, FileChange(b"old", b"fixed")))
    assert [path.read_bytes() for path in paths] == [b"old", b"newer"]


def test_the_patch_applies_in_a_subfolder_that_has_one_of_its_own_name(tmp_path):
    folder = tmp_path / "project"
    (folder / "project").mkdir(parents=True)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    patch = check(folder, BROKEN, "--diff", name="project/train.py").stdout
    subprocess.run(["git", "apply"], cwd=folder, input=patch, text=True, check=True)
    assert (folder / "project/train.py").read_text() == REPAIRED


@pytest.mark.parametrize("flags", [[], ["--verify"]], ids=["plain", "verify"])
def test_a_file_that_a_cell_wrote_is_repaired_in_that_cell(tmp_path, flags):
    text = notebook_json(f"%%writefile model.py\n{BROKEN}", "import model")
    done = check(tmp_path, text, "--fix", *flags, name="a.ipynb")
    cell = json.loads((tmp_path / "a.ipynb").read_text())["cells"][0]
    assert "".join(cell["source"]) == f"%%writefile model.py\n{REPAIRED}", done.stderr
    assert run(COMMAND, "a.ipynb", cwd=tmp_path).returncode == 0


def test_a_live_notebook_names_the_cell_that_wrote_the_file(run_cell, check_cell, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    run_cell(f"%%writefile written_model.py\n{BROKEN}")
    (error,) = check_cell("import written_model").errors
    assert any("In[1] writes" in note for note in error.notes)


def verdict_in(folder):
    fix = read_report(folder / "report.json")["findings"][0]["fixes"][0]
    return fix["verdict"], fix["verdict_reason"]


VERIFY = "--verify", "--json", "report.json"


def test_an_extra_run_can_print_what_a_code_page_lacks(tmp_path):
    # As on Windows, where a console takes any character and a file does not.
    code_page = "if not sys.stdout.seekable(): sys.stdout.reconfigure(encoding='utf-8')\n"
    text = f"import sys\n{code_page}print('\\u2713')\n{BROKEN}"
    check(tmp_path, text, *VERIFY, env={"PYTHONIOENCODING": "cp1252"})
    assert verdict_in(tmp_path)[0] == "verified"


SPAWNED = """\
import numpy, torch
class Noise(list):
    def __getitem__(self, index):
        return numpy.random.default_rng().random(3, dtype="f")
if __name__ == "__main__":
    weight = torch.ones(3, requires_grad=True)
    workers = dict(num_workers=1, multiprocessing_context="spawn")
    for x in torch.utils.data.DataLoader(Noise([0]), **workers):
        gate = (weight * x).sigmoid()
        gate *= 2
        gate.sum().backward()
"""


def test_spawned_workers_draw_alike_in_every_extra_run(tmp_path):
    check(tmp_path, SPAWNED, *VERIFY)
    assert verdict_in(tmp_path)[0] == "verified"


def test_a_program_that_starts_its_own_ranks_is_not_run_again(tmp_path):
    joins = (
        "import torch\nfrom torch.testing._internal.distributed.fake_pg import FakeStore\n"
        "torch.distributed.init_process_group('fake', store=FakeStore(), rank=0, world_size=2)\n"
    )
    check(tmp_path, joins + BROKEN, *VERIFY)
    (path,) = tmp_path.glob("report*.json")
    assert "one rank" in read_report(path)["findings"][0]["fixes"][0]["verdict_reason"]


def test_a_test_is_verified_without_pytests_cache(tmp_path):
    body = "".join(f"    {line}\n" for line in BROKEN.splitlines())
    (tmp_path / "test_it.py").write_text(f"def test_it():\n{body}")
    flags = "--autograd-check-verify", "-p", "no:cacheprovider", "--strict-config"
    assert "verdict: verified" in run(sys.executable, "-m", "pytest", *flags, cwd=tmp_path).stdout
