"""Records a checked run, and gives a `Trace`. Other packages use only the names imported here.

The map. Each part imports only from those below it.

    check.py                  starts and stops a check, and draws the graph behind any tensor
    intercept/                where torch calls us: the function mode, the hooks, the engine
    monitor.py                what nested checks share, and the list of detectors
    detectors/                one for each way that a fault is found, with its own state
    fault_log.py              the running checks, each with its faults and their evidence
    learning/                 the ledger of parameters, what cut a gradient off, and a snapshot
    evidence/                 lines, names, holders and the graph: worked out only after a fault
    saved/                    records of saved tensors, their copies, and the write log
    calls/                    which line made which node, and which backwards ran
    safety.py                 keeps our own faults and frames out of the user's run
    torch_api/                private calls, error texts, the op table and the monkeypatches

The glossary.

    site        one op under one call stack
    call        one run of a site. To place a call is to find its site and its iteration
    tag         the call that made a node, kept in the node's metadata
    journal     the latest calls of familiar sites, whose nodes have no tags yet
    bookmark    a mark on a looping frame, whose callers need not be compared again
    quick path  the way of an op that can spoil nothing. Any other takes the full path
    slot        a place in which a node keeps a saved tensor
    record      what we know of one tensor that backward will need
    hooking     running ops under our saved-tensor hooks, which make the records
    adoption    putting hooks on the slots of a graph that was built without them
    write log   the writes that moved the version counters of one storage
    stale       at another version than it was saved at, so that PyTorch would raise
    spoiled     stale, or with other values than it was saved with
    holder      a variable, container or object through which a tensor's memory can be read
    route       how a write got past PyTorch's version check
    replay      a checkpoint's recomputation, or a custom backward that reads from `ctx`
    flow        the parameters that a backward reaches, or the backwards that feed a step
    cut         a call after which autograd cannot follow a value
    window      a stretch of the run in which values are followed from their cuts
    incident    a fault as a detector meets it, holding tensors and calls
    fault       the same as plain data, with its lines and names
"""

from inplace_magic.capture.check import (
    Check,
    dtypes_behind,
    is_checking,
    leaves_behind,
    named_tensors,
    trace_of,
)
from inplace_magic.capture.evidence.names import SHELL_NAMES
from inplace_magic.capture.safety import is_own
from inplace_magic.capture.saved.values import memory_of
from inplace_magic.capture.torch_api.distributed import rank_observed, spawned_through
from inplace_magic.capture.torch_api.messages import is_autograd_error
from inplace_magic.capture.torch_api.modes import unobserved
from inplace_magic.capture.torch_api.patches import Attribute, Patches
from inplace_magic.capture.torch_api.reruns import (
    MAP_FILE,
    PATH_READERS,
    PATH_WRITERS,
    RENDEZVOUS,
    EndedBackward,
    backwards_observed,
    compiling_without_workers,
    dropout_drawn_alike,
    kept_iterator,
)
from inplace_magic.capture.torch_api.tensors import plain_values
