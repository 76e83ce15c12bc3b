"""Large models with a planted fault: for each, a cell that builds it and one that fails."""

GPT2 = """\
import torch
from transformers import GPT2Config, GPT2LMHeadModel

config = GPT2Config(n_layer=12, n_embd=96, vocab_size=512, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
tokens = torch.randint(512, (2, 32))


def damp(module, inputs, output):
    hidden = inputs[0]
    hidden *= 0.5


hook = model.transformer.h[6].mlp.c_fc.register_forward_hook(damp)"""

RESNET = """\
import torch
from transformers import ResNetConfig, ResNetForImageClassification

model = ResNetForImageClassification(ResNetConfig(num_labels=10))  # the default is ResNet-50
images, labels = torch.randn(2, 3, 64, 64), torch.tensor([3, 7])


def damp(module, inputs, features):
    features *= 0.5


hook = model.resnet.encoder.stages[2].layers[3].layer[1].register_forward_hook(damp)"""

RNN = """\
import torch

embed, recur = torch.nn.Linear(8, 16), torch.nn.Linear(16, 16)"""


def rnn(steps):
    """Four ops a step."""
    cell = f"""\
%%autograd_check
h = torch.zeros(4, 16)
for step, x in enumerate(torch.randn({steps}, 4, 8)):
    h = torch.tanh(embed(x) + recur(h))
    if step == {steps // 2}:
        h *= 0.5
loss = h.square().mean()
loss.backward()"""
    return RNN, cell


MODELS = {
    "GPT-2": (GPT2, "%%autograd_check\nloss = model(tokens, labels=tokens).loss\nloss.backward()"),
    "ResNet-50": (
        RESNET,
        "%%autograd_check\nloss = model(images, labels=labels).loss\nloss.backward()",
    ),
    "RNN": rnn(1000),
}

# Both networks call their layers `a` and `b`, and the discriminator steps too early.
GAN = (
    """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.a, self.b = nn.Linear(inputs, 32), nn.Linear(32, outputs)

    def forward(self, x):
        return self.b(torch.relu(self.a(x)))


gen, disc = Net(8, 2), Net(2, 1)
opt_g, opt_d = torch.optim.Adam(gen.parameters()), torch.optim.Adam(disc.parameters())
bce, ones, zeros = nn.BCEWithLogitsLoss(), torch.ones(64, 1), torch.zeros(64, 1)""",
    """\
%%autograd_check
for real in torch.randn(3, 64, 2):
    fake = gen(torch.randn(64, 8))
    d_fake = disc(fake)
    d_loss = bce(disc(real), ones) + bce(d_fake, zeros)
    g_loss = bce(d_fake, ones)
    opt_d.zero_grad()
    d_loss.backward(retain_graph=True)
    opt_d.step()
    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()""",
)
