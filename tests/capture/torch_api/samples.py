"""Tensors and Functions that several of the contract tests need."""

import torch


def leaf(*shape):
    return torch.ones(shape or 3, requires_grad=True)


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(3)


def error_of(attempt):
    """The text of the RuntimeError that it must raise."""
    try:
        attempt()
    except RuntimeError as error:
        return str(error)
    raise AssertionError("PyTorch raised nothing")


def inside_grad(look):
    """What `look` says of the tensor that `torch.func.grad` has wrapped."""
    answers = []

    def function(wrapped):
        answers.append(look(wrapped))
        return wrapped.sum()

    torch.func.grad(function)(torch.ones(3))
    return answers[0]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        return left * right

    @staticmethod
    def backward(ctx, upstream):
        left, right = ctx.saved_tensors
        return upstream * right, upstream * left


class Same(torch.autograd.Function):
    """Returns a view of its input."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, upstream):
        return upstream


def unreduced_error():
    """A DistributedDataParallel whose frozen weight comes before its unused one, and its error."""
    layer = torch.nn.Linear(3, 1)
    layer.weight.requires_grad_(False)
    layer.spare = torch.nn.Parameter(torch.ones(1))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.ones(3)).sum().backward()
    return model, error_of(lambda: model(torch.ones(3)))
