"""The recipes of docs/trainers.md run, and their faults are told in the user's own terms."""

import re
import runpy

import pytest

from inplace_magic import last_report
from inplace_magic.render.diff import apply_edits
from tests.entry_points.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PAGE = (ROOT / "docs" / "trainers.md").read_text()
LIGHTNING, HUGGING_FACE, PEFT = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def report_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *, raises=False):
        script = tmp_path / f"train{len(list(tmp_path.glob('*.py')))}.py"
        script.write_text(text)
        try:
            runpy.run_path(str(script))
        except RuntimeError:
            assert raises
        return last_report()

    return run


def arrow_of(report):
    label = report.errors[0].main_label(report.sources)
    source = report.sources[label.source]
    assert re.search(rf"--> \S*train\d\.py, line {label.line}\n", str(report))
    return source.text.split("\n")[label.line - 1].strip()


def states(report, part):
    return {row.state for row in report.learning if any(part in x for x in row.parameters)}


@pytest.mark.parametrize("recipe", [LIGHTNING, HUGGING_FACE], ids=["lightning", "hugging face"])
def test_the_recipe_is_clean_and_learns(report_of, recipe):
    report = report_of(recipe)
    assert not (report.errors or report.warnings) and states(report, "") == {"learns"}


def test_state_on_a_lightning_module_is_named_and_repaired(report_of):
    broken = re.sub(r".*# without this.*\n", "", LIGHTNING)
    report = report_of(broken, raises=True)
    assert arrow_of(report) == "self.state = self.cell(batch, self.state)"
    assert "`self.state`" in report.errors[0].message
    assert "`Forecaster.cell`" in str(report) and "unnamed" not in str(report)
    repaired = report_of(apply_edits(broken, report.errors[0].fixes[0].edits))
    assert not repaired.errors and states(repaired, "") == {"learns"}


def test_a_write_in_compute_loss_has_the_arrow(report_of):
    report = report_of(HUGGING_FACE.replace("= chances *", "*="), raises=True)
    assert arrow_of(report).startswith("chances *= 0.98") and report.errors[0].variable == "chances"


@pytest.mark.parametrize(("task", "head"), [("", "frozen"), ('task_type="SEQ_CLS", ', "learns")])
def test_the_adapters_learn_and_the_head_only_with_its_task(report_of, task, head):
    untrained = HUGGING_FACE.partition("\nclass ")[0]
    report = report_of(untrained + PEFT.replace("LoraConfig(", f"LoraConfig({task}"))
    assert states(report, "lora_") == {"learns"} and states(report, "embeddings") == {"frozen"}
    assert head in states(report, "classifier") and not report.warnings
