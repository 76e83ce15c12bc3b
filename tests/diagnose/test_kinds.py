"""What the finding says for each kind of fault, on traces that are written out here."""

import dataclasses

import pytest

from inplace_magic import kinds, reporting
from inplace_magic.reporting import findings, fixes
from inplace_magic.trace import (
    CalledModule,
    FreedGraph,
    LeafWrite,
    SavedMutated,
    Saving,
    SilentWrite,
    Trace,
    ViewWrite,
)
from tests.diagnose.traces import Program, finding_of, labels_of, path, tensor, write


def gate_fault(kind=SavedMutated, comment="", **fields):
    program = Program(f"""
        gate = w.sigmoid()
        gate *= 2  {comment}
        gate.sum().backward()
    """)
    return kind(
        tensor=tensor("gate"),
        saving=Saving(program.call("sigmoid", "w.sigmoid()"), is_result=True),
        writes=(write(program.call("mul_", "gate *= 2"), "gate"),),
        needed=program.call("backward", "gate.sum().backward()"),
        **fields,
    )


def test_a_saved_tensor_is_overwritten():
    finding = finding_of(gate_fault(expected=0, found=1))
    assert finding.message == "`gate` was overwritten after sigmoid saved it for backward"
    assert labels_of(finding) == [
        ("saved", 1, "saved here: sigmoid keeps its result for backward"),
        ("write", 2, "overwritten here (mul_)"),
        ("needed", 3, "needed here"),
    ]
    assert finding.notes[-1] == "In PyTorch's terms, mul_ moved it from version 0 to 1."
    assert [moment.version for moment in finding.timeline] == [0, 1, 1]
    assert finding.fixes[0].edits[0].text.strip() == "gate = gate * 2"


def test_a_report_without_a_graph_refers_to_no_box():
    fault = gate_fault(boxes=(0,))
    finding = finding_of(
        dataclasses.replace(fault, needed=dataclasses.replace(fault.needed, box=1))
    )
    assert finding.damaged == () and all(label.box is None for label in finding.labels)


def test_a_write_that_was_not_seen_blames_no_line():
    finding = finding_of(dataclasses.replace(gate_fault(), writes=()))
    assert [label.role for label in finding.labels] == ["saved", "needed"]
    assert "no line is blamed" in finding.notes[0]


def test_a_silent_write_says_why_pytorch_did_not_notice():
    finding = finding_of(gate_fault(SilentWrite, route="hooks"))
    assert finding.message.endswith("raised nothing, and backward was given the changed values")
    assert labels_of(finding)[-1] == ("needed", 3, "used here, with the wrong values")
    assert "turn off PyTorch's version check" in finding.notes[0]


@pytest.mark.parametrize(
    ("fields", "accepted"),
    [
        ({"kind": SilentWrite, "route": "hooks"}, 1),
        ({"severity": "latent"}, 1),
        ({"severity": "error"}, 0),
    ],
)
def test_only_what_pytorch_does_not_raise_for_can_be_accepted(fields, accepted):
    fault = gate_fault(comment="# autograd-check: ignore", **fields)
    report = reporting.report_from(Trace(faults=[fault]))
    assert (len(report.accepted), len(report.findings)) == (accepted, 1 - accepted)


def test_a_freed_graph_with_no_certain_culprit_has_only_suspects():
    program = Program("loss = w.exp().sum()\nother.backward()\nloss.backward()")
    finding = finding_of(
        FreedGraph(
            saving=Saving(program.call("exp", "w.exp()")),
            suspects=(program.call("backward", "other.backward()"),),
            needed=program.call("backward", "loss.backward()"),
        )
    )
    assert [label.role for label in finding.labels] == ["saved", "suspect", "needed"]
    assert finding.notes[0].startswith("Which backward freed it is not known")


def test_an_update_of_a_leaf_goes_under_no_grad():
    program = Program("w -= 0.1 * w.grad")
    update = write(program.call("sub_", "w -= 0.1 * w.grad"), "w")
    finding = finding_of(LeafWrite(refusal="leaf", tensor=tensor("w", is_leaf=True), write=update))
    assert finding.message == "`w` is a leaf that requires grad, and was written to in place"
    assert labels_of(finding) == [("write", 1, "PyTorch refuses this write (sub_)")]
    assert finding.fixes[0].edits[0].text == "with torch.no_grad():\n    w -= 0.1 * w.grad"


def test_a_write_to_a_base_is_noticed_where_the_view_is_read():
    program = Program("a, b = h.chunk(2)\nh.mul_(2)\na.sum()")
    finding = finding_of(
        ViewWrite(
            refusal="multi-view",
            made=program.call("chunk", "h.chunk(2)"),
            writes=(write(program.call("mul_", "h.mul_(2)"), "h"),),
            needed=program.call("sum", "a.sum()"),
            noticed_at_read=True,
        )
    )
    assert labels_of(finding) == [
        ("made", 1, "chunk makes the view here"),
        ("write", 2, "written here (mul_)"),
        ("needed", 3, "PyTorch notices here, where the view is read"),
    ]
    assert not finding.fixes


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_write_that_is_refused_during_a_backward_is_not_called_a_read(is_leaf):
    program = Program("def hook(g): w.sub_(w.grad)\nloss.backward()")
    refused = write(program.call("sub_", "w.sub_(w.grad)"), "w")
    needed = program.call("backward", "loss.backward()")
    fault = ViewWrite(refusal="multi-view", writes=(refused,), needed=needed)
    if is_leaf:
        fault = LeafWrite(refusal="leaf", write=refused, needed=needed)
    finding = finding_of(fault)
    assert labels_of(finding) == [
        ("write", 1, "PyTorch refuses this write (sub_)"),
        ("needed", 2, "the write happens during this backward"),
    ]
    assert not finding.timeline and not any(fix.edits for fix in finding.fixes)


@pytest.mark.parametrize(
    ("module", "name", "findings"),
    [(kinds, "examine", 1), (findings, "explain", 1), (fixes, "suggest", 2)],
)
def test_a_fault_of_ours_is_a_note_and_spares_the_other_findings(
    monkeypatch, module, name, findings
):
    work, failures = getattr(module, name), [ValueError("ours")]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        return work(*args)

    monkeypatch.setattr(module, name, fail_once)
    monkeypatch.delenv("INPLACE_MAGIC_STRICT")
    faults = [gate_fault(), gate_fault(SilentWrite, route="hooks")]
    report = reporting.report_from(Trace(faults=faults))
    assert len(report.findings) == findings and report.findings[-1].fixes
    assert ["ValueError: ours" in note for note in report.notes] == [True]


@pytest.mark.parametrize("layer", ["self.act", "self.relu", "self.relu_"])
def test_an_inplace_module_writes_to_its_argument_whatever_it_is_called(layer):
    program = Program(f"y = {layer}(x)")
    modules = (CalledModule(path("net.layer"), "ReLU", inplace=True),)
    call = program.call("relu", f"{layer}(x)", modules=modules, below=[("ReLU.forward", None)])
    diagnosis = kinds.examine(SavedMutated(writes=(write(call, "x"),)), Trace())
    assert diagnosis.variables.written == diagnosis.target.name == "x"
