"""Small faulty cells that several browser tests run."""

GATE = """\
%%autograd_check
scores = torch.randn(8, 16, requires_grad=True)
gate = torch.sigmoid(scores)
gate *= 2
gate.sum().backward()"""
# GATE's line, and what its first fix puts there.
OLD_LINE, NEW_LINE = "gate *= 2", "gate = gate * 2"
REPAIRED = GATE.replace(OLD_LINE, NEW_LINE)
TWO_FAULTS = """\
%%autograd_check
layer = torch.nn.Linear(16, 4)
h = torch.relu(layer(torch.randn(8, 16)))
h += 1  # a comment
probs = h.softmax(1)
probs *= 100
unrelated = layer.bias.cos()
(h.mean() + unrelated.sum()).backward()"""
HELPER = "def double(values):\n    values *= 2\n    return values"
CALLS_HELPER = GATE.replace("gate *= 2", "gate = double(gate)")
NET = """\
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        h = super().forward(x).sigmoid()
        h *= 2
        return h"""
# Each run after the first waits for as long as the file `hold` exists.
HOLDS = """\
%%autograd_check
import os, time
runs.append(1)
scores = torch.randn(8, 16, requires_grad=True)
scores.sum().backward()
while len(runs) > 1 and os.path.exists("hold"):
    time.sleep(0.02)
gate = torch.sigmoid(scores)
gate *= 2
gate.sum().backward()"""
TRAIN = "%%autograd_check\nmodel(x).sum().backward()"
