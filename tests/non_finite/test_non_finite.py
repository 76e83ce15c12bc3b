"""A NaN is noticed by default, traced by --deep, and gone once the advice is followed."""

import math
import re
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import inplace_magic
from inplace_magic.capture.saved import finite, values
from inplace_magic.render import learning
from inplace_magic.render.graph.view import Request, Viewer
from tests.capture.helpers import assert_identical, compiled
from tests.entry_points.helpers import validate
from tests.non_finite.programs import FAULTY, HEALTHY, SCALED, SCALER, TRAIN, Program

both_depths = pytest.mark.parametrize("deep", [False, True], ids=["default", "deep"])


def weights_after(text):
    exec(compiled(text.split("\n")), namespace := {})
    return list(namespace["net"].parameters())


def checked(text, **options):
    with inplace_magic.check(**options) as watcher:
        weights = weights_after(text)
    return weights, watcher.report


def lines(report, role):
    (warning,) = report.warnings
    labels = (label for label in warning.labels if label.role == role)
    return [report.sources[label.source].text.split("\n")[label.line - 1] for label in labels]


def marked(program, role):
    return [line for line in program.text.split("\n") if line.endswith(f"# {role}")]


@pytest.mark.parametrize("name", FAULTY)
def test_a_default_check_notices_and_blames_no_line(name):
    weights, report = checked(FAULTY[name].text)
    assert_identical(weights, weights_after(FAULTY[name].text))
    assert [warning.kind for warning in report.warnings] == ["non-finite"]
    assert not lines(report, "source") and "--deep" in str(report)
    assert "no in-place fault" not in str(report)


@pytest.mark.parametrize("name", FAULTY)
def test_deep_names_the_source_and_the_mask(name):
    program = FAULTY[name]
    weights, report = checked(program.text, deep=True)
    assert_identical(weights, weights_after(program.text))
    for role in ("source", "mask"):
        assert lines(report, role) == marked(program, role)
    assert program.says in report.warnings[0].message
    assert program.advice in report.warnings[0].advice
    validate(report.to_dict())


@pytest.mark.parametrize("name", FAULTY)
def test_the_advice_as_printed_makes_the_model_learn(name):
    program = FAULTY[name]
    assert program.repair[0] in program.text
    weights, report = checked(program.text.replace(*program.repair), deep=True)
    assert not report.warnings and {row.state for row in report.learning} == {"learns"}
    assert all(weight.isfinite().all() for weight in weights)


@both_depths
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_code_is_silent(name, deep):
    weights, report = checked(HEALTHY[name].text, deep=deep)
    assert_identical(weights, weights_after(HEALTHY[name].text))
    assert not (report.warnings or report.findings), str(report)


LATE = "loss = (net(x) * (keep | (step != {}))).var(1).sqrt().mean()  # source"


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 11), st.booleans())
def test_the_steps_that_it_names_hold_the_one_that_went_wrong(bad_step, is_on_a_device):
    with mock.patch.object(values, "is_free_to_read", return_value=not is_on_a_device):
        (warning,) = checked(Program(LATE.format(bad_step)).text)[1].warnings
    numbers = [int(word) for word in warning.message.split() if word.isdigit()]
    assert numbers[0] <= bad_step + 1 <= numbers[-1] and warning.variable == "net"


def test_deep_gives_the_iteration_and_the_elements():
    text = str(checked(Program(LATE.format(6)).text, deep=True)[1])
    assert "iteration 7" in text and "1 of 6 elements of its gradient" in " ".join(text.split())


def test_a_device_is_waited_for_only_as_the_steps_double(monkeypatch):
    looks, look = [], finite.first_not_finite
    monkeypatch.setattr(values, "is_free_to_read", lambda tensor: False)
    monkeypatch.setattr(finite, "first_not_finite", lambda given: looks.append(1) or look(given))
    checked(HEALTHY["a slope that relu drops"].text.replace("range(12)", "range(200)"))
    assert 0 < len(looks) <= 2 * (math.log2(200) + 2)


def test_a_loss_on_a_device_is_not_lost_between_two_looks(monkeypatch):
    monkeypatch.setattr(values, "is_free_to_read", lambda tensor: False)
    (warning,) = checked(FAULTY["a mean over nothing"].text)[1].warnings
    assert warning.message == "a loss was not finite between steps 5 and 8"


@both_depths
def test_no_line_is_blamed_for_weights_that_were_nan_before(deep):
    program = Program("loss = net(x).square().mean()", before="net.weight.data[0] = torch.nan")
    report = checked(program.text, deep=deep)[1]
    assert "before any step" in report.warnings[0].message and not lines(report, "source")


def test_no_op_is_blamed_for_what_a_hook_has_made():
    body = "out = net(x).sin()\nout.register_hook(lambda given: given / 0)\nloss = out.mean()"
    report = checked(Program(body).text, deep=True)[1]
    assert not lines(report, "source") and "--deep" not in report.warnings[0].advice


@pytest.mark.parametrize("use", ["noise.mul_(0.5)", "noise.float()", "noise * 2"])
def test_no_op_of_an_update_is_blamed_for_a_nan_that_it_was_given(use):
    train = f"{TRAIN}\nnet.bias.data += {use}"
    program = Program("loss = net(x).mean()", before="noise = torch.zeros(3) / 0", train=train)
    assert not lines(checked(program.text, deep=True)[1], "source")


def test_a_nan_that_is_healed_is_not_blamed_for_one_that_arrives():
    body = "healed = net(x).relu().sqrt().mean()\nspread = (net(x) * keep).var(1).sqrt()  # source"
    program = Program(f"{body}\nloss = spread.mean() + healed + net(x).relu().sqrt().mean()")
    assert lines(checked(program.text, deep=True)[1], "source") == marked(program, "source")


def test_with_no_step_a_gradient_counts_when_the_check_ends():
    point = torch.zeros(3, requires_grad=True)
    with inplace_magic.check(deep=True) as watcher:
        point.sqrt().sum().backward()
    assert "the gradients of `point` are not finite" in watcher.report.warnings[0].message


def test_the_first_overflows_of_a_scaler_are_no_fault_in_a_short_run():
    body = 'with torch.autocast("cpu", torch.float16): loss = F.mse_loss(net(x), 200 * y)'
    text = Program(body, before=SCALER, train=SCALED).text.replace("range(12)", "range(3)")
    assert not checked(text)[1].warnings


def test_a_comment_accepts_it():
    text = FAULTY["a mean over nothing"].text.replace("# source", "# autograd-check: ignore")
    report = checked(text, deep=True)[1]
    assert not report.warnings and [finding.kind for finding in report.accepted] == ["non-finite"]


def test_the_picture_leads_from_the_parameters_through_the_source_and_the_mask():
    report = checked(FAULTY["a division that an assignment hides"].text, deep=True)[1]
    view = Viewer(report.graph, report.warnings).view(Request())
    texts = [str(node.rows) for node in view.nodes]
    order = [
        next(at for at, text in enumerate(texts) if word in text)
        for word in ("net.weight", "not finite from here", "hides it")
    ]
    assert order == sorted(order)


@pytest.mark.parametrize(
    "op",
    [
        *(f"x.{name}()" for name in ("sqrt", "rsqrt", "log", "log1p", "acos", "atanh")),
        *("x.reciprocal()", "x**-3", "x**0.5", "torch.ones(5) / divisor"),
    ],
)
def test_a_guard_runs_as_printed_and_keeps_what_was_finite(op):
    def run(*lines):
        leaf = torch.tensor([0.0, -1.0, -0.5, 0.5, 1.0], requires_grad=True)
        namespace = {"torch": torch, "x": leaf, "divisor": leaf, "value": 0.0}
        exec(compiled([*lines, "result.sum().backward()"]), namespace)
        return namespace["result"], leaf.grad

    with inplace_magic.check(deep=True) as watcher:
        result, gradient = run(f"result = {op}")
    test, guard, after = re.findall("`(.*?)`", watcher.report.warnings[0].advice)[-3:]
    guarded, repaired = run(test, guard, f"result = {op}", f"result = {after}")
    was_finite = result.isfinite() & gradient.isfinite()
    assert guarded.isfinite().all() and repaired.isfinite().all()
    assert torch.equal(guarded[was_finite], result[was_finite])
    assert torch.equal(repaired[was_finite], gradient[was_finite])


def test_the_learning_view_gives_no_green_light():
    report = checked(FAULTY["a root of zero"].text)[1]
    assert learning.summary(report).endswith("get a gradient, but some values are not finite")
    assert [learning.words_for(row, report).title for row in report.learning] == ["gets a gradient"]
