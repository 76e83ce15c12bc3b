"""Writes that PyTorch refuses. They have no reference, so each program has a repaired twin."""

import pytest

from tests.fixes.bench import assert_same, cells_of, run_plain

# Each program, with the pieces of text that its twin replaces.
REPAIRABLE = {
    "descent over four leaves": (
        """
        a, b = (torch.ones(3, requires_grad=True) for _ in range(2))
        for _ in range(2):
            (w * v * a * b).sum().backward()
            w -= 0.1 * w.grad  # the weights
            w.grad.zero_()
            v -= 0.1 * v.grad
            a.sub_(a.grad, alpha=0.1)
            b -= 0.1 * b.grad
        result = [w, v, a, b]
        """,
        {"w -=": "w.data -=", "v -=": "v.data -=", "a.sub_": "a.data.sub_", "b -=": "b.data -="},
    ),
    "descent with autograd.grad": (
        """
        for _ in range(2):
            gw, gv = torch.autograd.grad((w * v).square().sum(), (w, v))
            w -= 0.1 * gw
            v -= 0.1 * gv
        result = [w, v]
        """,
        {"w -=": "w.data -=", "v -=": "v.data -="},
    ),
    "projection in a helper": (
        """
        def project(t):
            t.clamp_(-0.1, 0.1)
        for _ in range(2):
            w.square().sum().backward()
            project(w)
        result = [w]
        """,
        {"t.clamp_": "t.data.clamp_"},
    ),
    "starting value": (
        """
        u = torch.randn(3, requires_grad=True)
        u *= 0.01
        u.exp().sum().backward()
        with torch.no_grad():
            u -= u.grad
        result = [u]
        """,
        {"u *=": "u.data *="},
    ),
    "averaged weights": (
        """
        fast, slow = nn.Linear(3, 3), nn.Linear(3, 3)
        for old, new in zip(slow.parameters(), fast.parameters()):
            old.mul_(0.9).add_(new, alpha=0.1)
        result = list(slow.parameters())
        """,
        {"old.mul_": "old.data.mul_"},
    ),
    "sum that starts from a leaf": (
        """
        total = v
        for row in w:
            total += row.square()
        total.square().sum().backward()
        ===
        result = [v]
        """,
        {"total = v": "total = v.clone()"},
    ),
    "learned start state": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.start = nn.Parameter(torch.ones(3))
            def forward(self, rows):
                state = self.start.expand(3, 3)
                state += rows
                return state.square()
        net = Net()
        net(x).sum().backward()
        result = [net.start, net.start.grad]
        """,
        {"state += rows": "state = state + rows"},
    ),
    "scaled input": (
        """
        def prepare(t):
            t /= 255
            return t
        prepare(w).square().sum().backward()
        ===
        result = [w]
        """,
        {"t /= 255": "t = t / 255"},
    ),
    "blank accumulator": (
        """
        loss = torch.zeros(1, requires_grad=True)
        for row in w:
            loss += row.square().sum()
        loss.backward()
        """,
        {", requires_grad=True": ""},
    ),
    "one part of a chunk": (
        """
        def attend(t):
            q, k, u = (t * 1).chunk(3)
            q *= 0.5
            return (q * k * u).sum()
        attend(w).backward()
        """,
        {"q *= 0.5": "q = q * 0.5"},
    ),
    "four gates": (
        """
        def cell(t):
            gates = t.repeat(4, 1)
            i, f, g, o = gates.chunk(4)
            i.sigmoid_()
            f.sigmoid_()
            g.tanh_()
            o.sigmoid_()
            return (i * g + f * o).sum()
        cell(w).backward()
        """,
        {"gates.chunk(4)": "[part.clone() for part in gates.chunk(4)]"},
    ),
    "split whose whole is read later": (
        """
        h = w * 1
        a, b = h.split([2, 1], dim=1)
        a += 1
        h.square().sum().backward()
        """,
        {"a += 1": "h[:, :2] += 1"},
    ),
    "loop over chunks": (
        """
        h = w * 1
        for part in torch.chunk(h, 3, dim=1):
            part *= 2
        h.square().sum().backward()
        """,
        {"part *= 2": "h = w * 2"},
    ),
    "loop over an uneven split": (
        """
        h = w * 1
        for n, part in enumerate(h.split(2)):
            part *= n + 2
        h.square().sum().backward()
        """,
        {"h.split(2)": "[h[:2], h[2:]]"},
    ),
    "unbound columns": (
        """
        h = w * 1
        a, b, c = h.unbind(-1)
        b *= 3
        h.square().sum().backward()
        """,
        {"b *= 3": "h[:, 1] *= 3"},
    ),
    "expanded tensor": (
        """
        grid = torch.ones(3).expand(3, 3)
        grid += x
        (w * grid).sum().backward()
        """,
        {"grid += x": "grid = grid + x"},
    ),
    "function that returns its input": (
        """
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, t):
                return t.view_as(t)
            @staticmethod
            def backward(ctx, g):
                return -g
        h = w * 2
        r = Reverse.apply(h)
        r += 1
        (r * h).sum().backward()
        """,
        {"r += 1": "r = r + 1"},
    ),
    "hooks on every activation": (
        """
        net = nn.Sequential(
            nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3), nn.ReLU(inplace=True),
            nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3), nn.ReLU(inplace=True),
        )
        result = []
        for layer in net[::2]:
            layer.register_forward_hook(lambda m, i, o: result.append(o))
            layer.register_full_backward_hook(lambda m, i, o: None)
        net(w).sum().backward()
        """,
        {"inplace=True": ""},
    ),
    "out argument with gradients": (
        """
        table = torch.zeros(2, 3, 3)
        torch.mul(w, 2, out=table[0])
        table.square().sum().backward()
        """,
        {"torch.mul(w, 2, out=table[0])": "table[0] = w * 2"},
    ),
    "inference tensor scaled by columns": (
        """
        with torch.inference_mode():
            boxes = x * 2
        boxes[:, [0, 2]] *= 640
        result = [boxes]
        """,
        {"torch.inference_mode": "torch.no_grad"},
    ),
    "clipping in a one-line loop": (
        """
        (w * v).sum().backward()
        for p in (w, v): p.clamp_(-0.2, 0.2)
        result = [w, v]
        """,
        {"p.clamp_": "p.data.clamp_"},
    ),
    "leaf that enters a sequence": (
        """
        net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
        net(w).sum().backward()
        """,
        {"inplace=True": ""},
    ),
    "features spliced into a leaf": (
        """
        def embed():
            return x.exp().requires_grad_()
        def score():
            rows = embed()
            rows[1] = v * 2
            return rows.cumsum(0).square().sum()
        score().backward()
        """,
        {".requires_grad_()": ""},
    ),
    "image scaled on every pass": (
        """
        def features(t):
            return torch.sin(t.mul_(2).sub_(1))
        optimizer = torch.optim.SGD([w], lr=0.1)
        for _ in range(2):
            features(w).sum().backward()
            optimizer.step()
        """,
        {"t.mul_": "t.mul"},
    ),
    "sums unpacked from one tensor": (
        """
        def spread(t):
            low, high = torch.zeros(2)
            for row in t:
                low += row.min()
                high += row.max()
            return high - low
        spread(w).backward()
        """,
        {"torch.zeros(2)": "0, 0"},
    ),
    "bias set through a view in a constructor": (
        """
        class Head(nn.Linear):
            def __init__(self):
                super().__init__(3, 4)
                halves = self.bias.view(2, 2)
                halves[0] += 3
        head = Head()
        head(w).square().sum().backward()
        result = [head.bias, head.bias.grad]
        """,
        {"self.bias.view": "self.bias.data.view"},
    ),
    "in-place layer at the start of a checkpoint": (
        """
        tail = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
        checkpoint(tail, w * 2, use_reentrant=True).square().sum().backward()
        """,
        {"inplace=True": "inplace=False"},
    ),
    "in-place layer where checkpoint_sequential cuts": (
        """
        from torch.utils.checkpoint import checkpoint_sequential
        net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3))
        checkpoint_sequential(net, 3, w * 2, use_reentrant=True).square().sum().backward()
        """,
        {"inplace=True": "inplace=False"},
    ),
    "leaf that a hook has made": (
        """
        table = nn.Embedding(3, 3).requires_grad_(False)
        table.register_forward_hook(lambda module, given, output: output.requires_grad_())
        class Embed(nn.Module):
            def forward(self, ids):
                rows = table(ids)
                rows += w
                return rows
        Embed()(torch.arange(3)).square().sum().backward()
        """,
        {"rows += w": "rows = rows + w"},
    ),
    "overlapping shift": (
        """
        h = v * 1
        h[1:] += h[:-1]
        h.square().sum().backward()
        """,
        {"h[:-1]": "h[:-1].clone()"},
    ),
}

# More than one reading fits, and they learn different things.
AMBIGUOUS = {
    "masked leaf": """
        w[0] = 0
        w.exp().sum().backward()
        """,
    "weight masked in forward": """
        class Layer(nn.Linear):
            def forward(self, t):
                self.weight *= x > 0
                return super().forward(t)
        Layer(3, 3)(x).sum().backward()
        """,
    "parameter scaled in a plain function": """
        layer = nn.Linear(3, 3)
        def predict(t):
            layer.weight.mul_(2)
            return t @ layer.weight
        predict(x).sum().backward()
        """,
    "differentiated update": """
        (g,) = torch.autograd.grad(w.exp().sum(), w, create_graph=True)
        w -= 0.1 * g
        w.exp().sum().backward()
        """,
    "helper whose result is ignored": """
        def scale(t):
            t *= 2
            return t
        scale(w)
        w.exp().sum().backward()
        """,
    "table that is also trained": """
        table = torch.zeros(3, requires_grad=True)
        table[0] = v.sum()
        table.exp().sum().backward()
        print(table.grad)
        """,
    "whole written after the split": """
        h = w * 1
        a, b, c = h.unbind()
        h += 1
        (a * b).sum().backward()
        """,
    "uneven chunks whose whole is read": """
        h = w.flatten() * 1
        a, b, c = h.chunk(4)
        a *= 2
        h.sum().backward()
        """,
}


@pytest.mark.parametrize("name", REPAIRABLE)
def test_each_edit_gives_the_twins_result(bench, name):
    twin, replacements = REPAIRABLE[name]
    cells, later = cells_of(twin)
    for old, new in replacements.items():
        twin = twin.replace(old, new)
    true = run_plain(*cells_of(twin))
    repaired = bench.repaired(cells)
    assert repaired
    assert_same(run_plain(repaired[0], later), true, repaired[0])
    for each in repaired[1:]:
        if not bench.check(each).errors:
            assert_same(run_plain(each, later), true, each)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_no_edit_where_the_author_has_to_decide(bench, name):
    (error,) = bench.check(cells_of(AMBIGUOUS[name])[0]).errors
    assert not any(fix.edits for fix in error.fixes)
    assert error.fixes or error.advice
