"""Where two readings fit the run, each has its edit. Where one does, nobody is asked."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import inplace_magic
from inplace_magic.capture.saved.values import shared_elements
from inplace_magic.render.diff import chosen_edits
from tests.fixes.bench import PRELUDE, applied, assert_same, cells_of, run_plain

# Each with the change that its author meant, and the other name that the write reaches.
SHARED = {
    "a target that is the prediction": (
        """
        prediction = w.tanh()
        target = prediction.detach()
        target[0] = 1.0
        F.mse_loss(prediction, target).backward()
        """,
        ("prediction.detach()", "prediction.detach().clone()"),
        "prediction",
    ),
    "a layer that divides its caller's input": (
        """
        def unit(t):
            t /= t.norm()
            return t
        h = w.exp()
        scaled = unit(h)
        (scaled.sum() + h.sin().sum()).backward()
        """,
        ("t /= t.norm()", "t = t / t.norm()"),
        "h",
    ),
    "columns that the caller reads again": (
        """
        def centred(points):
            weighted = w * points
            plane = points[:, :2]
            plane -= plane.mean(0)
            return weighted.sum() + (plane.sin() @ v[:2]).sum()
        (centred(x) * x[:, :2].sum()).backward()
        """,
        ("plane -= plane.mean(0)", "plane = plane - plane.mean(0)"),
        "x",
    ),
    "a window that moves over the written part": (
        """
        series, total = torch.arange(9.0) / 9, 0
        for start in range(3):
            guess = w @ series[start : start + 3]
            future = series[start + 3 : start + 6]
            future -= 1
            total = total + (guess - future).square().sum()
        total.backward()
        """,
        ("future -= 1", "future = future - 1"),
        "series",
    ),
    "a branch that opens with an in-place layer": (
        """
        branch = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
        h = w.tanh()
        (h + branch(h)).sum().backward()
        """,
        ("inplace=True", "inplace=False"),
        "h",
    ),
    "a list that holds one tensor": (
        """
        state, path = x.clone(), []
        for t in range(3):
            state += state @ w
            path.append(state)
        torch.stack(path).sum().backward()
        """,
        ("state += state @ w", "state = state + state @ w"),
        "path",
    ),
    "a list that was multiplied": (
        """
        inbox, total = [torch.zeros(3)] * 2, 0
        for k in range(2):
            inbox[k] += v
            total = total + (w @ inbox[k]).sum()
        total.backward()
        """,
        ("inbox[k] += v", "inbox[k] = inbox[k] + v"),
        "inbox[1]",
    ),
    "a metric under no_grad": (
        """
        @torch.no_grad()
        def accuracy(p):
            p.round_()
            return p.mean().item()
        probability = w.sigmoid()
        score = accuracy(probability)
        probability.square().sum().backward()
        """,
        ("p.round_()", "p = p.round()"),
        "probability",
    ),
}


@pytest.mark.parametrize("name", SHARED)
def test_the_first_side_stops_the_sharing_and_the_second_keeps_it(bench, name):
    program, (old, new), reader = SHARED[name]
    cells, _ = cells_of(program)
    report = bench.check(cells)
    (error,) = report.errors
    assert error.has_choice and [fix.keeps_values for fix in error.fixes] == [False, True]
    apart, kept = (applied(cells, report, fix) for fix in error.fixes)
    meant = [cells[0].replace(old, new)]
    assert_same(run_plain(apart), run_plain(meant, cloning=True), apart)
    assert_same(run_plain(kept, cloning=True), run_plain(cells, cloning=True), kept)
    assert not torch.equal(run_plain(apart)[0], run_plain(cells, cloning=True)[0])

    (read,) = [label for label in error.labels if label.role == "read"]
    text = report.sources[read.source].text.split("\n")[read.line - 1]
    assert reader.startswith(text[read.column : read.end_column])
    assert f"also changes `{reader}`, which line {read.line} reads" in " ".join(str(report).split())
    assert not chosen_edits(report)
    assert [*chosen_edits(report, structural=True).values()] == [list(error.fixes[0].edits)]


ONE_READING = {
    "only the writer reads": "h = w.exp()\nk = h\nk += 1\nk.sum().backward()",
    "the other name was read before": """
        h = w.exp()
        (h.sin() + h.mul_(2)).sum().backward()
        """,
    "a procedure": """
        def clip(t):
            low = t.detach().min()
            t.clamp_(max=1 + low)
            print(t.max())
        h = w.exp()
        clip(h)
        h.sum().backward()
        """,
    "a helper whose result is dropped": """
        def double(t):
            t *= 2
            return t
        h = w.exp()
        double(h)
        h.sum().backward()
        """,
    "an alias of a queue": """
        class Bank: pass
        bank = Bank()
        bank.keys = x.clone()
        keys = bank.keys
        loss = (w @ keys).sum()
        keys[0] = 1
        (loss + keys.sum() + bank.keys.sum()).backward()
        """,
    "another column": """
        h = w.exp()
        left, right = h[:, 0], h[:, 1]
        left *= 2
        (left + right).sum().backward()
        """,
    "a buffer that is read through buffers()": """
        def make():
            layer, count = nn.Module(), torch.ones(3)
            layer.register_buffer("count", count)
            return layer.buffers, count
        buffers, count = make()
        loss = (v * count).sum()
        count += 1
        (loss + count.sum()).backward()
        result = list(buffers())
        """,
    "an alias that is asked for its shape": """
        h = v.sigmoid()
        k = h
        h.unsqueeze_(0)
        (h.sum() / k.shape[0]).backward()
        """,
    "a rearranged chunk": """
        def attend(t):
            q, k = t.repeat(1, 2).chunk(2, dim=1)
            q, k = map(lambda part: part.t(), (q, k))
            q *= 0.5
            return q @ k
        attend(w).sum().backward()
        """,
}


@pytest.mark.parametrize("name", ONE_READING)
def test_nobody_is_asked_where_one_reading_fits(bench, name):
    cells, _ = cells_of(ONE_READING[name])
    report = bench.check(cells)
    fix = report.errors[0].fixes[0]
    assert fix.scope == "local"
    if name == "a rearranged chunk":  # PyTorch refuses it, even with saved tensors cloned
        true = run_plain([cells[0].replace("q *= 0.5", "q = q * 0.5")])
    else:
        true = run_plain(cells, cloning=True)
    assert_same(run_plain(applied(cells, report, fix)), true, cells)


@pytest.mark.parametrize(
    "write", ["h.data.mul_(3)", "h.data += h.data + h.data", "h.data[:] = 3 * h.data"]
)
def test_a_write_through_data_is_offered_in_its_differentiable_form(bench, write):
    cells, _ = cells_of(f"h = w.sigmoid()\n{write}\nh.square().sum().backward()")
    report = bench.check(cells)
    (error,) = report.errors
    assert "Autograd does not see this op" in " ".join(error.notes)
    skipping, seen = (run_plain(applied(cells, report, fix)) for fix in error.fixes)
    assert_same(skipping, run_plain(cells, cloning=True), cells)
    assert_same(seen, run_plain(["(3 * w.sigmoid()).square().sum().backward()"]), cells)


def test_data_is_not_left_out_of_an_out_argument_which_autograd_would_refuse(bench):
    cells, _ = cells_of("h = w.sigmoid()\ntorch.mul(x, 3, out=h.data)\n(h * v).sum().backward()")
    (error,) = bench.check(cells).errors
    assert {fix.scope for fix in error.fixes} == {"local"}


def test_one_bug_in_two_lines_is_one_finding(bench):
    cells, _ = cells_of("""
        a, b = x[0].clone(), x[1].clone()
        def gain():
            a.data = a + 1
            b.data = b * 2
            return a.dot(w.mv(b))
        (gain() + gain()).backward()
        """)
    (error,) = bench.check(cells).errors
    assert [label.line for label in error.labels if label.role == "write"] in ([4, 5], [5, 4])


def test_hooks_come_with_no_clone_in_their_own_statement(bench):
    cells, _ = cells_of("""
        h, kept = w * 1, []
        kept.append(h)
        y = h.sin() + torch.cat([h.relu_()])
        kept[0].add_(1)
        y.sum().backward()
        """)
    edits = [edit for fix in bench.check(cells).errors[0].fixes for edit in fix.edits]
    wrapped = [edit.text for edit in edits if "saved_tensors_hooks" in edit.text]
    assert wrapped and not any(".clone()" in text for text in wrapped)


LOOP = """\
cell, first = nn.RNNCell(3, 3), nn.Parameter(torch.ones(3, 3))
net, other = (nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(2))
weights = [*cell.parameters(), first, *net.parameters()]
opt, other_opt = torch.optim.SGD(weights, 0.1), torch.optim.SGD(other.parameters(), 0.1)
def train(loss, optimizer=opt):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
result = [*weights, *other.parameters()]
---
"""
# Lines that start with `-` are as written, with `1` of the first fix, and with `2` of the second.
LOOPS = {
    "a snapshot or a result that follows the weights": """
      - anchor = net(x)
      1 anchor = net(x).detach()
        for k in range(3):
      2     anchor = net(x)
            opt.zero_grad()
            F.mse_loss(net(x + k + 1), anchor).backward()
            opt.step()
        """,
    "a discriminator's gradient is still in the generator": """
        for k in range(3):
            opt.zero_grad()
            other_opt.zero_grad()
            fake = net(x)
      -     other(fake).sum().backward()
      1     other(fake.detach()).sum().backward()
      2     other(fake).sum().backward()
            other_opt.step()
      2     fake = net(x)
            (-other(fake)).sum().backward()
            opt.step()
        """,
    "a learned first state is likelier to be reset": """
      - h = first
      2 h = first
        for k in range(3):
      1     h = first
            for t in range(2):
                h = cell(x, h)
            opt.zero_grad()
            h.sum().backward()
            opt.step()
      2     h = h.detach()
        """,
    "an object has a method that resets its state": """
        class Neuron:
            def __init__(self):
                self.rest()
            def rest(self):
                self.charge = 0.0
            def feed(self, current):
                self.charge = (self.charge + current).tanh()
                return self.charge
        neuron = Neuron()
        for k in range(3):
      2     neuron.rest()
            loss = sum(neuron.feed(net(x)) for t in range(2)).sum()
            opt.zero_grad()
            loss.backward()
            opt.step()
      1     neuron.charge = neuron.charge.detach()
        """,
    "a forward adds into a row of a table": """
        class Table: pass
        table = Table()
        table.rows = x.clone()
        def forward():
      -     row = table.rows[0]
      1     row = table.rows[0].clone()
      2     row = table.rows[0]
            row += first[0].sin()
            return net(row)
        for k in range(3):
            opt.zero_grad()
            forward().sum().backward()
            opt.step()
      2     table.rows = table.rows.detach()
        """,
    "a sample from the critic's loop": """
        for k in range(2):
            for t in range(2):
                seed = x + t
                sample = net(seed)
                train(other(sample.detach()).mean(), other_opt)
            for t in range(2):
      1         sample = net(seed)
                opt.zero_grad()
                other(sample).mean().backward(retain_graph=True)
                net(x).square().mean().backward()
                opt.step()
        """,
    "actions for several agents": """
        agents = [(net, opt), (other, other_opt)]
        actions = []
        for actor, optimizer in agents:
            actions.append(actor(x))
        for actor, optimizer in agents:
      1     actions = [each(x) for each, _ in agents]
            loss = torch.cat(actions).prod(0).sum()
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()
        """,
    "a wrapper has called backward already": """
        def differentiate(loss):
            loss.backward()
        def criterion():
            loss = net(x).square().sum()
            differentiate(loss)
            return loss
        for k in range(2):
            opt.zero_grad()
            loss = criterion()
      -     differentiate(loss)
            opt.step()
        """,
    "one optimizer steps twice": """
        y = net(x)
        y.sum().backward(retain_graph=True)
      - opt.step()
        y.square().sum().backward()
        opt.step()
        """,
    "one helper takes both steps": """
        def both(value_loss, policy_loss):
      -     train(value_loss, other_opt)
            train(policy_loss, opt)
      1     train(value_loss, other_opt)
        both(other(x).square().sum(), other(net(x)).sum())
        """,
    "a data set has a graph": """
        widen = nn.Linear(3, 3)
      - rows = widen(x)
      1 rows = widen(x).detach()
        def fit(data):
            for (row,) in data:
                train(net(row).sum())
        fit(torch.utils.data.TensorDataset(rows))
        """,
    "a cache": """
        class Cached:
            kept = None
            def get(self):
                if self.kept is None:
                    self.kept = net(x)
                return self.kept
        cached = Cached()
        for k in range(3):
            opt.zero_grad()
            cached.get().square().sum().backward()
            opt.step()
      1     cached.kept = None
        """,
}


def form(program, mark):
    lines = [line[6:] for line in program.split("\n")]
    return cells_of(LOOP + "\n".join(line[2:] for line in lines if line[:1] in (" ", mark)))[0]


@pytest.mark.parametrize("name", LOOPS)
def test_each_edit_of_a_loop_trains_what_its_reading_means(bench, name):
    cells = form(LOOPS[name], "-")
    report = bench.check(cells)
    (error,) = report.errors
    assert error.has_choice == ("\n      2 " in LOOPS[name])
    for fix, mark in zip(error.fixes, "12" if error.has_choice else "1", strict=False):
        edited = applied(cells, report, fix)
        assert edited != cells
        assert_same(run_plain(edited)[2:], run_plain(form(LOOPS[name], mark))[2:], edited)


def test_a_repeated_branch_leaves_out_the_pass_that_the_loss_does_not_need(bench):
    cells, _ = cells_of(
        LOOP
        + "if x.ndim:\n    real = other(x)\n    fake = other(net(x))\n"
        + "(real - fake).sum().backward(retain_graph=True)\nother_opt.step()\ntrain(fake.sum())"
    )
    added = "".join(edit.text for edit in bench.check(cells).errors[0].fixes[0].edits)
    assert "fake = other(net(x))" in added and "real" not in added


def test_a_replay_buffer_is_not_called_backpropagation_through_time(bench):
    cells, _ = cells_of(
        LOOP + "kept = x[:0]\nfor k in range(3):\n    kept = torch.cat([kept, net(x)])\n"
        "    train(kept.square().sum())"
    )
    text = " ".join(str(bench.check(cells)).split())
    assert "replay buffer" in text and "through time" not in text


LEAVES = {
    "fast weights": (
        """
        opt = torch.optim.SGD([w], 0.1)
        fast = w
        (slope,) = torch.autograd.grad((x @ fast).square().sum(), fast)
        fast -= 0.1 * slope
        (x @ fast).square().sum().backward()
        """,
        ("fast -= 0.1", "fast = fast - 0.1"),
    ),
    "fast weights in a list": (
        """
        fast = [w, v]
        slopes = torch.autograd.grad((w @ v).square().sum(), fast, create_graph=True)
        for k, slope in enumerate(slopes):
            fast[k] -= 0.1 * slope
        (fast[0] @ fast[1]).sum().backward()
        """,
        ("fast[k] -= 0.1", "fast[k] = fast[k] - 0.1"),
    ),
    "a column of a weight": (
        """
        layers, k = nn.ModuleList([nn.Linear(3, 3)]), 0
        layers[k].weight[:, 1] -= v
        """,
        ("layers[k].weight[:, 1] -= v", "layers[k].weight.data[:, 1] -= v.data"),
    ),
    "rows that are copied into a view": (
        """
        def splice():
            states = x.clone().requires_grad_()
            rows = states.view(-1, 3)
            rows.index_copy_(0, torch.tensor([1]), v[None])
            states = rows.view(3, 3)
            return states
        (splice() @ w).sum().backward()
        """,
        ("rows.index_copy_(", "rows = rows.index_copy("),
    ),
}


@pytest.mark.parametrize("name", LEAVES)
def test_a_leaf_that_is_written_through_another_name_gets_the_edit_that_was_meant(bench, name):
    program, (old, new) = LEAVES[name]
    cells, _ = cells_of(program)
    later = "result = [w, *(layers.parameters() if 'layers' in dir() else ())]"
    report = bench.check(cells)
    edited = applied(cells, report, report.errors[0].fixes[0])
    assert_same(run_plain(edited, later), run_plain([cells[0].replace(old, new)], later), edited)


def test_verification_holds_each_side_to_its_claim_and_shows_the_losses(run_cell):
    run_cell(PRELUDE)
    run_cell("""%%autograd_check --verify
opt = torch.optim.SGD([w], 0.5)
for _ in range(4):
    prediction = w.tanh()
    target = prediction.detach()
    target[0] = 1.0
    opt.zero_grad()
    F.mse_loss(prediction, target).backward()
    opt.step()
""")
    apart, kept = inplace_magic.last_report().errors[0].fixes
    assert (apart.verdict, kept.verdict, kept.keeps_values) == ("verified", "verified", True)
    first, last = re.search(r"loss is (\S+) and then (\S+) over 4", apart.verdict_reason).groups()
    assert 0 < float(last) < float(first)
    assert "match the code as written" in kept.verdict_reason
    assert "The loss is always 0 over 4 backwards" in kept.verdict_reason


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_state_on_a_module_is_detached_in_the_method_that_a_trainer_calls(bench):
    pytest.importorskip("lightning")
    cells, _ = cells_of("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.rnn, self.state = nn.LSTM(3, 3), None
            def training_step(self, batch, index):
                out, self.state = self.rnn(batch, self.state)
                return out.square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        model = Model()
        lightning.Trainer(max_epochs=1, barebones=True).fit(model, iter([x, x, x]))
        """)
    report = bench.check(cells)
    edited = applied(cells, report, report.errors[0].fixes[0])
    assert "self.state = tuple(part.detach() for part in self.state)" in edited[0]
    assert not bench.check(edited).errors


SLICES = st.tuples(*[st.builds(slice, st.integers(0, 3), st.integers(1, 5), st.integers(1, 3))] * 2)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(SLICES, SLICES)
def test_two_views_share_the_elements_that_a_write_to_one_changes_in_the_other(first, second):
    numbers = torch.arange(25).view(5, 5)
    written, other = (set(numbers[index].flatten().tolist()) for index in (first, second))
    if written and other:
        true = "some" if written & other else "none"
        if written <= other:
            true = "same" if written == other else "all"
        assert shared_elements(numbers[first], numbers[second]) == true


def test_a_cell_that_is_run_again_for_its_gradient_gets_its_forward_again(bench):
    again = "w.grad = None\nloss.backward()\nsize = w.grad.norm()\n"
    forward = "loss = F.mse_loss(layer(x @ w), x)"
    checked = (f"%%autograd_check\n{cell}" for cell in (forward, again))
    cells = ["layer = nn.Linear(3, 3)", *checked, again]
    (fix,) = bench.check(cells).errors[0].fixes
    assert [edit.text.split("\n")[0] for edit in fix.edits] == [forward]
