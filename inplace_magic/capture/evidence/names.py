"""Finds the tensors and modules in the user's variables, and names them. It runs no user's code."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from inplace_magic.capture.calls.sites import calling_frame, outward_from
from inplace_magic.capture.saved import values
from inplace_magic.capture.torch_api import tensors
from inplace_magic.capture.torch_api.frames import members_of
from inplace_magic.capture.torch_api.nodes import Node, results_of
from inplace_magic.report import TensorInfo
from inplace_magic.source import lookup
from inplace_magic.source.names import AccessPath
from inplace_magic.trace import TensorFacts

Namespace = Mapping[str, Any]
Role = Literal["module", "parameter", "buffer", ""]
NamedModule = tuple[AccessPath, nn.Module]

MAX_ITEMS = 50  # looked at in one list or dict
SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython"}
_TORCHS_OWN = frozenset(vars(nn.Module()))  # the attributes of any module
_OPAQUE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.FrameType,
    torch.optim.Optimizer,
)

MAX_OBJECTS = 30_000
MAX_DEPTH = 4
MAX_NAMES = 16


class Variable(NamedTuple):
    """An object, with an expression that gives it."""

    name: AccessPath
    value: Any
    role: Role = ""  # as which an `nn.Module` has registered it
    depth: int = 0  # the containers and plain attributes on the way to it
    assignable: bool = True
    scope: int = 0  # which of the namespaces it was found in
    model: AccessPath | None = None  # the outermost module on the way to it


def visible_namespaces(boundary: types.CodeType | None) -> list[Namespace]:
    """The variables of each running frame outside torch, outermost first."""
    found: list[Namespace] = []
    for frame in outward_from(calling_frame(), boundary):
        origin = lookup.origin_of(frame.f_code.co_filename)
        if origin == "user":
            found[:0] = [frame.f_globals, variables_of(frame)]
        elif origin == "library" and frame.f_code is not boundary:
            found.insert(0, _with_models_by_class(variables_of(frame)))
    return found


def _with_models_by_class(variables: Namespace) -> Namespace:
    """A trainer's `model` or `pl_module` is a name that the user has never seen."""
    renamed = {}
    for name, value in variables.items():
        is_own_model = name != "self" and issubclass(type(value), nn.Module) and is_users(value)
        renamed[type(value).__name__ if is_own_model else name] = value
    return renamed


def is_users(value: object) -> bool:
    """Whether its class has a method in the user's own code."""
    members = list(vars(type(value)).values())
    methods = (member for member in members if type(member) is types.FunctionType)
    return any(lookup.origin_of(method.__code__.co_filename) == "user" for method in methods)


def own_namespaces(boundary: types.CodeType | None) -> list[Namespace]:
    """The variables of the user's own running frames, outermost first, for a healthy run."""
    found: list[Namespace] = []
    for frame in outward_from(calling_frame(), boundary):
        if lookup.origin_of(frame.f_code.co_filename) == "user":
            found[:0] = [locals_of(frame), frame.f_globals]
    return found


def with_lasting_names(namespaces: Sequence[Namespace]) -> list[Namespace]:
    """For names that are read after the run, when a loop's variable has moved on.

    An item of an earlier list is left to that list. `self` comes last, under its class's name.
    """
    found, owners = [], []
    items: set[int] = set()
    for namespace in namespaces:
        lasting = {}
        for name, value in list(namespace.items()):
            if id(value) in items and not is_tensor(value):
                continue
            if name == "self":
                owners.append({type(value).__name__.lstrip("_"): value})
            else:
                lasting[name] = value
            if type(value) in (list, tuple) and _is_public(name) and name not in SHELL_NAMES:
                items.update(map(id, value[:MAX_ITEMS]))
        found.append(lasting)
    return [*found, *owners]


def variable_for(value: object, namespaces: Sequence[Namespace]) -> str:
    """For an object that `search` passes over. The name of its class, if it has no other."""
    variables = list(_public_variables(namespaces))
    for variable in itertools.chain(variables, *map(parts_of, variables)):
        if variable.value is value:
            return str(variable.name)
    return type(value).__name__


def visible_in(frame: types.FrameType) -> dict[str, Any]:
    """The variables that the frame's code can name, its own first."""
    found = locals_of(frame)
    for variable in _public_variables([frame.f_globals]):
        found.setdefault(str(variable.name), variable.value)
    return {name: value for name, value in found.items() if name.isidentifier()}


def variables_of(frame: types.FrameType) -> Namespace:
    """Its own, whether it runs a function, a class's body or a module."""
    return locals_of(frame) if _runs_a_function(frame) else frame.f_locals


def _runs_a_function(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """A copy of a function's variables. Empty for other code, whose `f_locals` is no snapshot."""
    if not _runs_a_function(frame):
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this dict, and with it graphs that the user has dropped.
    # But a debugger writes it back to the variables, and `locals()` hands out the very same one.
    if sys.version_info < (3, 13):
        is_in_use = sys.gettrace() or {"locals", "vars", "exec", "eval"} & set(
            frame.f_code.co_names
        )
        if not is_in_use:
            snapshot.clear()
    return found


def tensors_near(namespace: Namespace) -> list[Tensor]:
    """A quick look for graphs that were built before the check began."""
    near = search([namespace], budget=2000, depth=1, in_modules=False)
    return [each.value for each in near if is_tensor(each.value)]


def modules_in(namespaces: Sequence[Namespace]) -> list[NamedModule]:
    """The variables that hold a module themselves."""
    return [(module.name, module.value) for module in _public_variables(namespaces, nn.Module)]


def modules_below(roots: Iterable[NamedModule]) -> Iterator[NamedModule]:
    """These and their submodules. Each comes once, under the first that has it.

    Variables come in the order in which they were made. So a layer that a model was built from
    keeps its own name, and what `for m in model` has left behind does not.
    """
    seen = set()
    for root in roots:
        waiting = [root]
        for path, module in waiting:
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                yield path, module
                for key, child in members_of(module).modules.items():
                    waiting.append((path.attribute(key), child))


def parameters_in(roots: Iterable[NamedModule]) -> Iterator[tuple[AccessPath, Tensor]]:
    """With their paths. Unlike `named_parameters`, it runs no user's code."""
    for path, module in modules_below(roots):
        for key, leaf in members_of(module).parameters.items():
            if leaf is not None:
                yield path.attribute(key), leaf


def registered_below(roots: Iterable[NamedModule]) -> Iterator[Variable]:
    for path, module in modules_below(roots):
        yield from registered_in(Variable(path, module, model=path.root))


def tensors_in_sight(namespaces: Sequence[Namespace]) -> Iterator[Variable]:
    """Some more than once. Most models are in a variable, so their parameters come first."""
    roots = modules_in(namespaces)
    for path, leaf in parameters_in(roots):
        yield Variable(path, leaf, "parameter", assignable=False, model=path.root)
    for variable in itertools.chain(registered_below(roots), search(namespaces)):
        if is_tensor(variable.value):
            yield variable


def is_tensor(value: object) -> bool:
    """Unlike `isinstance`, it does not ask the object for its `__class__`."""
    return issubclass(type(value), Tensor)


def search(
    namespaces: Sequence[Namespace],
    *,
    budget: int = MAX_OBJECTS,
    depth: int = MAX_DEPTH,
    in_modules: bool = True,
    private: bool = False,
) -> Iterator[Variable]:
    """Each tensor, array and module among the first `budget` objects, shortest names first."""
    queue = list(_public_variables(namespaces, private=private))
    opened = {(id(namespace), False) for namespace in namespaces}
    for variable in itertools.islice(queue, budget):
        kind = type(variable.value)
        if issubclass(kind, (nn.Module, Tensor)) or kind.__name__ == "ndarray":
            yield variable
        # Opened once more as `self`, which is how a method's lines speak of it.
        visit = id(variable.value), variable.name == "self"
        if visit in opened or is_tensor(variable.value):
            continue
        opened.add(visit)
        if in_modules and issubclass(kind, nn.Module):
            queue += registered_in(variable)
        if variable.depth < depth:
            queue += parts_of(variable, private=private)


def _public_variables(
    namespaces: Sequence[Namespace], kind: type = object, *, private: bool = False
) -> Iterator[Variable]:
    """With `private` a function's others too. A shell's are its records of earlier results."""
    seen = set()
    for scope, namespace in enumerate(namespaces):
        if id(namespace) in seen:
            continue
        seen.add(id(namespace))
        takes_all = private and "__builtins__" not in namespace
        for name, value in list(namespace.items()):
            is_wanted = issubclass(type(value), kind) and (takes_all or _is_public(name))
            if is_wanted and name not in SHELL_NAMES and name.isidentifier():
                yield Variable(AccessPath(name), value, scope=scope)


def _is_public(name: object) -> bool:
    return type(name) is str and not name.startswith("_")


def registered_in(module: Variable) -> Iterator[Variable]:
    roles: tuple[Role, ...] = ("module", "parameter", "buffer")
    model = module.model or module.name
    for role, members in zip(roles, members_of(module.value), strict=True):
        for key, member in members.items():
            path = module.name.attribute(key)
            yield Variable(path, member, role, module.depth, role == "buffer", module.scope, model)


def parts_of(whole: Variable, *, private: bool = False) -> list[Variable]:
    """Its items, or its attributes other than those that a module has registered."""
    value, kind = whole.value, type(whole.value)
    # Through the base classes, so that no method of the user's runs.
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        items = enumerate(base.__getitem__(value, slice(MAX_ITEMS)))
        parts = [(whole.name.item(str(index)), item) for index, item in items]
    elif issubclass(kind, dict):
        pairs = itertools.islice(dict.items(value), MAX_ITEMS)
        parts = [(whole.name.item(repr(key)), x) for key, x in pairs if type(key) in (str, int)]
    else:
        parts = []
        for key, item in attributes_of(value).items():
            if type(key) is str and key not in _TORCHS_OWN and (private or _is_public(key)):
                parts.append((whole.name.attribute(key), item))
    assignable = bool(parts) and _takes_assignments(value)
    model = whole.model or (whole.name if issubclass(kind, nn.Module) else None)
    depth = whole.depth + 1
    return [Variable(path, x, "", depth, assignable, whole.scope, model) for path, x in parts]


def _takes_assignments(value: Any) -> bool:
    """Whether an assignment to one of its parts plainly replaces that part."""
    kind: Any = type(value)
    if issubclass(kind, list | tuple | dict):
        return type(getattr(kind, "__setitem__", None)) is types.WrapperDescriptorType
    return kind.__setattr__ is nn.Module.__setattr__ or (
        type(kind.__setattr__) is types.WrapperDescriptorType
    )


def attributes_of(value: Any) -> dict[Any, Any]:
    """A copy of its `__dict__`. Empty for classes, functions and the like."""
    kind = type(value)
    if issubclass(kind, _OPAQUE) or not kind.__dictoffset__:
        return {}
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


class Names:
    """An index of what the given namespaces hold. It keeps those objects, so drop it soon."""

    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self._namespaces = namespaces
        # By the ids of a model and its part.
        self._module_paths: dict[int, dict[int, AccessPath]] = {}

    @functools.cached_property
    def variables(self) -> list[Variable]:
        """Every tensor, array and module that was found, shortest names first."""
        return list(search(self._namespaces))

    @property
    def tensors(self) -> list[tuple[AccessPath, Tensor]]:
        return [(each.name, each.value) for each in self.variables if is_tensor(each.value)]

    def of(self, value: object) -> AccessPath | None:
        """The best name for this very object."""
        return self._best_names.get(id(value))

    def holding(self, node: Node) -> tuple[AccessPath, ...]:
        """The names of the tensors that this node made."""
        return _first_few(name for name, tensor in self.tensors if accepted_node(tensor) is node)

    def module_path(self, root: nn.Module | None, module: nn.Module) -> AccessPath | None:
        """Its path in the outermost module that was being called, or else its own name."""
        if root is None:
            return self.of(module)
        if id(root) not in self._module_paths:
            top = self.of(root)
            if top is None or top.root == "self":
                top = AccessPath(type(root).__name__)
            self._module_paths[id(root)] = {id(x): path for path, x in modules_below([(top, root)])}
        return self._module_paths[id(root)].get(id(module)) or self.of(module)

    def facts(self, tensor: Tensor) -> TensorFacts:
        memory = values.memory_of(tensor)
        same = []
        aliases = []
        for each in self._best_first:
            if each.value is tensor or _is_twin(each.value, tensor):
                same.append(each)
            elif values.lies_in(each.value, memory):
                aliases.append(each)
        return TensorFacts(
            describe(tensor),
            values.size_in_bytes(tensor),
            names=_first_few(each.name for each in same),
            aliases=_first_few(alias.name for alias in aliases),
            owner=_owner(same + aliases),
            is_leaf=tensors.is_or_views_leaf(tensor),
            requires_grad=tensor.requires_grad,
            is_part=memory is not None
            and values.size_in_bytes(tensor) < tensor.untyped_storage().nbytes(),
        )

    @functools.cached_property
    def _best_first(self) -> list[Variable]:
        """A parameter's path in its model comes before a loop's variable, and `self` last."""
        members = registered_below(modules_in(self._namespaces))
        return sorted(
            [*members, *self.variables],
            key=lambda each: (not each.role, each.name.root == "self"),
        )

    @functools.cached_property
    def _best_names(self) -> dict[int, AccessPath]:
        return {id(each.value): each.name for each in reversed(self._best_first)}


def _first_few(names: Iterable[AccessPath]) -> tuple[AccessPath, ...]:
    return tuple(dict.fromkeys(names))[:MAX_NAMES]


def _owner(holders: list[Variable]) -> Literal["parameter", "buffer", ""]:
    for holder in holders:
        if holder.role in ("parameter", "buffer"):
            return holder.role
    return ""


def accepted_node(tensor: Tensor) -> Node | None:
    """Its `grad_fn`, or None for a view that PyTorch no longer accepts."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def _is_twin(value: object, saved: Tensor) -> bool:
    """Autograd keeps a result as a detached twin of the tensor that the user holds."""
    if not isinstance(value, Tensor) or saved.requires_grad or not value.requires_grad:
        return False
    memory = values.memory_of(value)
    if memory is None or memory != values.memory_of(saved):
        return False
    return values.Strides.of(value) == values.Strides.of(saved)


def describe(tensor: Tensor) -> TensorInfo:
    """A tensor's shape, dtype and device, as plain data for the report."""
    shape = () if tensor.is_nested else tensor.shape
    return _info(_plain(shape), tensor.dtype, tensor.device)


def describe_result(node: Node) -> TensorInfo | None:
    """The first result of the op that made this node."""
    results = results_of(node)
    if not results:
        return None
    shape, dtype, device = results[0]
    return _info(_plain(shape), dtype, device)


def _plain(shape: Sequence[int]) -> tuple[int, ...]:
    """With -1 for a symbolic size."""
    return tuple(size if type(size) is int else -1 for size in shape)


@functools.lru_cache(maxsize=1024)  # a large graph repeats a few shapes
def _info(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> TensorInfo:
    return TensorInfo(shape, str(dtype).removeprefix("torch."), str(device))
