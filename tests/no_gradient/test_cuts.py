"""The line to blame is named, and healthy code gets no finding."""

import pytest

from tests.no_gradient.helpers import lines_of, marked
from tests.no_gradient.programs import HEALTHY, RAISING, STARVING

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize("name", RAISING)
def test_names_the_line_that_left_the_loss_without_a_graph(check_loss, name, flags):
    report = check_loss(RAISING[name], flags)
    (error,) = report.findings
    assert (error.kind, error.severity) == ("no-gradient", "error")
    assert lines_of(report, error) == marked(RAISING[name])
    assert "`body`" in error.message
    assert not report.warnings


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize("name", STARVING)
def test_warns_of_a_stepped_parameter_that_never_gets_a_gradient(check_loss, name, flags):
    starved, body = STARVING[name]
    report = check_loss(body, flags)
    (warning,) = report.warnings
    assert lines_of(report, warning) == marked(body)
    assert warning.variable == starved
    assert "in 4 steps" in warning.message
    assert not report.findings


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_code_stays_silent(check, shell, name, flags):
    report = check(HEALTHY[name], flags)
    assert shell.last_execution_succeeded
    assert (report.errors, report.warnings, report.notes) == ((), (), ())


def test_a_module_stands_for_its_parameters_only_if_none_of_them_learns(check):
    (warning,) = check("""
        net = nn.ModuleDict({"shared": body, "own": nn.Linear(4, 1)})
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        train(lambda: body(x).sum() + net.own(body(x)).detach().sum())
    """).warnings
    assert warning.variable == "net.own"


def test_the_teachers_cut_is_innocent_when_the_students_leaves_no_graph(check):
    cell = """
        teacher = nn.Linear(3, 4)
        target = teacher(x).detach()
        with torch.no_grad():  # cut
            guess = body(x)
        (guess - target).square().mean().backward()
    """
    report = check(cell)
    assert lines_of(report, *report.errors) == marked(cell)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--deep"])
def test_a_long_run_with_cuts_keeps_no_more_objects(check, shell, flags):
    report = check(
        """
        import gc
        counts = []
        for step in range(2200):
            opt.zero_grad()
            point = x.clone().requires_grad_()
            (head(body(point).detach()).square().mean() * scale.item()).backward()
            opt.step()
            if step in (1199, 2199):  # the log of backwards is full by then
                gc.collect()
                counts.append(len(gc.get_objects()))
        """,
        flags,
    )
    early, late = shell.ev("counts")
    assert late - early < 500
    assert len(report.warnings) == 2


def test_two_steps_are_too_few_to_tell(check):
    assert not check("train(lambda: head(body(x).detach()).sum(), steps=2)").warnings


def test_blames_the_generators_detach_and_not_the_discriminators(check):
    cell = """
        own = torch.optim.SGD(body.parameters(), lr=0.1)
        other = torch.optim.SGD(head.parameters(), lr=0.1)
        for step in range(4):
            fake = body(x)
            other.zero_grad()
            head(fake.detach()).mean().backward()
            other.step()
            own.zero_grad()
            (-head(fake.detach()).mean()).backward()  # cut
            own.step()
    """
    report = check(cell)
    assert lines_of(report, *report.warnings) == marked(cell)


def test_a_cut_that_keeps_two_backwards_apart_gets_advice_that_works_and_no_edit(check):
    cell = """
        own = torch.optim.SGD(body.parameters(), lr=0.1)
        other = torch.optim.SGD(head.parameters(), lr=0.1)
        for step in range(4):
            fake = body(x).tanh()
            other.zero_grad()
            head(fake).mean().backward()
            other.step()
            own.zero_grad()
            (-head(fake.detach()).mean()).backward()  # cut
            own.step()
    """
    report = check(cell)
    (warning,) = report.warnings
    assert lines_of(report, warning) == marked(cell)
    assert "head(fake).mean().backward()" in lines_of(report, warning, "also")
    assert not warning.fixes and "move the cut to that loss" in warning.advice
    moved = cell.replace("head(fake)", "head(fake.detach( ))").replace("fake.detach()", "fake")
    report = check(moved)
    assert not (report.errors or report.warnings)
    assert {row.state for row in report.learning} == {"learns"}


def test_blames_no_line_where_either_loss_could_be_the_generators(check):
    report = check("""
        own = torch.optim.SGD(body.parameters(), lr=0.1)
        other = torch.optim.SGD(head.parameters(), lr=0.1)
        for step in range(4):
            own.zero_grad(); other.zero_grad()
            head(body(x).detach()).mean().backward()
            (-head(body(x).detach()).sum()).backward()
            own.step(); other.step()
    """)
    (warning,) = report.warnings
    assert lines_of(report, warning) == []
    assert len(lines_of(report, warning, "suspect")) == 2
    assert "not known" in warning.notes[0]


@pytest.mark.parametrize(
    "forcing",
    [
        "loss.requires_grad = True",
        "loss.requires_grad_()",
        "loss = Variable(loss, requires_grad=True) / 2",
        "loss = torch.tensor(loss, requires_grad=True)",
    ],
)
def test_a_forced_loss_is_traced_to_the_cut_before_it(check, forcing):
    cell = f"""
        loss = F.mse_loss(head(body(x)).detach(), y)  # cut
        {forcing}
        loss.backward()
        opt.step()
    """
    report = check(cell)
    (warning,) = report.warnings
    assert "forced" in warning.message
    assert lines_of(report, warning) == marked(cell)
    assert lines_of(report, warning, "also") == [forcing]


def test_a_forced_loss_of_a_model_that_was_frozen_earlier_blames_no_line(check, run_cell):
    run_cell("body.requires_grad_(False)")
    report = check("""
        loss = body(x).sum()
        loss.requires_grad = True
        loss.backward()
        opt.step()
    """)
    (warning,) = report.warnings
    assert lines_of(report, warning) == []
    assert "is not known" in warning.notes[0]


@pytest.mark.parametrize("steps_before", [0, 3])
def test_names_the_line_that_replaced_a_stepped_layer(check, steps_before):
    cell = f"""
        net = nn.Sequential(body, head)
        train(lambda: F.mse_loss(net(x), y), steps={steps_before})
        net[1] = nn.Linear(4, 2)  # cut
        train(lambda: F.mse_loss(net(x), y))
    """
    report = check(cell)
    (warning,) = report.warnings
    assert lines_of(report, warning) == marked(cell)
    assert "`net[1]`" in warning.message


REPLACED_LATE = """
    net = nn.Sequential(body, head)
    for step in range(20):
        if step == 12:
            {}
        opt.zero_grad()
        F.mse_loss(net(x), y).backward()
        opt.step()
"""


@pytest.mark.parametrize(
    "line",
    [
        "head.weight = nn.Parameter(torch.ones(2, 4))",
        "net[1] = nn.Linear(4, 2); net[1] = nn.Linear(4, 2)",
    ],
)
def test_a_replacement_in_a_familiar_loop_is_named(check, line):
    report = check(REPLACED_LATE.format(line))
    assert lines_of(report, *report.warnings) == [line]


@pytest.mark.parametrize(
    "line",
    [
        "net[1] = nn.Linear(4, 2); net[1] = head",
        "net[1] = nn.Sequential(head, nn.Tanh())",
        "net[1] = nn.Linear(4, 2).requires_grad_(False)",
        "net[1] = nn.Linear(4, 2); opt.add_param_group({'params': net[1].parameters()})",
    ],
)
def test_a_replacement_that_leaves_no_gradient_unused_gets_no_warning(check, line):
    assert not check(REPLACED_LATE.format(line)).warnings


@pytest.mark.parametrize(
    ("line", "is_faulty"),
    [
        ("net[1] = nn.Linear(4, 2)  # cut", True),
        ("net[1] = nn.Linear(4, 2); opt.add_param_group({'params': net[1].parameters()})", False),
        ("net[0] = nn.ConstantPad1d((0, 1), 0.0)", False),
    ],
)
def test_the_gradient_that_a_removed_layer_keeps_is_not_called_uncleared(check, line, is_faulty):
    cell = REPLACED_LATE.format(line).replace("opt.zero_grad()", "net.zero_grad()")
    report = check(cell)
    assert [warning.kind for warning in report.warnings] == ["no-gradient"] * is_faulty
    assert all(lines_of(report, warning) == marked(cell) for warning in report.warnings)


@pytest.mark.parametrize("when", ["step >= 12", "step == 19"])
def test_a_replacement_in_every_late_step_or_in_the_last_is_named(check, when):
    line = "head.weight = nn.Parameter(head.weight.data.clamp(-1, 1))  # cut"
    cell = REPLACED_LATE.format(line).replace("step == 12", when)
    report = check(cell)
    (warning,) = report.warnings
    assert lines_of(report, warning) == marked(cell)


def test_unwrapping_a_layer_puts_no_new_parameter_in_the_model(check):
    wrapped = "nn.Sequential(body, nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2)))"
    held = "\n    opt = torch.optim.SGD([*body.parameters(), *net[1][1].parameters()], lr=0.1)"
    cell = REPLACED_LATE.format("net[1] = net[1][0]")
    assert not check(cell.replace("nn.Sequential(body, head)", wrapped + held)).warnings


@pytest.mark.parametrize(
    "lines",
    [
        "baseline = critic(x).mean().item()\nscores = actor(x).squeeze().detach()  # cut",
        "baseline = critic(x[0]).detach()\nscores = actor(x[0]).item()  # cut",
    ],
)
def test_of_a_number_and_a_detach_in_two_networks_the_baseline_is_not_blamed(check, lines):
    cell = f"""actor, critic = nn.Linear(3, 1), nn.Linear(3, 1)
optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (actor, critic)]
{lines}
(scores * (y[:, 0] - baseline)).mean().backward()
"""
    report = check(cell)
    assert lines_of(report, report.errors[0]) == marked(cell)


def test_an_update_that_makes_a_plain_tensor_is_named_in_the_next_iteration(check):
    cell = """
        w = torch.ones(3, requires_grad=True)
        for step in range(3):
            (x @ w).square().sum().backward()
            with torch.no_grad():
                w = w - 0.1 * w.grad  # cut
    """
    report = check(cell)
    assert lines_of(report, *report.errors) == marked(cell)


def test_grad_mode_that_goes_off_late_in_a_run_is_named(check):
    cell = """
        for step in range(30):
            body(x).sum().backward()
            if step == 20:
                torch.set_grad_enabled(False)  # cut
    """
    try:
        report = check(cell)
    finally:
        check("torch.set_grad_enabled(True)")
    assert lines_of(report, *report.errors) == marked(cell)


def test_grad_mode_that_was_off_before_the_check_blames_no_line(check, run_cell):
    run_cell("torch.set_grad_enabled(False)")
    try:
        (error,) = check("body(x).sum().backward()").errors
    finally:
        run_cell("torch.set_grad_enabled(True)")
    assert "grad mode is off" in error.message
    assert "already off" in error.notes[0]
    assert [label.role for label in error.labels] == ["needed"]


def test_a_cut_in_a_later_phase_of_the_run_is_named(check):
    cell = """
        train(lambda: F.mse_loss(head(body(x)) * scale, y), steps=20)
        out = head(body(x)).detach()  # cut
        out.sum().backward()
    """
    report = check(cell)
    assert lines_of(report, *report.errors) == marked(cell)


def test_a_cut_that_only_a_late_iteration_meets_needs_deep(check):
    cell = """
        for step in range(20):
            out = body(x)
            if step == 15:
                out = out.detach()  # cut
            out.sum().backward()
    """
    report = check(cell)
    assert lines_of(report, *report.errors) == []
    assert "--deep" in report.errors[0].notes[0]
    report = check(cell, "--deep")
    assert lines_of(report, *report.errors) == marked(cell)


UNUSED = {
    "a leaf behind a detach": """
        loss = head(body(x).detach()).sum()  # cut
        torch.autograd.grad(loss, [head.weight, body.weight])
    """,
    "a result behind a detach": """
        hidden = body(x)
        loss = head(hidden.detach()).sum()  # cut
        torch.autograd.grad(loss, hidden)
    """,
    "a slice that is taken afterwards": """
        point = x.clone().requires_grad_()
        out = body(point).sum()
        column = point[:, 0]  # cut
        torch.autograd.grad(out, column)
    """,
    "a flag that is set afterwards": """
        out = body(x).sum()
        x.requires_grad_()  # cut
        torch.autograd.grad(out, x)
    """,
    "a result that is dropped": """
        hidden = body(x)
        scaled = hidden * scale  # cut
        torch.autograd.grad(head(hidden).sum(), scale)
    """,
}


@pytest.mark.parametrize("name", UNUSED)
def test_names_the_line_that_keeps_an_input_out_of_the_graph(check, name):
    report = check(UNUSED[name])
    (error,) = report.errors
    assert lines_of(report, error) == marked(UNUSED[name])
    assert "allow_unused" not in str(report)


def test_an_input_that_takes_no_part_is_named_and_no_line_is_blamed(check):
    report = check("torch.autograd.grad(body(x).sum(), [body.weight, scale])")
    (error,) = report.errors
    assert error.variable == "scale"
    assert lines_of(report, error) == []


@pytest.mark.parametrize(
    ("comment", "flags"), [("# autograd-check: ignore", ""), ("", "--ignore body")]
)
def test_a_deliberate_cut_is_accepted(check_loss, comment, flags):
    report = check_loss(f"return head(body(x).detach()).sum()  {comment}", flags)
    assert not report.warnings
    assert [each.kind for each in report.accepted] == ["no-gradient"]


def test_an_error_cannot_be_accepted(check_loss):
    assert check_loss("return body(x).detach().sum()  # autograd-check: ignore").errors
