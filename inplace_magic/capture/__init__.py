"""Records a checked run. Other packages use only the names here."""

from torch import Tensor

from inplace_magic.capture import nodes, torch_private
from inplace_magic.capture.error_texts import is_autograd_error
from inplace_magic.capture.names import SHELL_NAMES, Names, Namespace, memory_of
from inplace_magic.capture.ops import tensors_in
from inplace_magic.capture.recorder import Recorder as Check
from inplace_magic.capture.recorder import trace_of
from inplace_magic.capture.state import current_run
from inplace_magic.capture.torch_private import overrides_disabled

__all__ = [
    "SHELL_NAMES",
    "Check",
    "is_autograd_error",
    "is_checking",
    "leaves_behind",
    "memory_of",
    "named_tensors",
    "overrides_disabled",
    "tensors_in",
    "trace_of",
]


def is_checking() -> bool:
    return current_run() is not None


def leaves_behind(tensors: list[Tensor]) -> list[Tensor]:
    graph = nodes.walk([tensor.grad_fn for tensor in tensors])
    return [node.variable for node in graph if torch_private.is_leaf_node(node)]


def named_tensors(namespace: Namespace) -> list[tuple[str, Tensor]]:
    return Names([namespace]).tensors
