"""Each cause is recognised on a trace written out here, and its advice and first fix agree."""

import dataclasses
from functools import partial

import pytest

from inplace_magic.diagnose.graph_causes import (
    CarriedState,
    ComputedOnce,
    ConstantTarget,
    KeptResult,
    NeverEmptied,
    ReusedGraph,
    SharedGraph,
    StoredGraphs,
)
from inplace_magic.diagnose.readers import SharedWrite
from inplace_magic.diagnose.write_causes import (
    EarlyStep,
    InplaceFlag,
    SliceLoop,
    Story,
    TypedCause,
)
from inplace_magic.trace import CalledModule, FreedGraph, OlderGraph, SavedMutated, Saving
from tests.diagnose.traces import Program, causes_of, finding_of, path, tensor, write

IN_STEP = [("SGD.step", "optimizer")]


def reused_graph(name, made, first, joined, second, step=None):
    """With a `step`, the first backward had `retain_graph=True`, and so freed nothing."""
    if step is None:
        older = OlderGraph(joined, made, (path(name),))
        return FreedGraph(saving=Saving(made), freed_by=first, older_graph=older, needed=second)
    return SavedMutated(
        saving=Saving(made),
        writes=(write(step),),
        older_graph=OlderGraph(joined, made, (path(name),), retained_by=first),
        needed=second,
    )


def in_a_loop(*, carried, retained):
    program = Program(f"""
        h = w.exp()
        for x in xs:
            {"h" if carried else "y"} = cell(h)
            loss.backward()
            opt.step()
    """)
    made = program.call("exp", "w.exp()")
    if carried:
        made = program.call("mul", "cell(h)", iteration=1)
    return reused_graph(
        "h",
        made,
        program.call("backward", "loss.backward()", iteration=1),
        program.call("mul", "cell(h)", iteration=2),
        program.call("backward", "loss.backward()", iteration=2),
        program.call("add_", "opt.step()", iteration=1, below=IN_STEP) if retained else None,
    )


def written_out_twice():
    program = Program("h = cell(h)\nloss.backward()\nh = cell(h)\nloss.backward()")
    return reused_graph(
        "h",
        program.call("mul", ("cell(h)", 1)),
        program.call("backward", ("loss.backward()", 2)),
        program.call("mul", ("cell(h)", 3)),
        program.call("backward", ("loss.backward()", 4)),
    )


def function_called_twice(*, carried):
    program = Program(f"""
        def train(h):
            new = cell(h)
            new.backward()
            return new
        h = w.exp()
        a = train(h)
        b = train({"a" if carried else "h"})
    """)
    first, second = ("train(h)", 6), ("train(a)" if carried else "train(h)", 7)
    made = program.call("exp", "w.exp()")
    if carried:
        made = program.call("mul", first, "cell(h)")
    return reused_graph(
        "h",
        made,
        program.call("backward", first, "new.backward()"),
        program.call("mul", second, "cell(h)"),
        program.call("backward", second, "new.backward()"),
    )


def changed_weight(op, code, below=()):
    program = Program(f"loss = w.sin()\n{code}\nloss.backward()")
    return SavedMutated(
        tensor=tensor("w", is_leaf=True),
        saving=Saving(program.call("sin", "w.sin()")),
        writes=(write(program.call(op, code, below=below), "w", recorded=False),),
        needed=program.call("backward", "loss.backward()"),
    )


def inplace_layer():
    program = Program("""
        net = nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True))
        net(x).backward()
    """)

    def layer(op, module):
        modules = (CalledModule(path("net"), "Sequential"), module)
        below = [("Sequential.forward", None), (f"{module.kind}.forward", None)]
        return program.call(op, "net(x)", modules=modules, below=below)

    relu = layer("relu", CalledModule(path("net.1"), "ReLU", inplace=True))
    return SavedMutated(
        saving=Saving(layer("sigmoid", CalledModule(path("net.0"), "Sigmoid")), is_result=True),
        writes=(write(relu, gets_new_input=True),),
        needed=program.call("backward", "net(x).backward()"),
    )


def refreshed_buffer():
    program = Program("""
        def forward(self, x):
            self.peak.copy_(x.max())
            return x / self.peak
        one = net(a)
        two = net(b)
        (one + two).backward()
    """)
    call = partial(program.call, modules=(CalledModule(path("net"), "Net"),))
    return SavedMutated(
        tensor=tensor("net.peak", owner="buffer"),
        saving=Saving(call("div", "net(a)", "x / self.peak"), slot="other"),
        writes=(write(call("copy_", "net(b)", "self.peak.copy_(x.max())"), recorded=False),),
        needed=program.call("backward", "(one + two).backward()"),
    )


def filled_slices(iteration=1, intact=None):
    program = Program("for t in ts:\n    path[t + 1] = path[t] * w\npath.sum().backward()")
    return SavedMutated(
        tensor=tensor(aliases=("path",), is_part=True),
        saving=Saving(program.call("mul", "path[t] * w", iteration=iteration), slot="self"),
        writes=(write(program.call("__setitem__", "path[t + 1]", iteration=iteration), "path"),),
        needed=program.call("backward", "path.sum().backward()"),
        intact=intact,
    )


def reshaped():
    program = Program("h = w.exp()\nh.unsqueeze_(0)\nh.backward()")
    return SavedMutated(
        tensor=tensor("h"),
        saving=Saving(program.call("exp", "w.exp()"), is_result=True),
        writes=(write(program.call("unsqueeze_", "h.unsqueeze_(0)"), "h"),),
        needed=program.call("backward", "h.backward()"),
    )


DETACH = CarriedState, "Detach `h`", "detach `h` between iterations"
AGAIN = "Compute `h` again for each backward", "run the forward again for each backward"

# Each fault, with its deepest cause, and words of its advice and of its first fix's title.
STORIES = {
    "state in a loop": (partial(in_a_loop, carried=True, retained=False), *DETACH),
    "state behind retain_graph": (partial(in_a_loop, carried=True, retained=True), *DETACH),
    "state with no loop": (written_out_twice, *DETACH),
    "state through a function": (partial(function_called_twice, carried=True), *DETACH),
    "one result for two calls": (
        partial(function_called_twice, carried=False),
        SharedGraph,
        *AGAIN,
    ),
    "one result for a loop": (
        partial(in_a_loop, carried=False, retained=False),
        ComputedOnce,
        *AGAIN,
    ),
    "one result behind retain_graph": (
        partial(in_a_loop, carried=False, retained=True),
        ComputedOnce,
        *AGAIN,
    ),
    "an optimizer's step": (
        partial(changed_weight, "add_", "opt.step()", IN_STEP),
        EarlyStep,
        "Run the forward again after the step",
        "run the forward again after the step",
    ),
    "a step by hand": (
        partial(changed_weight, "sub_", "w -= w.grad"),
        EarlyStep,
        "Run the forward again after `w` changes",
        "run the forward again after the step",
    ),
    "a clipped weight": (
        partial(changed_weight, "clamp_", "w.clamp_(0, 1)"),
        None,
        "Change `w` only after the backward",
        "take this forward's gradient before `w.clamp_(0, 1)` runs",
    ),
    "an in-place layer": (inplace_layer, InplaceFlag, "`inplace=False`", "`inplace=False`"),
    "a buffer": (
        refreshed_buffer,
        "buffer-refresh",
        "its own copy of the buffer",
        "save a clone of `self.peak`",
    ),
    "a loop over slices": (
        filled_slices,
        SliceLoop,
        "`.clone()` what the loop reads",
        "save a clone of `path[t]`",
    ),
    "another slice": (
        partial(filled_slices, iteration=None, intact=True),
        "other-slice",
        "`.clone()`",
        "clone",
    ),
    "only the shape": (reshaped, "same-values", "Make a new tensor", "make a new tensor"),
}


@pytest.mark.parametrize("name", STORIES)
def test_the_advice_and_the_first_fix_follow_from_the_same_cause(name):
    build, cause, advice, title = STORIES[name]
    fault = build()
    finding = finding_of(fault)
    assert next(iter(causes_of(fault)), None) == cause
    assert advice in finding.advice
    assert title in finding.fixes[0].title


def test_every_cause_has_a_story():
    # These need the whole graph of a real backward. `tests/fixes/test_training_edits.py` has them.
    from_a_graph = {
        ConstantTarget,
        KeptResult,
        NeverEmptied,
        StoredGraphs,
    }
    told = {story[1] for story in STORIES.values()}
    told.add(SharedWrite)  # `tests/fixes/test_choices.py`
    bases = {TypedCause, Story, ReusedGraph}
    types = {kind for base in bases for kind in base.__subclasses__()} - bases
    assert types <= told | from_a_graph


def test_a_graph_is_old_only_while_no_backward_meets_it():
    fault = changed_weight("add_", "opt.step()", IN_STEP)
    doomed = dataclasses.replace(fault, severity="latent")
    assert "old-graph" not in causes_of(fault) + causes_of(doomed)
    assert "old-graph" in causes_of(dataclasses.replace(doomed, needed=None))


def test_state_with_no_loop_is_told_of_no_loop():
    for fix in finding_of(written_out_twice()).fixes:
        assert "loop" not in fix.title + fix.example


def test_the_first_update_is_the_one_to_move_though_an_optimizer_follows():
    fault = changed_weight("sub_", "w -= w.grad")
    step = changed_weight("add_", "opt.step()", IN_STEP)
    finding = finding_of(dataclasses.replace(fault, writes=fault.writes + step.writes))
    assert [cause.name for cause in finding.causes] == ["optimizer-step"]
    assert finding.fixes[-1].title == "take this forward's gradient before `w -= w.grad` runs"


@pytest.mark.parametrize("optimizer", ["torch.optim.SGD", "torch.optim.LBFGS", "Own"])
def test_a_write_in_a_steps_closure_is_not_the_steps(check_cell, optimizer):
    report = check_cell(f"""
        class Own(torch.optim.SGD):
            def step(self, closure):
                return closure()
        layer = torch.nn.Linear(4, 4)
        def closure():
            gate = layer(torch.ones(2, 4)).sigmoid()
            gate *= 2
            gate.sum().backward()
        {optimizer}(layer.parameters()).step(closure)
    """)
    (finding,) = report.errors
    assert finding.causes == () and finding.fixes[0].scope == "local" and finding.fixes[0].edits


def reported_causes(report):
    return [cause.name for cause in report.errors[0].causes]


@pytest.mark.parametrize("mask", ["p >= 0.5", "p > 2"])
def test_one_assignment_in_a_training_loop_fills_nothing_slice_by_slice(check_cell, mask):
    report = check_cell(f"""
        net = torch.nn.Linear(4, 4)
        def threshold(p):
            p[{mask}] = 1
        for step in range(4):
            p = net(torch.randn(3, 4)).sigmoid().view(-1)
            loss = p.square().sum()
            threshold(p)
            loss.backward()
    """)
    assert not {"slice-loop", "other-slice"} & set(reported_causes(report))


def test_a_step_that_changes_nothing_yet_is_not_called_harmless(check_cell):
    report = check_cell("""
        net = torch.nn.Linear(3, 1)
        score = net(torch.randn(4, 3, requires_grad=True)).mean()
        score.backward(retain_graph=True)
        torch.optim.SGD(net.parameters(), lr=0).step()
        score.backward()
    """)
    assert reported_causes(report) == ["optimizer-step"]


def test_what_a_loop_over_the_layers_has_left_behind_names_no_weight(run_cell, check_cell):
    run_cell("model = torch.nn.Sequential(torch.nn.Linear(2, 2))\nfor m in model: pass")
    report = check_cell("""
        loss = model(torch.ones(2, requires_grad=True)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), lr=1).step()
        loss.backward()
    """)
    assert report.errors[0].variable == "model.0.weight"
    assert "model.0.bias" in report.flows.steps[0].parameters
