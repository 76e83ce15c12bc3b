"""The extra runs of a script, a notebook and a test change nothing outside."""

import sys

import pytest

from tests.entry_points.helpers import notebook_json, read_report, run
from tests.verify.effects import (
    COMPILED,
    DIVERTED,
    FAULT,
    IMPORTS,
    STOPPED,
    fill,
    indented,
    listening,
    needs_landlock,
    state_of,
)

pytestmark = pytest.mark.slow

NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # which the user's own run would write
LATER = "import atexit\natexit.register(os.remove, 'log.csv')\n"
SPAWNED = """\
import os, torch
if __name__ != "__main__":
    open("log.csv", "w").close()
class Cached(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        os.remove("notes.txt")
        return torch.ones(2)
if __name__ == "__main__":
{fault}
    for _ in torch.utils.data.DataLoader(Cached(), num_workers=1, multiprocessing_context={how!r}):
        assert not os.path.exists("notes.txt")
"""
NET = """\
import torch
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        gate = super().forward(x).sigmoid()
        gate *= 2
        return {"loss": (gate - labels).square().mean()}
data = [{"x": torch.randn(2), "labels": torch.ones(2)} for _ in range(8)]
"""
TRAINERS = {
    "lightning": """\
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(2, 2)
    def training_step(self, batch):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
loader = torch.utils.data.DataLoader(data, 4)
lightning.Trainer(max_epochs=2, log_every_n_steps=1).fit(Model(), loader)
""",
    "transformers": """\
import transformers
arguments = transformers.TrainingArguments("out", max_steps=4, save_steps=1, save_total_limit=1)
trainer = transformers.Trainer(Net(2, 2), arguments, train_dataset=data)
trainer.train()
trainer.save_model()
""",
}


@pytest.fixture
def verify(tmp_path):
    """Gives the first fix, once it has seen that the folder is as it was."""
    fill(tmp_path)

    def verify(text, *flags, name="train.py", but=()):
        (tmp_path / name).write_text(text)
        before = state_of(tmp_path)
        command = sys.executable, "-m", "inplace_magic", "--verify", "--json", "r.json", *flags
        done = run(*command, name, cwd=tmp_path, env=NO_BYTECODE)
        assert state_of(tmp_path, "r.json", *but) == before, done.stderr
        return read_report(tmp_path / "r.json")["findings"][0]["fixes"][0]

    return verify


def assert_whole_run_verified(fix):
    reason = fix["verdict_reason"]
    assert fix["verdict"] == "verified", reason
    assert "raises" not in reason and "not compared" not in reason


def test_a_scripts_writes_are_diverted_also_at_exit_and_in_each_round_of_a_patch(verify):
    assert_whole_run_verified(verify(IMPORTS + FAULT + DIVERTED + LATER, "--diff"))


def test_a_notebooks_writes_are_diverted_and_its_shell_command_is_not_run(verify):
    fix = verify(notebook_json(IMPORTS, FAULT, DIVERTED, "!rm best.pt"), name="train.ipynb")
    assert fix["verdict"] == "verified"
    assert "line 1 of In[4] would start a program" in fix["verdict_reason"]


def test_a_tests_writes_are_diverted_and_those_of_its_fixtures_too(tmp_path):
    fill(tmp_path)
    fixture = """\
import pytest
@pytest.fixture
def golden(tmp_path):
    if "agck-" in str(tmp_path):
        open("golden.txt", "w").close()
    yield
    if "agck-" in str(tmp_path):
        os.system("rm best.pt")
"""
    body = indented(FAULT + DIVERTED)
    (tmp_path / "test_it.py").write_text(f"{IMPORTS}{fixture}def test_it(golden):\n{body}")
    before = state_of(tmp_path)
    done = run(sys.executable, "-B", "-m", "pytest", "--autograd-check-verify", cwd=tmp_path)
    assert "verified: values and gradients match the true ones, largest" in done.stdout
    assert state_of(tmp_path, ".pytest_cache") == before


@pytest.mark.parametrize("kind", ["a request", "one that is caught", "a worker"])
def test_another_effect_stops_a_script(verify, kind):
    code, words = STOPPED[kind]
    with listening() as port:
        fix = verify(IMPORTS + FAULT + code.replace("PORT", port))
    assert fix["verdict"] == "verified" and words in fix["verdict_reason"]
    assert "stopped before line 9 of train.py" in fix["verdict_reason"]


def test_an_effect_before_the_fault_gives_no_verdict_and_its_line(verify):
    fix = verify(IMPORTS + "os.system('true')\n" + FAULT)
    assert fix["verdict"] == "not-run"
    assert "line 6 of train.py would start a program" in fix["verdict_reason"]


@needs_landlock
def test_the_system_refuses_compiled_code(verify):
    fix = verify(IMPORTS + FAULT + COMPILED)
    assert (
        fix["verdict"] == "verified"
        and "line 12 of train.py, where the system" in fix["verdict_reason"]
    )


@pytest.mark.parametrize("how", ["spawn", "forkserver"])
def test_workers_that_import_the_script_anew_are_confined_too(verify, how):
    assert_whole_run_verified(verify(SPAWNED.format(fault=indented(FAULT), how=how)))


@pytest.mark.parametrize("library", TRAINERS)
def test_a_trainer_with_its_loggers_and_checkpoints_gets_its_verdict(verify, library, tmp_path):
    pytest.importorskip(library)
    # The user's own run makes these folders, and fails before its first checkpoint.
    fix = verify(NET + TRAINERS[library], but=("lightning_logs", "out"))
    assert_whole_run_verified(fix)
    assert not [*tmp_path.glob("out/*"), *tmp_path.glob("lightning_logs/version_1")]


def test_a_group_of_one_process_needs_no_connection(verify):
    with listening() as port:
        pass
    arguments = f"'gloo', 'tcp://127.0.0.1:{port}', rank=0, world_size=1"
    group = f"torch.distributed.init_process_group({arguments})"
    assert_whole_run_verified(verify(f"import torch\n{FAULT}{group}\n"))
