"""Programs whose obvious edit is wrong. Each must get another one, which is right."""

import pytest

from tests.fixes.bench import assert_same, cells_of, run_plain

TRAPS = {
    "operand to the right writes first": """
        def bump(t):
            t += 1
            return w
        m = x.clone()
        y = m * bump(m)
        m[0] = 0
        y.sum().backward()
        """,
    "function writes to its argument": """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t, peak):
                peak.add_(1)
                ctx.save_for_backward(peak)
                return t * peak
            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0], None
        peak = torch.ones(())
        (Scale.apply(w, peak) + Scale.apply(w, peak)).sum().backward()
        result = [peak]
        """,
    "in-place saver whose input is read later": """
        a = w * 2
        b = F.relu(a, inplace=True)
        b += 1
        (a * x + b).sum().backward()
        """,
    "second caller relies on the write": """
        def shift(t):
            t += 1
            return t
        def run():
            offset = torch.zeros(3)
            shift(offset)
            return shift((w * 2).relu_()) * offset
        run().sum().backward()
        """,
    "layer that hands on its input on other passes": """
        def block(layer, t):
            out = layer(t)
            out += 1
            return out * t
        (block(nn.Tanh(), w * 1) + block(nn.Identity(), w * 1)).sum().backward()
        """,
    "sequence writes to the operand before saving it": """
        branch = nn.Sequential(nn.Dropout(0.5, inplace=True), nn.Linear(3, 3))
        h = w * 2
        y = branch(h)
        h[0] = 0
        (y + h).sum().backward()
        result = [branch[1].weight.grad]
        """,
    "operand waits on the stack": """
        def bump(t):
            t += 1
            return t
        def run():
            h = (w * 2).relu_()
            return h + bump(h)
        run().sum().backward()
        """,
    "loop variable stands for a list item": """
        parts = [(w * i).relu_() for i in range(2)]
        for part in parts:
            part += 1
            part.sum()
        sum(parts).square().sum().backward()
        """,
    "generator hands the tensor out": """
        def steps():
            h = (w * 2).relu_()
            yield h
            h += 1
            yield h
        torch.stack(list(steps())).square().sum().backward()
        """,
    "holder in a class attribute": """
        class Log:
            pass
        def note(t):
            Log.last = t
        h = w.exp()
        note(h)
        h *= 2
        (h + Log.last).sum().backward()
        """,
    "holder in a keyword default": """
        def note(t=None, *, seen=[]):
            seen.append(t)
            return seen[0]
        h = w.exp()
        note(h)
        h *= 2
        (h + note()).sum().backward()
        """,
    "holder in a branch that a later step takes": """
        kept = []
        def step(number):
            h = w.exp()
            if number == 2:
                kept.append(h)
            h *= 2
            h.sum().backward()
        for number in range(3):
            step(number)
        result = kept
        """,
    "dropout that hands on its input in eval mode": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.drop = nn.Dropout(0.5)
            def forward(self, t):
                a = t * 2
                h = self.drop(a)
                y = h.sin()
                h += 1
                return y + a + h
        net = Net()
        net(w).sum().backward()
        result = [net.eval()(x)]
        """,
    "operand that is None on a later pass": """
        def score(t, weight):
            return F.cross_entropy(t, torch.arange(3), weight)
        weight = torch.ones(3)
        loss = score(w, weight)
        weight[0] = 2
        loss.backward()
        result = [score(x, None), weight]
        """,
    "operand that is a number on a later pass": """
        def scaled(t, by):
            return t * by
        gain = torch.ones(3)
        loss = scaled(w, gain).sum()
        gain[0] = 2
        loss.backward()
        result = [scaled(x, 0.5), gain]
        """,
    "result that is a tuple": """
        def both(t):
            return t.max(0)
        best, where = both(w)
        where[0] = 1
        (best * where).sum().backward()
        """,
    "item of a tuple": """
        pair = (w.exp(), w * 1)
        pair[0].mul_(2)
        (pair[0] + pair[1]).sum().backward()
        """,
    "field of a frozen dataclass": """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class State:
            gate: torch.Tensor
        state = State(w.exp())
        state.gate.mul_(2)
        state.gate.sum().backward()
        """,
    "owner that is a named tuple on a later pass": """
        import collections, types
        def run(make):
            pair = make(gate=w.exp())
            pair.gate.mul_(2)
            pair.gate.sum().backward()
        run(types.SimpleNamespace)
        run(collections.namedtuple("Pair", "gate"))
        """,
    "operand that a later caller gives a wider dtype": """
        def shifted(offset):
            h = w.exp()
            h += offset
            return h
        shifted(x).sum().backward()
        result = [shifted(x.double())]
        """,
    "strides that a view relies on": """
        h = w.t().exp()
        h.masked_fill_(x > 0, 0.5)
        h.t().view(9).square().sum().backward()
        """,
    "helper that is also mapped over a list": """
        def shift(t):
            t += 1
            return t
        shift(w.exp()).sum().backward()
        rows = [x * 1, x * 2]
        list(map(shift, rows))
        result = rows
        """,
    "subclass relies on the flag": """
        class Base(nn.Module):
            def __init__(self):
                super().__init__()
                self.relu = nn.ReLU(inplace=True)
            def forward(self, t):
                h = t.tanh()
                return self.relu(h)
        class Derived(Base):
            def forward(self, t):
                h = t * 2
                self.relu(h)
                return h
        Base()(w).sum().backward()
        result = [Derived()(x)]
        """,
    "second model is built with an Identity": """
        class Block(nn.Module):
            def __init__(self, squash):
                super().__init__()
                self.act = nn.Tanh() if squash else nn.Identity()
            def forward(self, t):
                a = t * 2
                h = self.act(a)
                h += 1
                return h + a
        Block(True)(w).sum().backward()
        result = [Block(False)(x)]
        """,
    "a layer's argument has the name of the model's input": """
        class Scale(nn.Module):
            def forward(self, x):
                x *= 2
                return x
        nn.Sequential(nn.Linear(3, 3), nn.ReLU(), Scale())(x).mv(v).sum().backward()
        """,
    "a later layer saves a variable with the name of the model's input": """
        class Residual(nn.Linear):
            def forward(self, x):
                x += super().forward(x)
                return x
        class Twice(nn.Module):
            def forward(self, x):
                return x.mul_(2)
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), Twice(), Residual(3, 3))
        model(x).mv(v).sum().backward()
        """,
    "two tensors of one statement are spoiled silently": """
        a, b = x[0].clone(), x[1].clone()
        def gain():
            a.data.add_(1)
            b.data.mul_(2)
            return a.dot(w.mv(b))
        (gain() + gain()).backward()
        """,
}


@pytest.mark.parametrize("name", TRAPS)
def test_there_is_an_edit_and_none_runs_with_another_result(bench, name):
    cells, later = cells_of(TRAPS[name])
    true = run_plain(cells, later, cloning=True)
    repaired = bench.repaired(cells)
    assert repaired
    for each in repaired:
        assert_same(run_plain(each, later), true, each)


def test_an_operand_is_known_after_a_conversion_that_made_no_copy(bench):
    cells, _ = cells_of("""
        def mix(a, b):
            a = a.type_as(b)
            return torch.mm(a, b)
        y = mix(x, w)
        x[0] = 1
        y.sum().backward()
        """)
    edits = [edit.text for fix in bench.check(cells).errors[0].fixes for edit in fix.edits]
    assert "    return torch.mm(a.clone(), b)" in edits


def test_no_operand_is_cloned_for_a_tensor_that_a_function_has_computed_and_saved(bench):
    cells, _ = cells_of("""
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                ctx.save_for_backward(2 * t)
                return t * t
            @staticmethod
            def backward(ctx, g):
                (slope,) = ctx.saved_tensors
                slope *= g
                return slope
        loss = Square.apply(w).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        """)
    fixes = bench.check(cells).errors[0].fixes
    assert [edit.text.strip() for fix in fixes for edit in fix.edits] == ["slope = slope * g"]
