"""What a finding says: names, aliases, causes and iterations."""

import pytest

from tests.capture.helpers import labelled


@pytest.fixture(autouse=True)
def _setup(run_cell):
    run_cell("""
        from torch import nn
        w = torch.ones(2, 2, requires_grad=True)
        net = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
        opt = torch.optim.SGD(net.parameters(), 0.1)
    """)


def causes(report):
    return {cause.name: cause.text for cause in report.errors[0].causes}


def notes(report):
    return " ".join(report.errors[0].notes)


def underlined(report, role):
    (label,) = [label for label in report.errors[0].labels if label.role == role]
    return report.sources[label.source].text.split("\n")[label.line - 1][
        label.column : label.end_column
    ]


def test_underlines_the_exact_expressions(check_cell):
    report = check_cell("π = '日本'; gate = w.sigmoid() ; gate[0] = 1; gate.sum().backward()")
    assert underlined(report, "saved") == "w.sigmoid()"
    assert underlined(report, "write") == "gate[0] = 1"
    assert underlined(report, "needed") == "gate.sum().backward()"
    finding = report.errors[0]
    assert finding.message == "`gate` was overwritten after sigmoid saved it for backward"
    assert finding.reason == "sigmoid's gradient is computed from its result."
    assert [(each.role, each.version) for each in finding.timeline] == [
        ("saved", 0),
        ("write", 1),
        ("needed", 1),
    ]


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("same = gate\nsame += 1", "`same` is another name for `gate`"),
        (
            "flat = gate.view(-1)\nhead = flat[:2]\nhead += 1",
            "`flat` shares its memory with `gate`",
        ),
        ("def bump(x): x += 1\nbump(gate)", "`gate` is passed to `bump` as `x`"),
        ("for row in gate.detach(): row += 1", "hands out `row` as a part of `gate`"),
        ("other = (lambda: gate)()\nother += 1", "`other` and `gate` share the same memory"),
    ],
)
def test_says_how_two_names_came_to_share_memory(check_cell, code, told):
    report = check_cell(f"gate = w.sigmoid()\n{code}\ngate.sum().backward()")
    assert report.errors[0].variable == "gate"
    assert told in notes(report)


@pytest.mark.parametrize("flags", ["", "--deep"])
def test_an_optimizer_stepped_between_forward_and_backward(check_cell, flags):
    report = check_cell(
        """
        out = net(w)
        out.sum().backward(retain_graph=True)
        opt.step()
        out.mean().backward()
        """,
        flags,
    )
    assert list(causes(report)) == ["optimizer-step"]
    assert report.errors[0].variable == "net.2.weight"
    assert len(report.findings) == 1, "one step that spoils two layers is one finding"
    assert "1 more saved tensor" in notes(report)


@pytest.mark.parametrize(("rate", "changed"), [(0.1, True), (0.0, False)])
def test_a_step_is_said_to_change_a_weight_only_if_it_did(check_cell, rate, changed):
    report = check_cell(f"""
        opt.param_groups[0]["lr"] = {rate}
        out = net(w)
        out.sum().backward(retain_graph=True)
        opt.step()
        out.mean().backward()
    """)
    assert ("no longer has the values" in causes(report)["optimizer-step"]) == changed
    assert "same-values" not in causes(report)


@pytest.mark.parametrize(("retain", "kind"), [(True, "saved-mutated"), (False, "freed-graph")])
def test_state_carries_the_last_iterations_graph(check_cell, retain, kind):
    report = check_cell(f"""
        state = torch.zeros(2)
        for step in range(3):
            state = net(state)
            state.sum().backward(retain_graph={retain})
            opt.step()
    """)
    assert report.errors[0].kind == kind
    assert causes(report)["carried-graph"].startswith("`state` carries")
    assert ("retain_graph=True" in causes(report)["carried-graph"]) == retain
    assert "saved in iteration 1 and needed in iteration 2" in notes(report)
    assert report.errors[0].advice.startswith("Detach `state`")


def test_a_loop_fills_the_tensor_that_it_reads(check_cell):
    report = check_cell("""
        path = torch.ones(4)
        for t in range(3):
            path[t + 1] = path[t] * w[0, 0]
        path.sum().backward()
    """)
    assert list(causes(report)) == ["slice-loop", "other-slice"]


def test_overwritten_values_are_not_called_intact(check_cell):
    report = check_cell(
        "path = torch.ones(4)\nout = path[0] * w\npath[0] = 5\nout.sum().backward()"
    )
    assert causes(report) == {}


def test_an_inplace_module_is_named_by_its_path(check_cell):
    report = check_cell("""
        model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True)))
        model(w).sum().backward()
    """)
    assert "The ReLU at `model.1.1` has `inplace=True`" in causes(report)["inplace-flag"]


def test_a_buffer_is_refreshed_between_two_forwards(check_cell):
    report = check_cell("""
        class Scaled(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("peak", torch.ones(1))
            def forward(self, x):
                self.peak.copy_(x.detach().max())
                return x / self.peak
        scaled = Scaled()
        (scaled(w) + scaled(w * 2)).sum().backward()
    """)
    assert "`scaled.peak`" in causes(report)["buffer-refresh"]


def test_counts_iterations_past_inner_loops_and_branches(check_cell):
    report = check_cell("""
        scale, losses = torch.ones(2), []
        for step in range(1, 9):
            if step == 7:
                scale += 1
            parts = [w * scale.clone() for _ in range(3)]
            total = sum(parts)
            if step == 4:
                losses.append(total * scale)
        losses[0].sum().backward()
    """)
    assert "saved in iteration 4 and overwritten in iteration 7" in notes(report)


@pytest.mark.parametrize("shared", ["w * 2", "w.exp()"])
def test_a_freed_graph_names_the_backward_the_line_and_the_variable(check_cell, shared):
    report = check_cell(f"""
        shared = {shared}
        net(w).sum().backward()
        shared.sum().backward()
        net(w).mean().backward()
        (shared + 1).mean().backward()
    """)
    assert report.errors[0].kind == "freed-graph" and report.errors[0].variable == "shared"
    assert labelled(report, "saved") == [f"shared = {shared}"]
    assert labelled(report, "write") == ["shared.sum().backward()"]
    assert labelled(report, "needed") == ["(shared + 1).mean().backward()"]


def test_a_graph_freed_outside_the_check_blames_no_backward(run_cell, check_cell):
    run_cell("loss = w.exp().sum()\nloss.backward()")
    report = check_cell("net(w).sum().backward()\nloss.backward()")
    assert report.errors[0].kind == "freed-graph"
    assert labelled(report, "write") == []


def test_the_graph_has_a_box_for_each_call_and_for_each_label(check_cell):
    report = check_cell("""
        out = net(w)
        out.sum().backward(retain_graph=True)
        opt.step()
        out.mean().backward()
    """)
    boxes = report.graph.boxes
    assert [(box.op, box.module, box.variable) for box in boxes[:4]] == [
        ("input", "", "w"),
        ("linear", "net.0", None),
        ("tanh", "net.1", None),
        ("linear", "net.2", "out"),
    ]
    assert set(boxes[3].parameters) == {"net.2.weight", "net.2.bias"}
    assert [boxes[label.box].op for label in report.errors[0].labels] == [
        "linear",
        "opt.step()",
        "out.mean().backward()",
    ]


def test_names_a_tensor_whose_holders_are_gone_by_the_backward(check_cell):
    report = check_cell("""
        class Lookup(torch.nn.Embedding):
            def forward(self, mix):
                mixed = mix @ self.weight
                return mixed.sum() + super().forward(torch.tensor([1])).sum()
        Lookup(3, 2, max_norm=0.1)(torch.ones(3, requires_grad=True)).backward()
    """)
    assert report.errors[0].variable == "self.weight"
