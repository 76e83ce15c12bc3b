"""Each way of writing is named, wherever the code lives."""

from multiprocessing.pool import ThreadPool

import pytest
import torch

import inplace_magic
from tests.capture.helpers import checked, labelled, outcome

SETUP = """
from torch import nn
import torch.nn.functional as F
w = torch.ones(2, 2, requires_grad=True)
layer = nn.Linear(2, 2)
"""


@pytest.fixture(autouse=True)
def _setup(run_cell):
    run_cell(SETUP)


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize(
    "write",
    [
        "gate.mul_(2)",
        "gate += 1",
        "gate **= 2",
        "gate[0] = 1",
        "gate[gate > 0] = 1",
        "gate[0] += 1",
        "gate.T[0].zero_()",
        "gate.view(-1).clamp_(0, 1)",
        "gate.unsqueeze_(0)",
        "gate.detach().copy_(w.detach())",
        "F.relu(gate, inplace=True)",
        "F.dropout(gate, 0.5, True, True)",
        "nn.ReLU(True)(gate)",
        "nn.init.zeros_(gate)",
        "torch.relu_(gate)",
        "torch.add(w.detach(), 1, out=gate.detach())",
        "torch.max(w.detach(), 0, out=(gate.detach()[0], torch.zeros(2).long()))",
        "torch._foreach_add_([other, gate.detach()], 1)",
        "torch.ops.aten.add_.Scalar(gate, 1)",
        "F.embedding(torch.tensor([0]), gate.detach(), max_norm=0.1)",
        "with torch.no_grad(): gate -= 1",
        "with torch.inference_mode(): gate -= 1",
    ],
)
def test_names_the_write_and_not_its_neighbours(check_cell, write, flags):
    report = check_cell(
        f"other = torch.ones(2)\ngate = w.sigmoid()\nother += 1\n{write}\nother *= 2\n"
        "gate.sum().backward()",
        flags,
    )
    assert [finding.kind for finding in report.findings] == ["saved-mutated"]
    assert labelled(report, "write") == [write]
    assert labelled(report, "saved") == ["gate = w.sigmoid()"]
    assert labelled(report, "needed") == ["gate.sum().backward()"]


@pytest.mark.parametrize(
    "write",
    [
        "torch.optim.SGD(layer.parameters(), 0.1).step()",
        "torch.optim.Adam(layer.parameters(), foreach=True).step()",
        "layer.load_state_dict(nn.Linear(2, 2).state_dict())",
        "layer.reset_parameters()",
    ],
)
def test_names_the_users_call_when_torch_writes_to_a_parameter(check_cell, write):
    report = check_cell(
        f"loss = layer(w).sum()\nloss.backward(retain_graph=True)\n{write}\nloss.backward()"
    )
    assert labelled(report, "write") == [write]
    assert report.errors[0].variable == "layer.weight"


def test_names_every_write_since_the_save_earliest_first(check_cell):
    report = check_cell("""
        level = w * 1
        level += 1
        bent = level.sin()
        for _ in range(50):
            level *= 0.5
            level -= 1
        bent.sum().backward()
    """)
    assert labelled(report, "write") == ["level *= 0.5", "level -= 1"]


def test_a_write_through_another_counter_is_not_blamed_for_the_error(check_cell):
    report = check_cell("""
        gate = w.sigmoid()
        gate.data.mul_(1)
        gate.add_(1)
        gate.data.mul_(1)
        gate.sum().backward()
    """)
    assert labelled(report, "write") == ["gate.add_(1)"]


def test_parts_of_one_flat_buffer_are_told_apart(check_cell):
    report = check_cell("""
        flat = torch.ones(4)
        first, second = flat[:2].data, flat[2:].data
        loss = (w * first).sum()
        second += 1
        first += 1
        loss.backward()
    """)
    assert labelled(report, "write") == ["first += 1"]


def test_follows_a_tensor_across_checked_cells(check_cell):
    check_cell("gate = w.sigmoid()")
    latent = check_cell("gate *= 2")
    assert not latent.errors and labelled(latent, "write", "latent") == ["gate *= 2"]
    report = check_cell("gate.sum().backward()")
    assert labelled(report, "saved") == ["gate = w.sigmoid()"]
    assert labelled(report, "write") == ["gate *= 2"]


@pytest.mark.parametrize(
    "build",
    [
        "scale = torch.ones(2); kept = {'a': [[(w * scale).sum()]]}",
        "scale = torch.ones(2); table = w * 1; table[0].mul_(scale); kept = {'a': [[table.sum()]]}",
    ],
    ids=["slot", "copy-slices"],
)
def test_names_the_write_for_a_graph_from_an_unchecked_cell(run_cell, check_cell, build):
    run_cell(build + "; decoy = torch.ones(2); also = decoy[:]")
    report = check_cell("decoy += 1\nscale += 1\nkept['a'][0][0].backward()")
    assert labelled(report, "write") == ["scale += 1"]
    assert "outside the check" in " ".join(report.errors[0].notes)


def test_an_unchecked_backward_still_raises_and_is_told_the_lines(run_cell, check_cell):
    check_cell("gate = w.sigmoid()\ngate *= 2")
    error = run_cell("gate.sum().backward()").error_in_exec
    assert "modified by an inplace operation" in str(error)
    assert "gate *= 2" in error.__notes__[-1]


def test_a_write_in_an_unchecked_cell_blames_nobody(run_cell, check_cell):
    check_cell("gate = w.sigmoid()")
    run_cell("gate *= 2")
    report = check_cell("other = gate.detach().clone()\nother *= 2\ngate.sum().backward()")
    assert labelled(report, "write") == []
    assert "The write was not seen" in " ".join(report.errors[0].notes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["thread", "torchscript", "set_"])
def test_a_write_that_cannot_be_seen_is_said_to_be_so(route):
    scripted = torch.jit.CompilationUnit("def bump(x):\n    x.add_(1)\n    return x\n").bump

    def program():
        w, scale = torch.ones(2, requires_grad=True), torch.ones(2)
        loss = (w * scale).sum()
        if route == "thread":
            pool.apply(scale.zero_)
        elif route == "torchscript":
            scripted(scale)
        else:
            scale.set_(torch.ones(2))
        loss.backward()

    with ThreadPool(1) as pool:  # its thread is older than the check
        result, report = checked(program)
        assert result == outcome(program)
    assert labelled(report, "saved") == ["loss = (w * scale).sum()"]
    assert labelled(report, "write") == []
    assert "The write was not seen" in " ".join(report.errors[0].notes)


def test_sees_writes_in_a_custom_forward_and_backward(check_cell):
    report = check_cell("""
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x * 1)
                return x * 2
            @staticmethod
            def backward(ctx, upstream):
                (kept,) = ctx.saved_tensors
                kept.mul_(upstream)
                return kept
        scale = Scale.apply
        loss = scale(w).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    """)
    assert len(report.findings) == 1
    assert labelled(report, "saved") == ["loss = scale(w).sum()"]
    assert labelled(report, "write") == ["kept.mul_(upstream)"]
    report = check_cell("""
        class Bump(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                x.add_(1)
                return x * 1
            @staticmethod
            def backward(ctx, upstream):
                return upstream
        Bump.apply(w.exp()).sum().backward()
    """)
    assert labelled(report, "write") == ["x.add_(1)"]


def test_sees_a_write_in_a_backward_hook(check_cell):
    report = check_cell("""
        gate = w.sigmoid()
        out = gate * 2
        def meddle(gradient):
            gate.detach().zero_()
        out.register_hook(meddle)
        out.sum().backward()
    """)
    assert labelled(report, "write") == ["gate.detach().zero_()"]


def test_sees_a_write_that_spoils_a_double_backward(check_cell):
    report = check_cell("""
        level = w * 1
        (slope,) = torch.autograd.grad(level.sin().sum(), level, create_graph=True)
        level += 1
        slope.sum().backward()
    """)
    assert labelled(report, "write") == ["level += 1"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_sees_a_write_to_a_checkpoints_input(check_cell, reentrant):
    report = check_cell(f"""
        from torch.utils.checkpoint import checkpoint
        level = w * 1
        out = checkpoint(torch.sin, level, use_reentrant={reentrant})
        level += 1
        out.sum().backward()
    """)
    assert [finding.kind for finding in report.findings] == ["saved-mutated"]
    assert labelled(report, "write") == ["level += 1"]


def test_blames_only_the_branch_that_backward_took(check_cell):
    report = check_cell("""
        u = torch.ones(2, 2, requires_grad=True)
        first, second = w.sigmoid(), u.sigmoid()
        first *= 2
        second *= 3
        torch.autograd.grad((first + second).sum(), w)
    """)
    assert labelled(report, "write") == ["first *= 2"]
    assert labelled(report, "write", "latent") == ["second *= 3"]


def test_the_graph_of_a_failed_cell_does_not_haunt_its_repair(check_cell):
    loop = "for _ in range(2):\n    loss = layer(w).sum()\n    {}\n    loss.backward()\n    {}"
    step = "with torch.no_grad(): layer.weight -= 1"
    assert check_cell("first = layer(w)\n" + loop.format("loss = loss + first.sum()", step)).errors
    assert check_cell("first = None\n" + loop.format("pass", step)).findings == ()


def test_a_spoiled_graph_that_has_died_is_no_finding(check_cell):
    assert check_cell("gate = w.sigmoid()\ngate *= 2\ndel gate").findings == ()


@pytest.mark.parametrize(
    ("before", "write", "kind"),
    [
        ("pass", "w -= 1", "leaf-write"),
        ("pass", "w[0] = 1", "leaf-write"),
        ("row = w[0]", "row.zero_()", "leaf-write"),
        ("pass", "torch.add(w, 1, out=w)", "leaf-write"),
        ("top, _ = (w * 1).chunk(2)", "top += 1", "view-write"),
        ("top, _ = w * 1", "top[1:] = 0", "view-write"),
        ("wide = torch.ones(1).expand(3)", "wide += 1", "view-write"),
        ("flat = torch.ones(4)", "flat[1:] = flat[:-1]", "view-write"),
        ("with torch.inference_mode(): total = torch.ones(1)", "total /= 2", "view-write"),
        ("level = w * 1\nwith torch.no_grad(): row = level[0]", "row += w[0]", "view-write"),
    ],
)
def test_names_a_refused_write(check_cell, before, write, kind):
    report = check_cell(f"{before}\n{write}")
    assert [finding.kind for finding in report.errors] == [kind]
    assert labelled(report, "write") == [write]


def test_names_the_write_when_a_later_read_is_what_raises(check_cell):
    report = check_cell("""
        level = w * 1
        level += 1
        top, bottom = level.split(1)
        level *= 2
        out = top + 1
    """)
    assert report.errors[0].kind == "view-write"
    assert labelled(report, "made") == ["top, bottom = level.split(1)"]
    assert labelled(report, "write") == ["level *= 2"]
    assert labelled(report, "needed") == ["out = top + 1"]


def test_shows_the_librarys_line_and_the_users_call(check_cell, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "shifting.py").write_text("def shift(x):\n    x += 1\n    return x\n")
    monkeypatch.syspath_prepend(packages)
    report = check_cell("import shifting\nout = shifting.shift(w.exp())\nout.sum().backward()")
    assert labelled(report, "write") == ["x += 1"]
    assert labelled(report, "caller") == ["out = shifting.shift(w.exp())"]


def test_the_users_own_mode_is_not_blamed():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def program():
        with Passing():
            gate = torch.ones(2, requires_grad=True).sigmoid()
            gate *= 2
            gate.sum().backward()

    assert labelled(checked(program)[1], "write") == ["gate *= 2"]


def test_eager_names_the_line_inside_compiled_code():
    def bump(level):
        level.add_(1)
        return level * 2

    def program():
        torch.compiler.reset()
        scale = torch.ones(2)
        loss = (torch.ones(2, requires_grad=True) * scale).sum()
        torch.compile(bump, backend="aot_eager")(scale)
        loss.backward()

    report = checked(program)[1]
    assert "level.add_(1)" not in labelled(report, "write")
    assert "--eager" in " ".join(report.errors[0].notes)
    assert labelled(checked(program, eager=True)[1], "write") == ["level.add_(1)"]
    assert "--eager" in inplace_magic.last_report().notes[0]
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_a_layer_that_has_its_model_as_a_submodule_is_analysed(check_cell):
    report = check_cell("""
        class Gated(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.Linear(2, 2)
                self.inner.owner = self

            def forward(self, x):
                gate = self.inner(x).sigmoid()
                gate *= 2
                return gate

        Gated()(w).sum().backward()
    """)
    assert labelled(report, "write") == ["gate *= 2"]
