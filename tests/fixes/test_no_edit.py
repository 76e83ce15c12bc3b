"""Where there is no edit, the report says why, and a holder out of sight still keeps its write."""

import pytest

from inplace_magic import Report
from tests.fixes.bench import assert_same, cells_of, run_plain


def test_the_reason_is_one_sentence_in_the_text_and_in_the_json(bench):
    report = bench.check(cells_of("w.argmax().float().backward()")[0])
    (error,) = report.errors
    assert not any(fix.edits for fix in error.fixes)
    assert error.why_no_edit == "The repair depends on what you meant this line to do."
    assert f"no edit: {error.why_no_edit}" in " ".join(str(report).split())
    assert Report.from_dict(report.to_dict()).errors[0].why_no_edit == error.why_no_edit


def test_a_finding_with_an_edit_gives_no_reason(bench):
    report = bench.check(cells_of("y = w.exp()\ny += 1\ny.sum().backward()")[0])
    assert report.errors[0].fixes[0].edits
    assert not report.errors[0].why_no_edit and "no edit" not in str(report)


# Each `keep` hides its tensor from a plain search of the variables, and `kept` reads it later.
HIDING = {
    "a private attribute": """
        class Box: pass
        _box = Box()
        def keep(t): _box._held = t
        def kept(): return _box._held
        """,
    "a class": """
        class Box: pass
        def keep(t): Box.held = t
        def kept(): return Box.held
        """,
    "a closure": """
        def pair():
            held = []
            return held.append, held.pop
        keep, kept = pair()
        """,
    "a default argument": """
        def keep(t, held=[]): held.append(t)
        def kept(): return keep.__defaults__[0][-1]
        """,
}
USES = {
    "in a cell": "---\ny = w.exp()\nkeep(y)\ny += 1\n(y * kept()).sum().backward()\n",
    "in an earlier cell": "y = w.exp()\nkeep(y)\n---\ny += 1\n(y * kept()).sum().backward()\n",
    "in a function": (
        "def loss():\n    y = w.exp()\n    keep(y)\n    y += 1\n    return (y * kept()).sum()\n"
        "---\nloss().backward()\n"
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", HIDING)
def test_no_edit_takes_a_write_from_a_holder_that_is_out_of_sight(bench, place, use):
    cells = [*cells_of(HIDING[place])[0], *cells_of(USES[use])[0]]
    true = run_plain(cells, cloning=True)
    repaired = bench.repaired(cells)
    assert bool(repaired) == (use != "in an earlier cell")  # where the save has no line to clone at
    for program in repaired:
        assert_same(run_plain(program), true, program)


WRITES_THROUGH_CTX = """
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            ctx.scale.mul_(2)
            del ctx.scale
            ctx.save_for_backward(scale)
            return x * scale

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0], None
    ---
    state = {"scale": torch.ones_like(w)}
    scale = state["scale"]
    y = Doubling.apply(w, scale)
    state["scale"].add_(1)
    (y * scale).sum().backward()
    """


def test_a_function_that_writes_to_its_argument_through_ctx_is_given_no_clone(bench):
    (error,) = bench.check(cells_of(WRITES_THROUGH_CTX)[0]).errors
    edited = [edit.text for fix in error.fixes for edit in fix.edits]
    assert not any("apply(w, scale.clone())" in text for text in edited)


TRAINED_THROUGH_AN_ATTRIBUTE = """
    class Fit:
        def __init__(self):
            table = torch.zeros(3, requires_grad=True)
            table[0] = w.sum()
            self.params = [table]
            self.optimizer = torch.optim.SGD(self.params, lr=0.1)
    Fit()
    """


def test_a_leaf_that_an_optimizer_gets_through_an_attribute_keeps_requires_grad(bench):
    (error,) = bench.check(cells_of(TRAINED_THROUGH_AN_ATTRIBUTE)[0]).errors
    assert not any("without `requires_grad`" in fix.title for fix in error.fixes)
