"""`--verify` judges an edit of a training loop by who learns from what."""

import textwrap

import pytest

from inplace_magic.report import Edit, Fix
from inplace_magic.reporting import fixes

pytestmark = pytest.mark.slow

NETWORKS = """
    from torch import nn
    torch.manual_seed(0)
    gen, disc, x = nn.Linear(2, 2), nn.Linear(2, 1), torch.randn(4, 2)
    opt_g = torch.optim.SGD(gen.parameters(), lr=0.1)
    opt_d = torch.optim.SGD(disc.parameters(), lr=0.1)
"""
GAN = """
    for _ in range(4):
        score = disc(gen(x))
        d_loss = score.square().mean()
        g_loss = -score.mean()
        opt_d.zero_grad()
        d_loss.backward(retain_graph=True)
        opt_d.step()
        opt_g.zero_grad()
        g_loss.backward()
        opt_g.step()
"""
FREED_GAN = GAN.replace("retain_graph=True", "")
ONCE = """
    fake = gen(x.tanh()).tanh()
    for _ in range(4):
        opt_g.zero_grad()
        opt_d.zero_grad()
        disc(fake).mean().backward()
        opt_g.step()
        opt_d.step()
"""
CARRIED = """
    state = x
    for _ in range(4):
        state = gen(state).tanh()
        opt_g.zero_grad()
        state.sum().backward(retain_graph=True)
        opt_g.step()
"""
TWO_LOSSES = """
    for _ in range(4):
        score = gen(x).tanh()
        first, second = score.sum(), score.square().sum()
        opt_g.zero_grad()
        first.backward()
        second.backward()
        opt_g.step()
"""
ONE_OPTIMIZER = """
    opt = torch.optim.SGD([*gen.parameters(), *disc.parameters()], lr=0.1)
    for _ in range(4):
        hidden = gen(x).tanh()
        first = hidden.sum()
        second = hidden.mean()
        first.backward()
        opt.step()
        opt.zero_grad()
        second.backward()
        opt.step()
        opt.zero_grad()
"""
BY_HAND = """
    for _ in range(4):
        score = disc(gen(x))
        disc.zero_grad()
        score.square().mean().backward(retain_graph=True)
        with torch.no_grad(): disc.weight -= 0.1 * disc.weight.grad
        gen.zero_grad()
        score.mean().backward()
        with torch.no_grad(): gen.weight -= 0.1 * gen.weight.grad
"""
UPDATE = "with torch.no_grad(): disc.weight -= 0.1 * disc.weight.grad"

# Each edit is the start of a line, and the lines to put in its place.
FORWARD_AGAIN = {"g_loss.back": ["g_loss = -disc(gen(x)).mean()", "g_loss.backward()"]}
MOVE_STEP = {"opt_d.step": [], "g_loss.back": ["g_loss.backward()", "opt_d.step()"]}
LIMITED = ["g_loss.backward(inputs=list(gen.parameters()))", "opt_d.step()"]
MOVE_AND_LIMIT = MOVE_STEP | {"g_loss.back": LIMITED}
RETAIN = {"d_loss.back": ["d_loss.backward(retain_graph=True)"]}

RIGHT = {
    "the forward again": (GAN, FORWARD_AGAIN, "--keep-going"),
    "a moved step with inputs": (GAN, MOVE_AND_LIMIT, "--keep-going"),
    "the forward again for a freed graph": (FREED_GAN, FORWARD_AGAIN, "until it stopped"),
    "inputs for a freed graph": (FREED_GAN, MOVE_AND_LIMIT | RETAIN, "until it stopped"),
    "a computation moved into the loop": (
        ONCE,
        {"fake =": [], "opt_g.zero": ["fake = gen(x.tanh()).tanh()", "opt_g.zero_grad()"]},
        "until it stopped",
    ),
    "detached state": (
        CARRIED,
        {
            "state = gen": ["state = state.detach()", "state = gen(state).tanh()"],
            "state.sum": ["state.sum().backward()"],
        },
        "--keep-going",
    ),
    "a sum of two losses": (
        TWO_LOSSES,
        {"first.back": [], "second.back": ["(first + second).backward()"]},
        "until it stopped",
    ),
    "a moved update by hand": (
        BY_HAND,
        {UPDATE: [], "score.mean": ["score.mean().backward(inputs=[*gen.parameters()])", UPDATE]},
        "--keep-going",
    ),
}
WRONG = {
    "a moved step": (GAN, MOVE_STEP, "step of `disc` also takes the gradient of line 10"),
    "a moved step and a kept graph": (FREED_GAN, MOVE_STEP | RETAIN, "step of `disc` also takes"),
    "a sum of rival losses": (
        GAN,
        {
            "d_loss.back": [],
            "opt_d.step": [],
            "g_loss.back": ["(d_loss + g_loss).backward()", "opt_d.step()"],
        },
        "also takes the gradient",
    ),
    "a detached result": (ONCE, {"fake =": ["fake = gen(x).detach()"]}, "no loss trains `gen`"),
    "a detached fake": (
        GAN,
        {"g_loss.back": ["(-disc(gen(x).detach()).mean()).backward()"]},
        "no loss trains `gen`",
    ),
    "a used backward that reaches further, in code that stopped": (
        ONE_OPTIMIZER,
        {
            "first =": ["first = disc(hidden).sum()"],
            "second.back": ["gen(x).tanh().mean().backward()"],
        },
        "also takes the gradient of line 7",
    ),
    "a deleted step": (GAN, {"opt_d.step": []}, "no loss trains `disc`"),
    "a kept graph alone": (GAN, {"g_loss.back": ["g_loss.backward(retain_graph=True)"]}, "still"),
    "a name that is not there": (GAN, {"g_loss.back": ["lost.backward()"]}, "NameError"),
    "a moved update by hand": (
        BY_HAND,
        {UPDATE: [], "score.mean": ["score.mean().backward()", UPDATE]},
        "used to be cleared",
    ),
}


def edits_of(document, changes):
    for start, new in changes.items():
        lines = enumerate(document.lines, 1)
        number, line = next(each for each in lines if each[1].strip().startswith(start))
        indent = line.removesuffix(line.lstrip())
        yield Edit(document.key, number, number, "\n".join(indent + each for each in new))


@pytest.fixture
def verdict(run_cell, check_cell, monkeypatch):
    """Offer one structural edit of the source that has the backward, and give its verdict."""

    def verdict(body, changes, setup=""):
        def suggest(diagnosis, trace, to_verify=False):
            document = diagnosis.lead.fault.needed and diagnosis.lead.fault.needed.place.document
            if offered or not document:
                return ()
            offered.append(Fix("ours", "structural", edits=tuple(edits_of(document, changes))))
            return tuple(offered)

        offered = []
        monkeypatch.setattr(fixes, "suggest", suggest)
        run_cell(NETWORKS).raise_error()
        run_cell(setup).raise_error()
        return check_cell(body, "--verify").errors[0].fixes[0]

    return verdict


def as_function(body):
    return "def train():" + textwrap.indent(textwrap.dedent(body), "    ")


@pytest.mark.parametrize("name", RIGHT)
def test_an_edit_that_keeps_the_flows_is_verified_and_says_against_what(verdict, name):
    body, changes, reference = RIGHT[name]
    fix = verdict(body, changes)
    assert fix.verdict == "verified" and reference in fix.verdict_reason, fix.verdict_reason


@pytest.mark.parametrize("name", WRONG)
def test_an_edit_that_harms_training_fails(verdict, name):
    body, changes, reason = WRONG[name]
    fix = verdict(body, changes)
    assert fix.verdict == "failed" and reason in fix.verdict_reason, fix.verdict_reason


@pytest.mark.parametrize(
    ("changes", "answer"), [(MOVE_AND_LIMIT, "verified"), (MOVE_STEP, "failed")]
)
@pytest.mark.parametrize("home", ["cell", "file"])
def test_follows_an_edit_into_another_source(verdict, tmp_path, monkeypatch, home, changes, answer):
    setup = as_function(GAN).replace("train()", "train(gen, disc, opt_g, opt_d, x)")
    if home == "file":
        (tmp_path / f"loop_{answer}.py").write_text(setup)
        monkeypatch.syspath_prepend(tmp_path)
        setup = f"from loop_{answer} import train"
    fix = verdict("train(gen, disc, opt_g, opt_d, x)", changes, setup)
    assert fix.verdict == answer, fix.verdict_reason


def test_an_edit_that_the_run_does_not_reach_is_not_verified(verdict):
    body = GAN + "    if x is None:\n        print(1)\n"
    fix = verdict(body, FORWARD_AGAIN | {"print": ["print(2)"]})
    assert fix.verdict == "not-run" and "does not reach" in fix.verdict_reason


def test_tells_apart_the_losses_that_share_one_backward_line(verdict):
    body = GAN.replace("d_loss.backward(retain_graph=True)", "back(d_loss)")
    body = "\n    def back(loss): loss.backward(retain_graph=True)" + body
    body = body.replace("g_loss.backward()", "back(g_loss)")
    fix = verdict(body, {"opt_d.step": [], "back(g_loss)": ["back(g_loss)", "opt_d.step()"]})
    assert fix.verdict == "failed" and "one more caller" in fix.verdict_reason


def test_a_further_fault_is_not_held_against_the_edit(verdict):
    fix = verdict(GAN + "        score.sum().backward()\n", FORWARD_AGAIN)
    assert fix.verdict == "not-run" and "further" in fix.verdict_reason


def test_an_edit_of_a_closure_is_verified_with_a_copy_of_its_optimizer(run_cell, check_cell):
    run_cell(textwrap.dedent(NETWORKS) + "solver = torch.optim.LBFGS(gen.parameters())")
    program = """
        out = gen(x).tanh()
        def closure():
            solver.zero_grad()
            loss = out.square().mean()
            loss.backward()
            return loss
        solver.step(closure)
    """
    assert check_cell(program, "--verify").errors[0].fixes[0].verdict == "verified"


def test_a_property_for_an_object_that_exists_already_is_not_called_wrong(run_cell, check_cell):
    model = """
    class Scaled:
        def __init__(self):
            self.raw = gen.bias
            self.scale = self.raw.exp()
    """
    run_cell(textwrap.dedent(NETWORKS + model))
    program = """
        model = Scaled()
        for _ in range(3):
            opt_g.zero_grad()
            (x * model.scale).sum().backward()
            opt_g.step()
    """
    fix = check_cell(program, "--verify").errors[0].fixes[0]
    assert fix.edits and fix.verdict == "not-run" and "adds a method" in fix.verdict_reason


SHARED_ENCODER = """
    head = nn.Linear(2, 1)
    opt_a = torch.optim.SGD([*gen.parameters(), *disc.parameters()], lr=0.1)
    opt_b = torch.optim.SGD([*gen.parameters(), *head.parameters()], lr=0.1)
    def back(loss):
        loss.backward()
    def update(opt, loss):
        opt.zero_grad()
        back(loss)
        opt.step()
    for _ in range(3):
        hidden = gen(x).tanh()
        first, second = disc(hidden).mean(), head(hidden).mean()
        {}
"""


def test_a_helper_that_steps_each_optimizer_in_turn_does_not_cost_the_verdict(verdict):
    body = SHARED_ENCODER.format("update(opt_a, first)\n        update(opt_b, second)")
    fix = verdict(body, {"update(opt_b": ["update(opt_b, head(gen(x).tanh()).mean())"]})
    assert fix.verdict == "verified", fix.verdict_reason


def test_a_step_that_takes_a_helpers_backward_from_one_more_caller_is_not_verified(verdict):
    lines = ["opt_a.zero_grad()", "back(first)", "opt_a.step()"]
    lines += ["opt_b.zero_grad()", "back(second)", "opt_b.step()"]
    changes = {
        "opt_b.zero": [],
        "back(second": ["back(head(gen(x).tanh()).mean())"],
        "opt_b.step": ["opt_b.step()", "opt_b.zero_grad()"],
    }
    fix = verdict(SHARED_ENCODER.format("\n        ".join(lines)), changes)
    assert fix.verdict == "not-run" and "one more caller" in fix.verdict_reason, fix.verdict_reason
