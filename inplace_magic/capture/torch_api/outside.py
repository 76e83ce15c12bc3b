"""Where torch reaches a file or the network in compiled code, or keeps worker processes."""

from __future__ import annotations

from contextlib import AbstractContextManager

from inplace_magic.capture.torch_api.patches import Target

# Each with the position of the path among its arguments.
PATH_WRITERS = {
    Target("torch._C", "__init__", "PyTorchFileWriter"): 1,
    Target("torch._C", "save", "ScriptModule"): 1,
    Target("torch._C", "save", "ScriptFunction"): 1,
}
PATH_READERS = {
    Target("torch._C", "__init__", "PyTorchFileReader"): 1,
    Target("torch._C", "import_ir_module"): 1,
}
# It maps a file into memory, and writes through to it if its second argument, `shared`, is true.
MAP_FILE = Target("torch", "from_file", "UntypedStorage")
# It takes a host, a port, a rank and the size of the group, and gives the group's store.
RENDEZVOUS = Target("torch.distributed.rendezvous", "_create_c10d_store")


def compiling_without_workers() -> AbstractContextManager[object]:
    """Inductor keeps its worker processes for as long as this process lives."""
    from torch._inductor import config

    patched: AbstractContextManager[object] = config.patch(compile_threads=1)
    return patched


def kept_iterator(loader: object) -> object:
    """What holds a DataLoader's `persistent_workers`. With None there, it starts new ones."""
    return vars(loader).get("_iterator")
