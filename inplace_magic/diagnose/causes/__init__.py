"""The well-known stories behind a fault, as frozen data.

Each cause stands beside the function that recognises it. The sentence in the report, the advice
and the fixes all follow from the same object, so they cannot disagree about what happened.
"""

from inplace_magic.diagnose.causes.base import TypedCause
from inplace_magic.diagnose.causes.earlier_run import LostGradient
from inplace_magic.diagnose.causes.graphs import (
    CarriedState,
    ComputedOnce,
    ConstantTarget,
    KeptResult,
    NeverEmptied,
    SharedGraph,
    StoredGraphs,
)
from inplace_magic.diagnose.causes.threads import OtherThread
from inplace_magic.diagnose.causes.weights import ChangedWeight, EarlyStep, OldGraph
from inplace_magic.diagnose.causes.writes import (
    BufferRefresh,
    InplaceFlag,
    OtherSlice,
    SameValues,
    SliceLoop,
)

__all__ = [
    "BufferRefresh",
    "CarriedState",
    "ChangedWeight",
    "ComputedOnce",
    "ConstantTarget",
    "EarlyStep",
    "InplaceFlag",
    "KeptResult",
    "LostGradient",
    "NeverEmptied",
    "OldGraph",
    "OtherSlice",
    "OtherThread",
    "SameValues",
    "SharedGraph",
    "SliceLoop",
    "StoredGraphs",
    "TypedCause",
]
