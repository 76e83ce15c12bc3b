"""Programs in which a name, a branch or a helper makes a wrong edit look right."""

import pytest

from tests.fixes.bench import applied, assert_same, cells_of, keeps_values, run_plain

SQUARING = """
    {outside}
    class Scaling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            {inside}
            tick(count)
            ctx.save_for_backward(count)
            return x * count

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0], None
    ---
    count = torch.ones_like(w)
    y = Scaling.apply(w, count)
    count.mul_(2)
    (y * count).sum().backward()
    """
TICK = "def tick(counted): counted.add_(1)"
OVERWRITTEN = {
    "a chain that reads its own new values": """
        y = w.sigmoid()
        y.sub_(y.min().item()).div_(y.max().item() + 1)
        (y * w).sum().backward()
        """,
    "a function whose name begins with its caller's": """
        def step_loss(x, **extra):
            gain = extra.get("gain")
            return torch.mul(x, gain).sum()
        def step(x):
            loss = step_loss(w.exp(), gain=x)
            x += 1
            loss.backward()
        state = [torch.ones_like(w)]
        step(state[0])
        """,
    "a binding in a branch that did not run": """
        def attend(memory, tied=False):
            query = w.exp()
            if tied:
                query = memory
            key = memory.type_as(query)
            return torch.mul(query, key).sum()
        state = torch.ones_like(w)
        loss = attend(state)
        state.zero_()
        loss.backward()
        """,
    "a parameter that is given a new tensor": """
        drop = torch.nn.Dropout().eval()
        def gated(h):
            gate = drop(h)
            h = h + w
            return torch.mul(h, gate).sum()
        state = torch.ones_like(w)
        loss = gated(state)
        state.zero_()
        loss.backward()
        """,
    "a Function that writes through a helper": SQUARING.format(outside=TICK, inside=""),
    "a Function that writes in a nested function": SQUARING.format(outside="", inside=TICK),
}


@pytest.mark.parametrize("name", OVERWRITTEN)
def test_each_edit_gives_the_true_gradient(bench, name):
    cells = cells_of(OVERWRITTEN[name])[0]
    report = bench.check(cells)
    fixes = [fix for fix in report.errors[0].fixes if fix.edits and keeps_values(fix)]
    assert fixes
    for fix in fixes:
        edited = applied(cells, report, fix)
        assert_same(run_plain(edited), run_plain(cells, cloning=True), edited)


def test_data_is_not_left_out_of_a_chain_that_reads_its_new_values(bench):
    program = "y = w.sigmoid()\ny.data.clamp_(min=0.6).div_(y.data.sum())\ny.sum().backward()"
    (error,) = bench.check(cells_of(program)[0]).errors
    assert error.fixes
    assert not any("leave `.data` out" in fix.title for fix in error.fixes)


@pytest.mark.parametrize(
    "making",
    [
        "params = [table]\ndef make(): return torch.optim.SGD(params, lr=0.1)",
        "def make():\n    params = [table]\n    return torch.optim.SGD(params, lr=0.1)",
        "params = list(nn.Linear(3, 3).parameters())\nparams += [table]\ntorch.optim.SGD(params)",
    ],
)
def test_a_leaf_that_an_optimizer_gets_through_a_list_keeps_requires_grad(bench, making):
    program = f"table = torch.zeros(3, requires_grad=True)\ntable[0] = w.sum()\n{making}"
    (error,) = bench.check(cells_of(program)[0]).errors
    assert not any("without `requires_grad`" in fix.title for fix in error.fixes)


def test_an_append_of_the_users_own_is_not_said_to_share_the_tensor(bench):
    program = """
        class History:
            def __init__(self): self.rows = []
            def append(self, row): self.rows.append(row.detach().clone())
        def unroll():
            history, h, total = History(), w.clone(), 0
            for _ in range(3):
                total = total + (h * w).sum()
                h += 1
                history.append(h)
            return total, history
        unroll()[0].backward()
        """
    (error,) = bench.check(cells_of(program)[0]).errors
    assert not error.has_choice
    assert not any(label.role == "read" for label in error.labels)


REUSED_CUTS = {
    "started in a branch": """
        for step in range(3):
            if step == 0:
                h = torch.zeros_like(w)
            h = (w + h).tanh().detach()
            h.sum().backward()
        """,
    "made in a branch": """
        for step in range(3):
            if step == 0:
                h = w.tanh().detach()
            else:
                h = (h * w).tanh()
            h.sum().backward()
        """,
    "made by a generator": """
        def batches():
            features = w.tanh().detach()
            for _ in range(3):
                yield features
        for batch in batches():
            batch.square().sum().backward()
        """,
}


@pytest.mark.parametrize("name", REUSED_CUTS)
def test_a_cut_stays_if_later_iterations_would_share_its_graph(bench, name):
    (error,) = bench.check(cells_of(REUSED_CUTS[name])[0]).errors
    assert not any(fix.edits for fix in error.fixes)


CARRYING = """
    cell = nn.GRUCell(3, 3)
    first = nn.Parameter(torch.zeros(3, 3))
    optimizer = torch.optim.SGD([*cell.parameters(), first], lr=0.1)
    state = {start}
    for step in range(6):
        new = cell(x, state)
        loss = new.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        {handing_on}
    """


def carrying(start, *lines):
    return cells_of(CARRYING.format(start=start, handing_on="\n        ".join(lines)))[0]


def edited_programs(bench, cells):
    report = bench.check(cells)
    return [applied(cells, report, fix) for fix in report.errors[0].fixes if fix.edits]


@pytest.mark.parametrize(
    "lines",
    [
        ["state = None if step == 3 else new"],
        ["if step == 3: new = None", "state = new"],
        ["if step > 0: state = new"],
    ],
)
def test_no_edit_detaches_a_state_that_can_be_none(bench, lines):
    for program in edited_programs(bench, carrying("None", *lines)):
        assert run_plain(program, "result = [loss]")[-1].isfinite()


def test_a_first_state_that_is_learned_is_not_detached(bench):
    reset = "if step % 3 == 2: print(f'{loss:.3f}'); state = first"
    programs = edited_programs(bench, carrying("first", "state = new", reset))
    assert programs
    for program in programs:
        assert run_plain(program, "result = [state is first]")[-1]


def test_a_lambda_of_the_constructor_does_not_become_a_property(bench):
    program = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(3, 3))
                self.project = lambda given: torch.tanh(given @ self.weight)
        net = Net()
        hidden = net.project(x)
        hidden.sum().backward()
        hidden.square().mean().backward()
        """
    programs = edited_programs(bench, cells_of(program)[0])
    assert programs
    for edited in programs:
        assert run_plain(edited, "result = [net.weight.grad]")[-1] is not None
