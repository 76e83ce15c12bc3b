"""How long autocast keeps a weight's cast, and the node that it makes for it."""

import torch

from inplace_magic.capture.torch_api import autocast
from tests.capture.torch_api.samples import leaf


def cast_in(product):
    return product.grad_fn.next_functions[0][0]


def test_a_cast_is_kept_until_the_outermost_region_ends():
    weight, other = leaf(2, 2), torch.ones(2, 2)
    assert not autocast.is_in_autocast_region()
    with torch.autocast("cpu", enabled=False):
        assert autocast.is_in_autocast_region()
        with torch.autocast("cpu"):
            first = weight @ other
        with torch.autocast("cpu"):
            second = weight @ other
    with torch.autocast("cpu"):
        third = weight @ other
    assert cast_in(first) is cast_in(second) is not cast_in(third)
    assert autocast.weight_cast_by(cast_in(first)) is weight
    assert autocast.weight_cast_by(first.grad_fn) is None
    assert not autocast.is_in_autocast_region()


def test_the_users_casts_make_the_same_node():
    weight = leaf()
    assert autocast.weight_cast_by(weight.bfloat16().grad_fn) is weight
    assert autocast.weight_cast_by(weight.exp().bfloat16().grad_fn) is None
    assert all(hasattr(weight, name) for name in autocast.CASTS)
