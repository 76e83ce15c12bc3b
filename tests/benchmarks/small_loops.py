"""The small steps that people repeat very often, in which every torch call counts."""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional


def layers(*widths):
    stack = []
    for inputs, outputs in itertools.pairwise(widths):
        stack += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*stack[:-1])


def mlp():
    model, images, labels = layers(784, 128, 10), torch.randn(64, 784), torch.randint(10, (64,))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def follow(target, source, rate):
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.data.copy_(rate * fast.data + (1 - rate) * slow.data)


def dqn():
    policy = layers(4, 128, 128, 2)
    target, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters(), lr=1e-4)
    states, following = torch.randn(2, 128, 4)
    actions, rewards = torch.randint(2, (128, 1)), torch.randn(128)

    def step():
        values = policy(states).gather(1, actions).squeeze(1)
        with torch.no_grad():
            expected = rewards + 0.99 * target(following).max(1).values
        loss = functional.smooth_l1_loss(values, expected)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        follow(target, policy, 0.005)

    return step


def moving_average():
    model = nn.ParameterList(torch.randn(64) for _ in range(2000))
    average = copy.deepcopy(model)
    pairs = list(zip(average, model, strict=True))

    def step():
        for slow, fast in pairs:
            slow.data.mul_(0.999).add_(fast.data, alpha=0.001)

    return step


def evaluation():
    """Without `no_grad`, so every batch builds a graph that no backward uses."""
    model, inputs, labels = layers(20, 64, 64, 5), torch.randn(32, 20), torch.randint(5, (32,))

    def step():
        scores = model(inputs)
        right = (scores.argmax(1) == labels).sum().item()
        return functional.cross_entropy(scores, labels).item(), right

    return step


class Pictures(torch.utils.data.Dataset):
    def __init__(self):
        self.pictures = torch.randint(256, (32, 3, 32, 32), dtype=torch.uint8)

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        picture = self.pictures[index].float().div(255)
        if torch.rand(1) < 0.5:
            picture = picture.flip(-1)
        return picture[:, 2:30, 2:30].clone().sub_(0.5).div_(0.25)


def data_loading():
    loader = torch.utils.data.DataLoader(Pictures(), batch_size=16)
    return lambda: list(loader)


def generation():
    embed, cell, head = nn.Embedding(50, 32), nn.GRUCell(32, 64), nn.Linear(64, 50)

    @torch.no_grad()
    def step():
        tokens, state = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 64)
        for _ in range(20):
            state = cell(embed(tokens[:, -1]), state)
            chances = (head(state) / 0.8).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(chances, 1)], dim=1)

    return step


# For each: how to build its step, the steps in one check, and the rounds.
SMALL_LOOPS = {
    "mlp": (mlp, 1000, 21),
    "dqn": (dqn, 500, 21),
    "moving-average": (moving_average, 50, 9),
    "evaluation": (evaluation, 5000, 9),
    "data-loading": (data_loading, 300, 9),
    "generation": (generation, 300, 9),
}
