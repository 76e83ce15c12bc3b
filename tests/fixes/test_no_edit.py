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
