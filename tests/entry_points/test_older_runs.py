"""A fault that comes from an older run of a cell, and the cells to run again."""

import re

import pytest

import inplace_magic
from inplace_magic.reporting.older_runs import OlderRuns
from inplace_magic.source import cells
from inplace_magic.source.cell_history import History

NET = """\
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        h = self.layer(x).sigmoid()
        h *= 2
        return h"""
REPAIRED = NET.replace("h *= 2", "h = h * 2")
TRAIN = "%%autograd_check\nmodel(x).sum().backward()\noptimizer.step()"
NOTEBOOK = {
    "net": NET,
    "data": "x = torch.randn(2, 4)",
    "model": "model = Net()",
    "look": "print(model)",
    "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    "train": TRAIN,
}


class Notebook:
    """Runs named cells, as a front end that sends their ids or as one that does not."""

    def __init__(self, shell, sends_ids):
        self.shell, self.sends_ids = shell, sends_ids
        self.texts, self.names = {}, {}

    def run(self, *names, **edited):
        """The edited cells run first. Gives the latest report."""
        self.texts |= edited
        for name in (*edited, *names):
            self.names[f"In[{self.shell.execution_count}]"] = name
            cell_id = name if self.sends_ids else None
            self.shell.run_cell(self.texts[name], store_history=True, cell_id=cell_id)
        return inplace_magic.last_report()

    def advised(self, finding):
        return [self.names[label] for label in re.findall(r"In\[\d+\]", finding.advice)]

    def after_an_edit(self, report):
        history = History(cells.register(self.shell).runs())
        found = OlderRuns(report, history, self.shell.user_ns).after_an_edit(report.errors[0])
        return {
            self.names[report.sources[key].label]: [self.names[each.label] for each in sources]
            for key, sources in found.items()
        }


@pytest.fixture(params=[True, False], ids=["with ids", "without ids"])
def notebook(request, shell, run_cell):
    return Notebook(shell, request.param)


def older_run(finding):
    return " ".join(cause.text for cause in finding.causes if cause.name == "older-run")


def test_an_edit_of_a_class_needs_the_cells_that_made_the_model_and_no_others(notebook):
    report = notebook.run(**NOTEBOOK)
    assert not older_run(report.errors[0])
    assert notebook.after_an_edit(report) == {
        "net": ["net", "model", "optimizer", "train"],
        "train": ["train"],
    }


@pytest.mark.parametrize("flags", ["", " --verify"])
def test_a_model_of_the_older_class_gets_advice_that_ends_in_a_clean_run(notebook, flags):
    notebook.run(**NOTEBOOK | {"train": TRAIN.replace("\n", f"{flags}\n", 1)})
    (finding,) = notebook.run("train", net=REPAIRED).errors
    assert older_run(finding).startswith(
        "`model` and `optimizer` still come from the `Net` of In[1], which In[7] has replaced."
    )
    assert finding.fixes == ()
    assert notebook.advised(finding) == ["model", "optimizer"]
    assert notebook.run(*notebook.advised(finding), "train").findings == ()


def test_a_cell_that_loaded_weights_into_the_model_is_named_too(notebook):
    *setup, train = NOTEBOOK.items()
    notebook.run(weights="saved = torch.nn.Linear(4, 4).state_dict()", **dict(setup))
    notebook.run(load="model.layer.load_state_dict(saved)", **dict([train]))
    (finding,) = notebook.run("train", net=REPAIRED).errors
    assert notebook.advised(finding) == ["model", "optimizer", "load"]


def test_a_class_that_is_run_again_unchanged_keeps_its_fix(notebook):
    notebook.run(**NOTEBOOK)
    (finding,) = notebook.run("net", "train").errors
    assert not older_run(finding)
    assert finding.fixes[0].edits


def test_a_fault_that_the_edit_left_in_the_new_model_is_no_older_run(notebook):
    notebook.run(**NOTEBOOK)
    (finding,) = notebook.run("model", "optimizer", "train", net=NET.replace("2", "3")).errors
    assert not older_run(finding)
    assert finding.fixes[0].edits[0].text.strip() == "h = h * 3"


def test_a_cell_that_failed_before_its_new_class_has_replaced_nothing(notebook):
    notebook.run(**NOTEBOOK)
    (finding,) = notebook.run("train", net=f"1 / 0\n{REPAIRED}").errors
    assert not older_run(finding)


def test_a_tensor_of_an_older_run_is_noticed(shell, run_cell):
    notebook = Notebook(shell, sends_ids=True)
    forward = "w = torch.ones(3, requires_grad=True)\ngate = w.sigmoid()\ngate *= 2"
    run_cell("%autograd_check on")
    notebook.run(forward=forward, loss="loss = gate.sum()", backward="loss.backward()")
    repaired = forward.replace("gate *= 2", "gate = gate * 2")
    (finding,) = notebook.run("backward", forward=repaired).errors
    assert older_run(finding).startswith("`loss` still comes from In[2], an older run of the cell")
    assert notebook.advised(finding) == ["loss"]
    assert notebook.run("loss", "backward").findings == ()


def test_a_write_to_an_earlier_cells_result_needs_that_cell_again(notebook):
    report = notebook.run(
        weight="w = torch.ones(3, requires_grad=True)",
        forward="gate = w.sigmoid()",
        train="%%autograd_check\ngate *= 2\ngate.sum().backward()",
    )
    assert notebook.after_an_edit(report)["train"] == ["forward", "train"]


def test_a_fault_within_one_cell_has_no_other_cell_parsed(shell, run_cell):
    run_cell("%autograd_check on")
    run_cell("unrelated = 1")
    run_cell("gate = torch.ones(3, requires_grad=True).exp()\ngate *= 2\ngate.sum().backward()")
    assert inplace_magic.last_report().errors
    unrelated = cells.register(shell).runs()[1].document
    assert unrelated.source.text == "unrelated = 1"
    assert "tree" not in vars(unrelated)
