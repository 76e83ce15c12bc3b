"""Warnings and the new errors in the magic, the report, the explorer, the command and pytest."""

import json
import sys

import pytest

from inplace_magic import Report
from inplace_magic.magic import POINTER
from inplace_magic.render.excerpts import for_storing
from inplace_magic.render.graph.view import Request
from inplace_magic.render.html import render_page
from inplace_magic.render.payload.builder import PayloadBuilder
from tests.entry_points.helpers import run, validate
from tests.no_gradient.helpers import lines_of, marked
from tests.no_gradient.programs import RAISING, STARVING

SCRIPT = """\
import torch
def main():
    embed, head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)
    position = torch.nn.Parameter(torch.ones(4))
    tokens = embed(torch.ones(2, 3)).tanh()
    {}
    head(tokens).sum().backward()
main()
"""
STARVES = """\
import torch
def test_training():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(4):
        net[1](net[0](torch.ones(3)).detach()).backward()
        opt.step()
if __name__ == "__main__":
    test_training()
"""


def command(folder, text, *flags):
    (folder / "train.py").write_text(text)
    return run(sys.executable, "-m", "inplace_magic", *flags, "train.py", cwd=folder)


@pytest.mark.parametrize("body", [STARVING["detach"][1], RAISING["detach"]])
def test_a_warning_and_an_error_can_be_stored_and_read(check_loss, body):
    report = check_loss(body)
    data = json.loads(json.dumps(report.to_dict()))
    validate(data)
    assert data["format"] == 3
    assert Report.from_dict(data) == for_storing(report)


@pytest.mark.parametrize(
    "cell", ["body(x).detach().sum().backward()", "torch.autograd.grad(body(x).sum(), scale)"]
)
def test_an_unchecked_failure_gets_the_pointer(check, run_cell, capsys, cell):
    run_cell(cell)
    assert POINTER in capsys.readouterr().out


@pytest.mark.parametrize("head", ["%%autograd_check -q", "%autograd_check on"])
def test_a_warning_is_shown_where_a_clean_run_is_quiet(check, run_cell, capsys, head):
    assert run_cell(f"{head}\ntrain(lambda: head(body(x).detach()).sum())").success
    assert "warning[no-gradient]" in capsys.readouterr().out


def test_the_graph_has_the_stranded_part_the_cut_and_the_loss(check_loss):
    report = check_loss(STARVING["detach"][1])
    boxes, (warning,) = report.graph.boxes, report.warnings
    cut, backward = (boxes[label.box] for label in warning.labels)
    (stranded,) = (boxes[each] for each in cut.inputs)
    assert sorted(stranded.parameters) == ["body.bias", "body.weight"]
    assert [box.op for box in boxes if cut.id in box.inputs] == ["linear"]
    assert [boxes[each].op for each in backward.inputs] == ["mse_loss"]
    payloads = PayloadBuilder(report)
    assert payloads.summary()["findings"][0]["chip"] == "body gets no gradient · line 3"
    assert "gradient stops · line 3" in payloads.scenes([Request()])[0]["svg"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("body", [*RAISING.values(), *(body for _, body in STARVING.values())])
def test_every_finding_can_be_stored_and_drawn(check_loss, body):
    report = Report.from_dict(check_loss(body).to_dict())
    assert "gradient stops" in render_page(report)


DISTRIBUTED = {
    "cut": "return self.head(self.body(x).detach())  # cut",
    "dropped": "spare = self.body(x)  # cut\n        return self.head(x)",
    "not called": "return self.head(x)",
}


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_explains_the_error_of_distributed_data_parallel(check, process_group, name):
    cell = f"""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
    def forward(self, x):
        {DISTRIBUTED[name]}
model = nn.parallel.DistributedDataParallel(Net())
for step in range(3):
    model(x).sum().backward()
"""
    report = check(cell)
    (error,) = report.errors
    assert error.variable == "model.module.body"
    assert lines_of(report, error) == marked(cell)
    assert "find_unused_parameters" not in str(report)


@pytest.mark.slow
def test_a_warning_changes_the_exit_status_only_on_request(tmp_path):
    done = command(tmp_path, STARVES)
    assert done.returncode == 0
    assert "warning[no-gradient]" in done.stderr
    assert command(tmp_path, STARVES, "--fail-on-warning").returncode == 1


@pytest.mark.slow
def test_a_program_that_catches_the_error_still_exits_with_0(tmp_path):
    text = "import torch\ntry:\n    torch.ones(()).backward()\nexcept RuntimeError:\n    pass\n"
    assert command(tmp_path, text).returncode == 0


@pytest.mark.slow
def test_against_judges_an_edit_of_a_script(tmp_path):
    assert command(tmp_path, SCRIPT.format("tokens += position"), "--json=r.json").returncode == 1
    right = command(tmp_path, SCRIPT.format("tokens = tokens + position"), "--against=r.json")
    assert right.returncode == 0
    assert "the same parameters get gradients as before" in " ".join(right.stderr.split())
    flags = "--against", "r.json", "--fail-on-warning"
    wrong = command(tmp_path, SCRIPT.format("moved = tokens + position"), *flags)
    assert wrong.returncode == 1
    assert "`position`" in wrong.stderr
    assert "--> train.py, line 6" in wrong.stderr
    other = "import torch\nembed = torch.nn.Linear(1, 1)\nembed.bias.sum().backward()\n"
    other = command(tmp_path, other, *flags)
    assert other.returncode == 2
    assert "comes from another program" in other.stderr
    assert "warning" not in other.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        ('{"format": 1, "sour', "damaged"),
        ("[]", "not an inplace-magic report"),
        ('{"format": 1, "sources": {}, "findings": []}', "no flows"),
    ],
)
def test_against_refuses_a_report_that_it_cannot_use_before_the_run(tmp_path, content, words):
    if content is not None:
        (tmp_path / "r.json").write_text(content)
    done = command(tmp_path, "print('ran')", "--against", "r.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "status"), [("--autograd-check", 0), ("--autograd-check-fail-on-warning", 1)]
)
def test_pytest_shows_a_warning_and_fails_for_it_on_request(tmp_path, flag, status):
    (tmp_path / "test_training.py").write_text(STARVES)
    done = run(sys.executable, "-m", "pytest", flag, cwd=tmp_path)
    assert done.returncode == status
    assert "warning[no-gradient]" in done.stdout
