"""Whole Adam training steps, from tiny ops to a pretrained model."""

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.feed, self.loop = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, sequence):
        state = torch.zeros_like(sequence[0])
        for frame in sequence:
            state = torch.tanh(self.feed(frame) + self.loop(state))
        return state


class RecurrentWithBuffer(Recurrent):
    """Writes in every iteration to a buffer that has a live view."""

    def forward(self, sequence):
        state = torch.zeros_like(sequence[0])
        outputs = torch.zeros_like(sequence)
        for frame, step in zip(sequence, range(len(sequence)), strict=True):
            state = torch.tanh(self.feed(frame) + self.loop(state))
            first = outputs[0]
            outputs[step] = state
        return outputs + first


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, maps):
        out = self.body(maps)
        out += maps
        return out.relu_()


def trainer(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()

    return step


def regression(model, *shape):
    batch = torch.randn(shape)
    return trainer(model, lambda model: model(batch).square().mean())


def resnet():
    blocks = [Residual(32), Residual(32), nn.Conv2d(32, 64, 3, 2), Residual(64), Residual(64)]
    return regression(nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks), 16, 3, 32, 32)


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return regression(nn.TransformerEncoder(layer, 4), 8, 64, 256)


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(0, model.config.vocab_size, (2, 64))
    return trainer(model, lambda model: model(tokens, labels=tokens).loss)


# For each: how to build its step, the steps in one check, and the rounds.
WORKLOADS = {
    "rnn": (lambda: regression(Recurrent(), 200, 8, 32), 3, 81),
    "rnn-with-writes": (lambda: regression(RecurrentWithBuffer(), 200, 8, 32), 3, 17),
    "resnet": (resnet, 1, 121),
    "transformer": (transformer, 1, 121),
    "distilgpt2": (distilgpt2, 1, 61),
}
