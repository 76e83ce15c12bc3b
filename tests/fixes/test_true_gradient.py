"""Every edit offered must give what the program gives when each saved tensor is cloned."""

import pytest

from tests.fixes.bench import assert_same, cells_of, run_plain

# Each program, with a piece of text that its best fix must put in.
REPAIRABLE = {
    "operator needs brackets": (
        "h = h / (h.sum() + 5)  # rescale",
        """
        h = w.exp()
        h /= h.sum() + 5  # rescale
        h.square().sum().backward()
        """,
    ),
    "subtraction of a difference": (
        "h = h - (x - v)",
        """
        h = w.exp()
        h -= x - v
        h.square().sum().backward()
        """,
    ),
    "value over several lines": (
        "h = h * (  # why\n    x + 1\n)",
        """
        h = w.exp()
        h *= (  # why
            x + 1
        )
        h.sum().backward()
        """,
    ),
    "wide characters before the write": (
        "名 = 'é'; é = é * 2",
        """
        é = w.exp()
        名 = 'é'; é *= 2
        é.sum().backward()
        """,
    ),
    "chain of methods": (
        "h = h.mul(2).add_(1)",
        """
        h = w.tanh()
        h.mul_(2).add_(1)
        h.square().sum().backward()
        """,
    ),
    "write to a temporary": (
        "w.sigmoid().mul(2)",
        "w.sigmoid().mul_(2).sum().backward()",
    ),
    "out argument": (
        "buffer = torch.add(x, i)",
        """
        buffer, loss = torch.empty(3, 3), 0
        for i in range(3):
            torch.add(x, i, out=buffer)
            loss = loss + (w * buffer).sum()
        loss.backward()
        """,
    ),
    "masked assignment": (
        "h = h.masked_fill(x > 0, 0.5)",
        """
        h = w.exp()
        h[x > 0] = 0.5
        h.square().sum().backward()
        """,
    ),
    "mask of rows does not broadcast as masked_fill does": (
        "w.exp().clone()",
        """
        h = w.exp()
        h[torch.tensor([True, False, False])] = 0.5
        h.square().sum().backward()
        """,
    ),
    "wider operand keeps the dtype": (
        "w.exp().clone()",
        """
        h = w.exp()
        h *= x.double()
        h.sum().backward()
        result = [h]
        """,
    ),
    "comparison keeps the dtype": (
        "m.clone()",
        """
        m = x.clone()
        y = w * m
        m.gt_(0)
        y.sum().backward()
        result = [m]
        """,
    ),
    "alias is read later": (
        "w.exp().clone()",
        """
        h = w.exp()
        kept = h
        h *= 2
        (h + kept).sum().backward()
        """,
    ),
    "alias is read only by a later cell": (
        "w.exp().clone()",
        """
        h = w.exp()
        row = h[0]
        h *= 2
        h.sum().backward()
        ===
        result = [row]
        """,
    ),
    "alias in a closure": (
        "w.exp().clone()",
        """
        def remember(t):
            return lambda: t
        def run():
            h = w.exp()
            recall = remember(h)
            h *= 2
            return (h + recall()).sum()
        run().backward()
        """,
    ),
    "alias in a private attribute": (
        "w.exp().clone()",
        """
        class Probe(nn.Module):
            def forward(self, t):
                self._seen = t
                return t.sum()
        probe = Probe()
        h = w.exp()
        probe(h)
        h *= 2
        (h + probe._seen).sum().backward()
        """,
    ),
    "alias far down a list": (
        "w.exp().clone()",
        """
        log = [0] * 200
        def note(t):
            log.append(t)
        h = w.exp()
        note(h)
        h *= 2
        (h + log[-1]).sum().backward()
        """,
    ),
    "alias made on a late pass only": (
        "h.clone()",
        """
        h, loss = torch.ones(3, 3), 0
        for i in range(8):
            loss = loss + (w * h).sum()
            if i == 5:
                kept = h
            h += 1
        (loss * kept.sum()).backward()
        """,
    ),
    "helper writes for its caller": (
        "w.exp().clone()",
        """
        def double(t):
            t *= 2
        h = w.exp()
        double(h)
        h.square().sum().backward()
        """,
    ),
    "write under no_grad": (
        "w.exp().clone()",
        """
        h = w.exp()
        with torch.no_grad():
            h += 1
        h.square().sum().backward()
        """,
    ),
    "write to a global from a function": (
        "state.clone()",
        """
        state = torch.ones(3, 3)
        def advance():
            state.mul_(2)
            return (w * state).sum()
        (advance() + advance()).backward()
        result = [state]
        """,
    ),
    "state that is returned and collected": (
        "self.state.clone()",
        """
        class Cell(nn.Module):
            def forward(self):
                self.state += (w * self.state).sum() / 10
                return self.state
        cell = Cell()
        cell.state = torch.ones(3, 3)
        torch.stack([cell() for _ in range(3)]).square().sum().backward()
        """,
    ),
    "attribute shared by two objects": (
        "a.memory.clone()",
        """
        a, b = nn.Module(), nn.Module()
        a.memory = b.memory = torch.ones(3, 3)
        y = w * a.memory
        a.memory += 1
        (y * b.memory).sum().backward()
        """,
    ),
    "item of a list that is filled from its neighbour": (
        "maps[i] = maps[i] + maps[i + 1]",
        """
        def merged(t):
            maps = [(t * scale).relu() for scale in (1, 2, 3)]
            for i in (1, 0):
                maps[i] += maps[i + 1]
            return maps[0]
        merged(w).square().sum().backward()
        """,
    ),
    "statement that no other edit suits": (
        "with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):",
        """
        layer = nn.TransformerEncoderLayer(3, 1, 4)
        layer.dropout.inplace = True
        out = layer(w)
        (out * x).sum().backward()
        """,
    ),
    "item of a list": (
        "",
        """
        states, loss = [torch.ones(3), torch.ones(3)], 0
        for _ in range(3):
            for i in range(2):
                states[i] += v
                loss = loss + states[i].square().sum()
        loss.backward()
        """,
    ),
    "residual after an in-place relu": (
        "out = out + t",
        """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear, self.relu = nn.Linear(3, 3), nn.ReLU(inplace=True)
            def forward(self, t):
                out = self.linear(t)
                out = self.relu(out)
                out += t
                return out
        net = nn.Sequential(Block(), Block())
        ---
        net(w * 2).square().sum().backward()
        """,
    ),
    "flag in a sequence": (
        "nn.Sigmoid(), nn.ReLU(inplace=False)",
        """
        net = nn.Sequential(
            nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Sigmoid(), nn.ReLU(inplace=True)
        )
        ---
        net(w).sum().backward()
        """,
    ),
    "flag of a dropout, given by position": (
        "nn.Dropout(0.5, False)",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.relu, self.other = nn.ReLU(True), nn.ReLU(True)
                self.drop = nn.Dropout(0.5, True)
            def forward(self, t):
                t = self.relu(t * 2)
                return self.drop(t)
        ---
        Net()(w).sum().backward()
        """,
    ),
    "layers gathered in a list": (
        "net[2].inplace = False",
        """
        layers = [nn.Linear(3, 3), nn.Tanh()]
        layers.append(nn.LeakyReLU(inplace=True))
        net = nn.Sequential(*layers)
        ---
        net(w).sum().backward()
        """,
    ),
    "shortcut relies on the flag": (
        "w.tanh().clone()",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.relu = nn.ReLU(inplace=True)
            def forward(self, t):
                return self.relu(t) * 2 + t
        Net()(w.tanh()).sum().backward()
        """,
    ),
    "another call relies on the flag": (
        "",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.relu = nn.ReLU(inplace=True)
            def forward(self, t):
                a = t * 2
                self.relu(a)
                b = t.tanh()
                return a + self.relu(b)
        Net()(w).sum().backward()
        """,
    ),
    "sequence that starts by writing to its input": (
        "w.tanh().clone()",
        """
        branch = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
        h = w.tanh()
        (branch(h) + h).sum().backward()
        """,
    ),
    "functional flag as a statement": (
        "h = F.relu(h)",
        """
        h = w.tanh()
        F.relu(h, inplace=True)
        h.sum().backward()
        """,
    ),
    "five faults in one backward": (
        "e = e + 1",
        """
        a = w.exp()
        a += 1
        b = a.tanh()
        b += 1
        c = b.sigmoid()
        c += 1
        d = c.sqrt()
        d += 1
        e = d.exp()
        e += 1
        e.sum().backward()
        """,
    ),
    "both operands are written to": (
        "a.clone() * b.clone()",
        """
        a, b = w + 1, w - 1
        y = a * b
        a[0] = 0
        b[1] = 0
        (y + a + b).sum().backward()
        """,
    ),
    "saved index": (
        "",
        """
        index, loss = torch.zeros(2, dtype=torch.long), 0
        for i in range(3):
            index[0] = i
            loss = loss + w[index].square().sum()
        loss.backward()
        """,
    ),
    "saved mask": (
        "",
        """
        mask, loss = torch.zeros(3, 3, dtype=torch.bool), 0
        for i in range(3):
            mask[i] = True
            loss = loss + w.masked_fill(mask, 0).square().sum()
        loss.backward()
        """,
    ),
    "columns computed from each other": (
        "",
        """
        box = w * 1
        box[:, 0] = box[:, 0] * box[:, 1]
        box[:, 1] = box[:, 1] / box[:, 2]
        box[:, 2] = box[:, 2] ** 2
        box.sum().backward()
        """,
    ),
    "indices of a pair": (
        "where = where.clone()",
        """
        best, where = w.min(1)
        where[0] = 2
        (best * where).sum().backward()
        """,
    ),
    "state of a recurrent cell": (
        "",
        """
        cell = nn.LSTMCell(3, 3)
        h, c = w * 1, w * 2
        for t in range(3):
            h[:], c[:] = cell(x, (h, c))
        (h + c).sum().backward()
        """,
    ),
    "statistics of batch_norm stay the buffers": (
        "",
        """
        mean, var, h = torch.zeros(3), torch.ones(3), w * 2
        y = F.batch_norm(h, mean, var, training=True)
        h[0] = 0
        (y * x + h).sum().backward()
        result = [mean, var]
        """,
    ),
    "weight normalised in each forward": (
        "self.weight.clone()",
        """
        class Layer(nn.Linear):
            def forward(self, t):
                with torch.no_grad():
                    self.weight /= self.weight.norm() + 1
                return F.linear(t, self.weight)
        layer = Layer(3, 3)
        layer(layer(w)).sum().backward()
        result = [layer.weight, layer.weight.grad]
        """,
    ),
    "write through data": (
        "w.sigmoid().clone()",
        """
        h = w.sigmoid()
        h.data.mul_(2)
        h.square().sum().backward()
        """,
    ),
    "write through numpy": (
        "w.sigmoid().clone()",
        """
        h = w.sigmoid()
        picture = h.detach().numpy()
        picture *= 255
        h.square().sum().backward()
        """,
    ),
    "numpy buffer behind a helper": (
        "t.clone()",
        """
        def score(t):
            return (w * t).square().sum()
        reading, loss = np.zeros(3, dtype=np.float32), 0
        for i in range(3):
            reading[:] = i
            loss = loss + score(torch.from_numpy(reading))
        loss.backward()
        """,
    ),
    "input of a checkpoint": (
        "",
        """
        h = w * 2
        y = checkpoint(torch.sin, h, use_reentrant=False)
        h += y
        h.square().sum().backward()
        """,
    ),
    "retained gradient follows the write": (
        "w.exp().clone()",
        """
        h = w.exp()
        h.retain_grad()
        h *= 2
        h.square().sum().backward()
        result = [h.grad]
        """,
    ),
    "forward hook that steers": (
        "    output = output + v\n    return output",
        """
        net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        def steer(module, inputs, output):
            output += v
        net[1].register_forward_hook(steer)
        ---
        net(w).square().sum().backward()
        """,
    ),
    "bounds given by keyword": (
        "h = h.clamp(min=low, max=1 - low)",
        """
        low = 0.3
        h = w.sigmoid()
        h.clamp_(min=low, max=1 - low)
        h.square().sum().backward()
        """,
    ),
    "bound of a wider dtype given by keyword": (
        "clone()",
        """
        low = torch.full((3,), 0.3, dtype=torch.float64)
        h = w.sigmoid()
        h.clamp_(min=low)
        h.square().sum().backward()
        """,
    ),
    "sum that starts beside an empty list": (
        "total = total + w[step]",
        """
        def run():
            total, terms = torch.zeros(3), []
            for step in range(3):
                terms.append(total * v)
                total += w[step]
            return sum(terms)
        run().sum().backward()
        """,
    ),
    "in-place layer after an in-place layer": (
        "nn.Dropout(0.5, inplace=False)",
        """
        net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Dropout(0.5, inplace=True))
        net(w).square().sum().backward()
        """,
    ),
    "one-line body": (
        "",
        """
        h = w * 1
        y = h.sin()
        if y.sum() < 100: h[0] = 1
        (y + h).sum().backward()
        """,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPAIRABLE)
def test_each_edit_gives_the_true_values_and_gradient(bench, name):
    wanted, program = REPAIRABLE[name]
    cells, later = cells_of(program)
    true = run_plain(cells, later, cloning=True)
    repaired = bench.repaired(cells)
    assert repaired
    for each in repaired:
        assert_same(run_plain(each, later), true, each)
    assert wanted in "".join(repaired[0])
