"""Wrong gradients that PyTorch raises nothing for, and --keep-going."""

import functools
import itertools
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.capture.helpers import checked, labelled, outcome

SETUP = """
import numpy as np
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
w = torch.randn(4, 2, requires_grad=True)
layer, norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
scale, array = torch.full((2,), 2.0), np.full(2, 2.0, dtype='float32')
class Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by):
        ctx.by, ctx.like = by, x
        return x * by
    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.by + torch.zeros_like(ctx.like), None
class Saving(Kept):
    @staticmethod
    def forward(ctx, x, by):
        ctx.save_for_backward(by)
        return x * by
    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0], None
def scaled(x):
    return x * scale
"""
FUSED = "torch.optim.Adam(layer.parameters(), fused=True).step()"
ON_CPU = "with torch.autograd.graph.save_on_cpu(): "
THROUGH_TORCH = {
    "data": ("out = w * scale", "scale.data.add_(1)"),
    "data-index": ("out = w * scale", "scale.data[0] = 5"),
    "rebind": ("out = w * scale", "scale.data = scale + 1"),
    "fused": ("out = layer(w); out.sum().backward(retain_graph=True); w.grad = None", FUSED),
    "save_on_cpu": (ON_CPU + "out = w * scale", "scale += 1"),
    "reentrant": ("out = checkpoint(scaled, w, use_reentrant=True)", "scale += 1"),
    "non-reentrant": ("out = checkpoint(scaled, w, use_reentrant=False)", "scale += 1"),
    "ctx": ("out = Kept.apply(w, scale)", "scale += 1"),
    "custom-saved": ("out = Saving.apply(w, scale)", "scale.data.add_(1)"),
    "custom-on-cpu": (ON_CPU + "out = Saving.apply(w, scale)", "scale += 1"),
    "statistics": ("out = norm.eval()(w)", "norm.train()(w.detach() * 9)"),
}
OUTSIDE_TORCH = {
    "from_numpy": ("out = w * torch.from_numpy(array)", "array[0] = 7"),
    "to_numpy": ("out = w * scale", "scale.numpy()[0] = 7"),
    "weight": ("seen = layer.weight.detach().numpy(); out = layer(w)", "seen[0] = 7"),
    "weight-from-numpy": ("out = w * nn.Parameter(torch.from_numpy(array))", "array[0] = 7"),
    "earlier-view": ("seen = scale.numpy(); out = w * scale", "np.add(seen, 1, out=seen)"),
}
needs_tracing = pytest.mark.skipif(sys.gettrace() is not None, reason="another tracer is active")


@pytest.fixture(autouse=True)
def _setup(run_cell):
    run_cell(SETUP)


def cell(forward, write):
    return f"{forward}\nspare = scale + 1\n{write}\nspare += 1\nout.sum().backward()"


def assert_silent_fault(check_cell, run_cell, shell, forward, write, flags):
    report = check_cell(cell(forward, write), flags)
    assert [finding.kind for finding in report.findings] == ["silent"]
    assert labelled(report, "write") == [write]
    assert "PyTorch raised nothing" in report.errors[0].message
    gradients = [shell.user_ns["w"].grad]
    for line in (write, "pass"):
        run_cell(SETUP)
        run_cell(cell(forward, line))
        gradients.append(shell.user_ns["w"].grad)
    assert torch.equal(gradients[0], gradients[1]), "the check changed the gradient"
    assert not torch.equal(gradients[0], gradients[2]), "the gradient was not wrong"
    size = report.errors[0].gradient_error
    assert (size is None) == any(word in forward for word in (".apply(", "checkpoint("))
    if size is not None and "norm" not in forward:  # there, the weight's is further off than `w`'s
        true = gradients[2]
        assert size == pytest.approx(float((gradients[0] - true).norm() / true.norm()), rel=1e-4)


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize("route", THROUGH_TORCH)
def test_finds_a_silent_write_that_goes_through_torch(check_cell, run_cell, shell, route, flags):
    assert_silent_fault(check_cell, run_cell, shell, *THROUGH_TORCH[route], flags)


@needs_tracing
@pytest.mark.parametrize("route", OUTSIDE_TORCH)
def test_deep_names_the_line_of_a_numpy_write(check_cell, run_cell, shell, route):
    assert_silent_fault(check_cell, run_cell, shell, *OUTSIDE_TORCH[route], "--deep")
    assert sys.gettrace() is None


@needs_tracing
def test_deep_names_the_line_inside_the_function_that_wrote(check_cell):
    report = check_cell(
        """
        def fresh():
            return 7
        def refill(values):
            values[:] = fresh()
            return values
        out = w * torch.from_numpy(array)
        refill(array)
        out.sum().backward()
        """,
        "--deep",
    )
    assert labelled(report, "write") == ["values[:] = fresh()"]


def test_deep_traces_no_lines_for_mapped_weights_or_a_shared_batch(tmp_path):
    torch.save(torch.ones(2, 2), tmp_path / "weight.pt")
    weight = torch.nn.Parameter(torch.load(tmp_path / "weight.pt", mmap=True))
    batch = torch.ones(2, 2).share_memory_().requires_grad_()
    assert not weight.untyped_storage().resizable()
    (_, tracer), _ = checked(lambda: (batch @ weight.t(), sys.gettrace()), deep=True)
    assert tracer is sys.gettrace()


@needs_tracing
def test_deep_does_not_blame_the_line_that_waited_for_another_thread(check_cell):
    report = check_cell(
        """
        import threading
        out = w * torch.from_numpy(array)
        worker = threading.Thread(target=array.fill, args=(7,))
        worker.start()
        worker.join()
        out.sum().backward()
        """,
        "--deep",
    )
    assert report.errors[0].kind == "silent"
    assert labelled(report, "write") == []


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize(
    ("forward", "write"),
    [
        ("out = w * scale", "scale.data.mul_(1)"),
        ("out = w * scale", "scale.data = scale.clone()"),
        ("out = w * scale", "scale.data.add_(1); scale.data.sub_(1)"),
        ("out = w * scale[:1]", "scale.data[1] = 5"),
        ("out = w + scale", "scale.data.add_(1)"),
        ("scale[0] = float('nan'); out = w * scale", "scale.data.mul_(1)"),
        (ON_CPU + "out = w * scale[:1]", "scale[1] = 5"),
        ("out = norm(w)", "norm(w * 9)"),
        ("level = w * 1; out = Kept.apply(level, scale)", "level += 1"),
        ("out = checkpoint(lambda x: x * scale[0], w, use_reentrant=True)", "scale[1] = 5"),
        ("out = checkpoint(lambda x: x.sin() + scale, w, use_reentrant=True)", "scale += 1"),
    ],
)
def test_a_write_that_changes_no_needed_value_is_no_finding(check_cell, forward, write, flags):
    assert check_cell(cell(forward, write), flags).findings == ()


LAYERS = {
    "mul": lambda a, b, c: a * b,
    "div": lambda a, b, c: a / b,
    "mm": lambda a, b, c: a @ b,
    "bmm": lambda a, b, c: torch.bmm(a[None], b[None]),
    "mv": lambda a, b, c: a @ c,
    "dot": lambda a, b, c: a[0] @ c,
    "addmm": lambda a, b, c: torch.addmm(c, a, b),
    "baddbmm": lambda a, b, c: torch.baddbmm(c, a[None], b[None]),
    "conv": lambda a, b, c: torch.conv1d(a[None], b[..., None], c),
    "layer_norm": lambda a, b, c: torch.layer_norm(a, (3,), b[0], c),
    "group_norm": lambda a, b, c: torch.group_norm(a, 1, b[0], c),
    "batch_norm": lambda a, b, c: torch.nn.functional.batch_norm(a, None, None, b[0], c, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_write_is_an_error_just_if_the_gradient_that_was_asked_for_changes(name):
    def gradient(written, wanted):
        operands = [torch.rand(shape, requires_grad=True) for shape in ((3, 3), (3, 3), (3,))]
        out = LAYERS[name](*operands)
        if written is not None:
            operands[written].data.add_(torch.linspace(1, 2, 3))
        weights = torch.linspace(1, 2, out.numel()).view_as(out)
        return torch.autograd.grad(out, operands[wanted], weights, materialize_grads=True)[0]

    for written, wanted in itertools.product(range(3), repeat=2):
        true, _ = checked(functools.partial(gradient, None, wanted))
        found, report = checked(functools.partial(gradient, written, wanted))
        assert bool(report.errors) == (not torch.equal(found, true)), (written, wanted)


def test_finds_a_write_inside_a_checkpoint(check_cell):
    report = check_cell("""
        def block(x):
            gate = x.sigmoid()
            gate += 1
            return layer(gate)
        checkpoint(block, w, use_reentrant=False).sum().backward()
    """)
    assert [finding.kind for finding in report.findings] == ["silent"]
    assert labelled(report, "saved") == ["gate = x.sigmoid()"]
    assert labelled(report, "write") == ["gate += 1"]


def test_a_comment_accepts_a_write_and_the_report_counts_it(check_cell):
    report = check_cell(cell("out = w * scale", "scale.data.add_(1)  # autograd-check: ignore"))
    assert report.findings == ()
    assert [finding.kind for finding in report.accepted] == ["silent"]


def test_a_comment_does_not_hide_what_pytorch_raises_for(check_cell):
    assert check_cell(cell("out = w * scale", "scale += 1  # autograd-check: ignore")).errors


@pytest.mark.parametrize(("name", "accepted"), [(__name__, True), (__name__[:-1], False)])
def test_a_setting_accepts_the_writes_of_a_module(name, accepted):
    def program():
        gate = torch.ones(2, requires_grad=True).sigmoid()
        gate.data.sign_()
        gate.sum().backward()

    report = checked(program, ignore=[name])[1]
    assert (len(report.accepted), len(report.errors)) == (accepted, not accepted)


@pytest.mark.parametrize(
    ("forward", "write"),
    [
        ("out = w * scale", "scale += 1"),
        ("out = Saving.apply(w, scale)", "scale += 1"),
        ("out = w * 1; out[:] *= scale", "scale += 1"),
        *(THROUGH_TORCH[route] for route in ("data", "rebind", "save_on_cpu", "custom-on-cpu")),
    ],
)
def test_keep_going_gives_the_true_gradient(check_cell, shell, forward, write):
    report = check_cell(cell(forward, write), "--keep-going")
    assert labelled(report, "write") == [write] and report.errors[0].true_gradient
    assert torch.equal(shell.user_ns["w"].grad, torch.full((4, 2), 2.0))


def test_keep_going_reports_every_write_and_what_it_cost(check_cell):
    report = check_cell(
        """
        for _ in range(3):
            first, second = w.exp(), w.tanh()
            first += 1
            second += 1
            (first + second).sum().backward()
        """,
        "--keep-going",
    )
    assert labelled(report, "write") == ["first += 1", "second += 1"]
    assert [finding.count for finding in report.findings] == [3, 3]
    assert "Plain PyTorch would have stopped at In[" in report.notes[0]
    assert "took 64 B" in report.notes[1]


def test_keep_going_owns_up_where_it_has_no_copy(check_cell):
    report = check_cell(cell(*THROUGH_TORCH["ctx"]), "--keep-going")
    assert not report.errors[0].true_gradient
    assert "backward was given the changed values" in report.errors[0].message


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("use", ["statistic", "dropped result", "added last", "scale", "number"])
def test_a_checkpoints_read_is_a_fault_exactly_when_it_feeds_a_gradient(reentrant, use):
    def program(changes):
        weight, counter, logged = torch.randn(3, requires_grad=True), torch.ones(3), []

        def body(hidden):
            hidden = hidden.sin()
            if use == "statistic":
                logged.append(hidden.detach() * counter)
            elif use == "dropped result":
                logged.append(hidden * counter)
            elif use == "scale":
                hidden = hidden * counter.sqrt()
            elif use == "number":
                hidden = hidden * counter.sum().item()
            hidden = hidden.exp()
            return hidden + counter if use == "added last" else hidden

        result = checkpoint(body, weight * 1, use_reentrant=reentrant)
        if changes:
            counter.data.add_(1)
        result.sum().backward()
        return weight.grad

    result, report = checked(lambda: program(True))
    is_wrong = not torch.equal(result, outcome(lambda: program(False)))
    assert is_wrong == (use in ("scale", "number"))
    assert labelled(report, "write") == ["counter.data.add_(1)"] * is_wrong
