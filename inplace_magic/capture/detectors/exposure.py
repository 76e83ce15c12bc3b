"""Whether code outside torch can reach a tensor's memory, which is worth tracing lines for."""

from __future__ import annotations

import weakref

from torch import Tensor, nn

from inplace_magic.capture.detectors.base import Services
from inplace_magic.capture.evidence.names import Names
from inplace_magic.capture.evidence.variables import is_tensor, visible_namespaces
from inplace_magic.capture.saved import values
from inplace_magic.capture.saved.records import TrackedStorage, tracked_storage
from inplace_magic.capture.torch_api import tensors


class Exposure:
    """The storages that have been handed out, or that an array in the user's variables shares."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._known: weakref.WeakKeyDictionary[TrackedStorage, bool] = weakref.WeakKeyDictionary()
        self._arrays: list[range] = []
        self._arrays_found_at = -1  # the count of backwards when those were looked for

    def add(self, tensor: Tensor) -> None:
        self._known[tracked_storage(tensor)] = True

    def includes(self, tensor: Tensor) -> bool:
        # A storage stops being resizable when NumPy or another owner gets hold of it.
        storage = tensors.storage_of(tensor)
        if storage is None or storage.resizable():
            return False
        # The owner of weights is usually a mapped file, and that of a batch a loader's worker.
        if not (isinstance(tensors.base_or_self(tensor), nn.Parameter) or storage.is_shared()):
            return True
        tracked = tracked_storage(tensor)
        if tracked not in self._known:
            arrays = self._arrays_in_sight()
            self._known[tracked] = any(values.lies_in(tensor, array) for array in arrays)
        return self._known[tracked]

    def _arrays_in_sight(self) -> list[range]:
        services = self._services
        if self._arrays_found_at != services.backwards.count:
            namespaces = [log.namespace for log in services.checks.logs]
            namespaces += visible_namespaces(services.calls.boundary, libraries=False)
            self._arrays = []
            for variable in Names(namespaces).variables:
                if not is_tensor(variable.value) and (memory := values.memory_of(variable.value)):
                    self._arrays.append(memory)
            self._arrays_found_at = services.backwards.count
        return self._arrays
