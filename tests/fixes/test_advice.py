"""Where the author has to decide, the advice uses their names and says what each choice does."""

import pytest

from tests.fixes.bench import cells_of


def test_a_loop_over_slices_gets_an_edit_with_its_cost_and_then_the_list(bench):
    program = """
        states = torch.ones(4, 3)
        for t in range(3):
            states[t + 1] = states[t] * v
        states.sum().backward()
    """
    edit, *_, advice = bench.check(cells_of(program)[0]).errors[0].fixes
    assert (edit.scope, edit.extra_bytes) == ("local", 12)
    assert advice.scope == "structural" and "torch.stack" in advice.edits[-1].text


def test_the_text_tells_what_each_choice_does(bench):
    program = """
        hidden = torch.zeros(3)
        for row in x:
            hidden = torch.tanh(w @ hidden + row)
            hidden.sum().backward()
    """
    report = bench.check(cells_of(program)[0])
    assert str(report).count("= effect:") == len(report.errors[0].fixes) == 2


def test_a_step_of_the_forward_pass_is_never_told_to_wait_for_the_backward(bench):
    program = """
        layer = nn.TransformerEncoderLayer(3, 1, 4)
        layer.dropout.inplace = True
        layer(w).square().sum().backward()
    """
    (error,) = bench.check(cells_of(program)[0]).errors
    assert [fix.scope for fix in error.fixes] == ["local"] and "inplace=False" in error.advice


# Programs with two backwards and no loop, and the state that passes between them, if any.
WITHOUT_A_LOOP = {
    "a function called twice": (
        """
        def step(h):
            h = torch.tanh(w @ h)
            h.sum().backward()
            return h
        h = torch.ones(3)
        h = step(h)
        h = step(h)
        """,
        "h",
    ),
    "written out twice": (
        """
        h = torch.ones(3)
        h = torch.tanh(w @ h)
        h.sum().backward()
        h = torch.tanh(w @ h)
        h.sum().backward()
        """,
        "h",
    ),
    "kept by a module": (
        """
        class Cell(nn.Module):
            def forward(self):
                self.h = torch.tanh(w @ self.h)
                return self.h.sum()
        cell = Cell()
        cell.h = torch.ones(3)
        cell().backward()
        cell().backward()
        """,
        "self.h",
    ),
    "computed once": (
        """
        def step(h):
            torch.tanh(w @ h).sum().backward()
        h = v.exp()
        step(h)
        step(h)
        """,
        None,
    ),
}


@pytest.mark.parametrize("name", WITHOUT_A_LOOP)
def test_without_a_loop_only_state_is_detached_by_both_the_advice_and_the_first_fix(bench, name):
    program, state = WITHOUT_A_LOOP[name]
    (error,) = bench.check(cells_of(program)[0]).errors
    advice, title = "Compute `h` again", "run the forward again"
    if state:
        advice, title = f"Detach `{state}`", f"detach `{state}`"
    assert error.advice.startswith(advice) and error.fixes[0].title.startswith(title)
