"""Our copy of PyTorch's version error, word for word against the real one."""

import pytest
import torch

from inplace_magic.capture.torch_api import version_error
from tests.capture.torch_api.samples import Product, error_of, leaf

MAKERS = {
    "no node": lambda: torch.ones(3),
    "first overload": lambda: leaf().exp(),
    "second overload": lambda: leaf(2, 3).sum(0),
    "second result": lambda: torch.var_mean(leaf(2, 3), 0)[1],
    "custom function": lambda: Product.apply(leaf(), leaf()),
    "no dimensions": lambda: torch.tensor(1.0),
    "two dimensions": lambda: torch.ones(2, 3),
    "double": lambda: torch.ones(3, dtype=torch.float64),
    "integer": lambda: torch.ones(3, dtype=torch.int64),
    "bool": lambda: torch.ones(3, dtype=torch.bool),
    "bfloat16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "complex": lambda: torch.ones(3, dtype=torch.complex64),
    "sparse": lambda: torch.ones(3).to_sparse(),
    "meta": lambda: torch.ones(3, device="meta"),
}


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, tensor):
        ctx.save_for_backward(tensor)
        return weight.clone()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("anomaly_mode", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_the_text_is_pytorchs_own(name, anomaly_mode):
    tensor = MAKERS[name]()
    saved_at = tensor._version
    result = Saves.apply(leaf(), tensor)
    torch.autograd.graph.increment_version(tensor)
    node = tensor.grad_fn and tensor.grad_fn.name()
    with torch.autograd.set_detect_anomaly(anomaly_mode):
        real = error_of(lambda: result.grad_fn.saved_tensors)
        ours = version_error.version_error(tensor, saved_at, node, 0)
    assert type(ours) is RuntimeError
    assert str(ours) == real


def test_only_an_ops_own_saved_result_has_its_number_in_the_text():
    values, vectors = torch.linalg.eigh(torch.eye(2, requires_grad=True))
    node = values.grad_fn
    vectors.detach().add_(1)
    ours = version_error.version_error(vectors, 0, node.name(), vectors.output_nr)
    assert "output 1 of" in str(ours)
    assert str(ours) == error_of(lambda: node._saved_eigenvectors)
