"""Each error text, provoked in real torch."""

import typing

import pytest
import torch

from inplace_magic.capture.torch_api import messages
from inplace_magic.trace import Refusal
from tests.capture.torch_api.samples import Same, error_of, inference_tensor, leaf, unreduced_error


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor.add_(1)


def write_to_a_view_made_under(mode):
    whole = leaf() + 1
    with mode():
        part = whole[1:]
    part.add_(1)


def write_over_the_operand():
    whole = torch.ones(3)
    whole[1:].add_(whole[:-1])


def write_to_a_captured_tensor():
    total = torch.zeros(3)
    torch.func.grad(lambda x: total.add_(x).sum())(torch.ones(3))


def normalise_under_vmap():
    torch.vmap(torch.nn.BatchNorm1d(3))(torch.ones(2, 4, 3))


REFUSED = {
    "leaf": lambda: leaf().add_(1),
    "leaf-view": lambda: leaf()[1:].add_(1),
    "leaf-dirty": lambda: Dirty.apply(leaf()),
    "multi-view": lambda: (leaf() + 1).unbind()[0].add_(1),
    "function-view": lambda: Same.apply(leaf() + 1).add_(1),
    "no-grad-view": lambda: write_to_a_view_made_under(torch.no_grad),
    "inference-view": lambda: write_to_a_view_made_under(torch.inference_mode),
    "inference": lambda: inference_tensor().add_(1),
    "expanded": lambda: torch.ones(1).expand(3).add_(1),
    "overlap": write_over_the_operand,
    "out": lambda: torch.add(leaf(), 1, out=torch.ones(3)),
    "resize": lambda: leaf().resize_(5),
    "detach-view": lambda: torch.ones(3)[1:].detach_(),
    "captured": write_to_a_captured_tensor,
    "unbatched": lambda: torch.vmap(torch.ones(3).copy_)(torch.ones(2, 3)),
    "unbatched-statistics": normalise_under_vmap,
}


@pytest.mark.parametrize("refusal", typing.get_args(Refusal))
def test_each_refusal_is_recognised(refusal):
    message = error_of(REFUSED[refusal])
    assert messages.refusal_in(message) == refusal
    assert messages.is_autograd_error(RuntimeError(message))
    assert messages.REFUSED_READ not in message
    assert messages.VERSION_ERROR not in message
    assert messages.FREED_ERROR not in message


def test_a_refused_read_is_told_from_a_refused_write():
    whole = leaf() + 1
    first, *_ = whole.unbind()
    whole.add_(1)
    message = error_of(first.sin)
    assert messages.REFUSED_READ in message
    assert messages.refusal_in(message) == "multi-view"


def spoiled_backward(operand):
    """The operand is saved at version 1, and is at version 3 by the backward."""
    operand.add_(1)
    loss = (leaf() * operand).sum()
    operand.add_(1).add_(1)
    return error_of(loss.backward)


def test_a_version_error_gives_both_versions():
    message = spoiled_backward(torch.ones(3))
    assert message.startswith(messages.VERSION_ERROR)
    assert messages.is_autograd_error(RuntimeError(message))
    assert messages.versions_in(message) == (3, 1)


def test_a_version_error_names_an_op_only_for_a_tensor_that_one_made():
    assert messages.NAMES_AN_OP in spoiled_backward(leaf() + 1)
    assert messages.NAMES_AN_OP not in spoiled_backward(torch.ones(3))


@pytest.mark.filterwarnings("ignore")
def test_anomaly_mode_changes_only_the_hint():
    usual = spoiled_backward(torch.ones(3))
    with torch.autograd.detect_anomaly():
        anomalous = spoiled_backward(torch.ones(3))
    assert usual != anomalous
    assert messages.without_hint(usual) == messages.without_hint(anomalous)
    assert messages.without_hint(usual).endswith("expected version 1 instead.")


def test_a_second_backward_is_recognised():
    loss = leaf().exp().sum()
    loss.backward()
    message = error_of(loss.backward)
    assert messages.FREED_ERROR in message
    assert messages.is_autograd_error(RuntimeError(message))
    assert messages.versions_in(message) is None


def test_other_errors_are_not_ours_to_explain():
    assert not messages.is_autograd_error(RuntimeError(error_of(lambda: leaf(2) + leaf(3))))
    assert not messages.is_autograd_error(ValueError(messages.VERSION_ERROR))


def test_an_error_about_a_write_is_told_by_its_words():
    assert messages.speaks_of_a_write(error_of(REFUSED["leaf"]))
    assert not messages.speaks_of_a_write(error_of(lambda: leaf(2) + leaf(3)))


def test_a_loss_without_a_graph_is_recognised():
    message = error_of(torch.ones(()).backward)
    assert messages.symptom_in(message) == "no-graph"
    assert messages.is_autograd_error(RuntimeError(message))


def test_an_unused_input_is_recognised():
    message = error_of(lambda: torch.autograd.grad(leaf().sum(), leaf()))
    assert messages.symptom_in(message) == "unused"
    assert messages.is_autograd_error(RuntimeError(message))


def test_a_parameter_that_was_not_reduced_is_recognised(process_group):
    _, message = unreduced_error()
    assert messages.symptom_in(message) == "unreduced"
    assert messages.is_autograd_error(RuntimeError(message))


def raised_by(program):
    with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)) as raised:
        program()
    return raised.value


def test_the_further_errors_about_a_missing_gradient_are_told_apart():
    errors = [
        raised_by(lambda: torch.optim.SGD([leaf() * 2])),
        raised_by(lambda: leaf().grad.zero_()),
        raised_by(lambda: leaf().numpy()),
        raised_by(lambda: leaf().sum() * inference_tensor()),
    ]
    for position, error in enumerate(errors):
        answers = [
            messages.is_non_leaf_error(error),
            messages.is_about_none(error),
            messages.symptom_in(str(error)) == "numpy",
            messages.symptom_in(str(error)) == "inference",
        ]
        assert answers == [at == position for at in range(len(errors))]


def test_an_error_is_explained_only_once_it_is_marked():
    error = RuntimeError("any")
    assert not messages.is_explained(error)
    messages.mark_explained(error)
    assert messages.is_explained(error)


def test_a_target_that_is_too_small():
    assert messages.TOO_SMALL_A_TARGET in error_of(lambda: torch.zeros(2).add_(torch.ones(3, 2)))


def test_a_tensor_whose_storage_was_freed():
    operand = torch.ones(2, 2)
    loss = (leaf(2, 2) @ operand).sum()
    operand.untyped_storage().resize_(0)
    assert messages.FREED_STORAGE in error_of(loss.backward)
