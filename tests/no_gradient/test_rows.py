"""Each parameter is in one row of `learning`, with its state and its line."""

import pytest

import inplace_magic
from inplace_magic.render.learning import code_at
from inplace_magic.report import Report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOSS = "train(lambda: F.mse_loss(head({}) * scale, y))"

# What becomes of `body`, with the row's line marked. Anyone may mean these, so none is a warning.
ONLY_A_ROW = {
    "frozen": "body.requires_grad_(False)  # row\n" + LOSS.format("body(x)"),
    "no-grad": "def fixed():\n    with torch.no_grad():  # row\n        return body(x)\n"
    + LOSS.format("fixed()"),
    "cut": "hidden = body(x).detach()  # row\n" + LOSS.format("hidden"),
    "unused": "def other():\n    body(x)  # row\n    return torch.ones(6, 4)\n"
    + LOSS.format("other()"),
    "not-called": LOSS.format("torch.ones(6, 4)"),
    "not-stepped": """
opt = torch.optim.SGD([*head.parameters(), scale], lr=0.1)
for step in range(4):
    opt.zero_grad()
    F.mse_loss(head(body(x)) * scale, y).backward()  # row
    opt.step()
""",
    "zero": LOSS.format("body(x).round() + 1"),
}


def states(report):
    return {row.name: row.state for row in report.learning}


def text_of(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("flags", ["", "--deep"])
@pytest.mark.parametrize("state", ONLY_A_ROW)
def test_an_idle_module_has_its_state_and_its_line_and_no_warning(check, state, flags):
    report = check(ONLY_A_ROW[state], flags)
    assert states(report) == {"body": state, "head": "learns", "scale": "learns"}
    (row,) = (row for row in report.learning if row.name == "body")
    assert (row.parameters, row.size) == (("body.weight", "body.bias"), 16)
    expected = [line.strip() for line in ONLY_A_ROW[state].split("\n") if line.endswith("# row")]
    stored = Report.from_dict(report.to_dict())
    assert [code_at(stored, row.source, row.line)] == (expected or [""])
    assert not (report.findings or report.warnings)
    assert "3 of 5 parameter tensors learn" in text_of(report)
    assert "not learning: `body`" in text_of(report)


def test_the_clean_line_of_a_healthy_loop_says_that_all_learn(check):
    text = text_of(check(LOSS.format("body(x)")))
    assert text.endswith("4 backward calls; all 5 parameter tensors learn")


def test_without_a_step_the_clean_line_claims_only_gradients(check):
    text = text_of(check("head(body(x)).sum().backward()"))
    assert text.endswith("all 4 parameter tensors get a gradient, and no step ran")


def test_an_update_by_hand_counts_as_a_step(check):
    report = check("""
        for step in range(4):
            head(body(x)).sum().backward()
            with torch.no_grad():
                for weight in head.parameters():
                    weight -= 0.1 * weight.grad
            head.zero_grad()
    """)
    assert states(report) == {"head": "learns", "body": "not-stepped"}


@pytest.mark.parametrize("start", [5, 20, 150])
@pytest.mark.parametrize("before", ["0 * body(x)", "body(x).detach()", "torch.ones(6, 4)"])
def test_a_module_that_joins_late_learns(check, before, start):
    report = check(f"""
        for step in range({start} * 3 // 2):
            opt.zero_grad()
            hidden = body(x) if step >= {start} else {before}
            F.mse_loss(head(hidden) * scale, y).backward()
            opt.step()
    """)
    assert set(states(report).values()) == {"learns"}
    assert not report.warnings


def test_moving_a_model_is_no_forward_pass(check):
    report = check("""
        net = nn.ModuleDict({"used": nn.Linear(3, 1), "spare": nn.Linear(3, 1)}).to(torch.float32)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        train(lambda: net.used(x).sum())
    """)
    assert states(report) == {"net.used": "learns", "net.spare": "not-called"}


def test_two_thousand_tensors_give_a_few_rows(check):
    report = check("""
        layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(1000)))
        layers[:12].requires_grad_(False)
        opt = torch.optim.SGD(layers.parameters(), lr=0.1)
        train(lambda: sum(layer(x) for layer in layers).sum(), steps=2)
    """)
    assert states(report) == {"layers.0-11": "frozen", "layers.12-999": "learns"}
    assert sum(len(row.parameters) for row in report.learning) == 2000


def test_names_are_those_that_last_and_never_self(check):
    report = check("""
        class Agent(nn.Module):
            def __init__(self):
                super().__init__()
                self.actor, self.target = nn.Linear(3, 1), nn.Linear(3, 1).requires_grad_(False)
            def fit(self):
                own = torch.optim.SGD(self.actor.parameters(), lr=0.1)
                (self.actor(x) - self.target(x)).sum().backward()
                own.step()
        agents = [Agent(), Agent(), Agent()]
        for agent in agents:
            agent.fit()
    """)
    assert states(report) == {"agents[0-2].actor": "learns", "agents[0-2].target": "frozen"}


def test_always_on_shows_no_row(check, run_cell, capsys):
    run_cell("%autograd_check on")
    run_cell(ONLY_A_ROW["frozen"])
    assert capsys.readouterr().out == ""
    assert states(inplace_magic.last_report())["body"] == "frozen"


@pytest.mark.slow
def test_a_long_run_that_makes_parameters_and_optimizers_keeps_no_more_objects(check, shell):
    check("""
        import gc
        counts = []
        for task in range(2400):
            fresh = nn.Parameter(torch.ones(3))
            own = torch.optim.SGD([fresh], lr=0.1)
            (x @ fresh).sum().backward()
            own.step()
            if task in (1399, 2399):
                gc.collect()
                counts.append(len(gc.get_objects()))
    """)
    early, late = shell.ev("counts")
    assert late - early < 500


WARM_UP = """
opt = torch.optim.AdamW([{{"params": body.parameters(), "lr": 0}}, {{"params": head.parameters()}}])
for step in range(12):
    opt.zero_grad()
    F.mse_loss(head(body(x)), y).backward()
    opt.step()
    if step == {last_at_zero}:
        opt.param_groups[0]["lr"] = 0.1
"""


@pytest.mark.parametrize("last_at_zero", [0, 8, 11])
def test_a_step_at_a_learning_rate_of_zero_teaches_nothing(check, last_at_zero):
    report = check(WARM_UP.format(last_at_zero=last_at_zero))
    has_moved = last_at_zero < 11
    assert states(report) == {"body": "learns" if has_moved else "not-stepped", "head": "learns"}
    assert ("learning rate of 0" in text_of(report)) != has_moved
    assert not report.warnings


@pytest.mark.parametrize("draw", ["sample()", "rsample().detach()"])
def test_a_constant_that_a_distribution_broadcasts_is_no_cut(check, draw):
    report = check(
        "def drawn():\n    normal = torch.distributions.Normal(body(x), 1.0)\n"
        f"    return normal.{draw}\n" + LOSS.format("drawn()")
    )
    (row,) = (row for row in report.learning if row.name == "body")
    assert code_at(report, row.source, row.line) == f"return normal.{draw}"


def test_a_cut_is_not_removed_for_an_optimizer_that_may_hold_the_wrong_model(check):
    report = check("""
opt = torch.optim.SGD(body.parameters(), lr=0.1)
for step in range(4):
    opt.zero_grad()
    F.mse_loss(head(body(x).detach()), y).backward()
    opt.step()
""")
    (warning,) = report.warnings
    assert warning.advice.startswith("If this optimizer is meant to train `head`")
    assert not any(fix.edits for fix in warning.fixes)


def test_the_first_line_of_an_update_has_lost_the_leaf(check):
    report = check("""
point = torch.ones(3, requires_grad=True)
for step in range(3):
    point.square().sum().backward()
    point = point - 0.1 * point.grad
    point = point.clamp(0, 1)
""")
    (cut,) = (label for label in report.errors[0].labels if label.role == "cut")
    assert code_at(report, cut.source, cut.line) == "point = point - 0.1 * point.grad"


def test_a_row_is_named_for_its_model_though_a_global_module_has_its_owners_name(check_cell):
    report = check_cell("""
        import types

        def train(agent):
            agent.policy(torch.ones(2)).sum().backward()

        agent = torch.nn.ReLU()
        train(types.SimpleNamespace(policy=torch.nn.Linear(2, 2)))
    """)
    assert [row.name for row in report.learning] == ["agent.policy"]
