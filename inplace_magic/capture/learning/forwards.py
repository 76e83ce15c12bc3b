"""Which parameters take part in a forward, in which grad mode, and which models hold them."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn
from torch.utils.weak import WeakIdKeyDictionary

from inplace_magic.capture.calls.sites import Call, tick
from inplace_magic.capture.evidence.names import own_namespaces, parameters_in
from inplace_magic.capture.learning.accounts import Account
from inplace_magic.capture.learning.culprits import Culprit
from inplace_magic.capture.learning.follower import Follower
from inplace_magic.capture.safety import guarded
from inplace_magic.capture.torch_api import cuts, modes
from inplace_magic.capture.torch_api.ops import Args, Kwargs, Op, first_argument
from inplace_magic.source.names import AccessPath

LOOSE_CALLS = 8  # outside any module, until which a module may yet use what is only being logged
_NO_FORWARD = {"detach", "detach_", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
_QUESTIONS = ("_has_", "is_")  # which read no value


class Stray(NamedTuple):
    """A layer that a module's forward calls, and that is not its submodule."""

    call: Call
    depth: int  # the layer's position among the modules that were being called
    hosts: frozenset[Account]  # that module's own parameters


@dataclass(slots=True)
class Uses:
    """The first call of each sort that was given one parameter."""

    calls: int = 0  # that were heard
    recorded: Call | None = None
    recorded_at: int = 0  # the time of the latest that was heard
    unrecorded: Culprit | None = None  # with grad mode off
    is_unused: bool = False  # a window has shown that its result reached no loss
    frozen: bool = False  # some call was, while it did not require grad
    stray: Stray | None = None

    @property
    def is_only_evaluated(self) -> bool:
        """Its module runs with grad mode off. Other code may log it, or copy it."""
        return self.unrecorded is not None and not (self.recorded and self.recorded.site.modules)


class Forwards:
    """Hears of each call while the window is open."""

    def __init__(self, follower: Follower) -> None:
        self.uses: dict[Account, Uses] = {}
        self.members: set[Account] = set()  # of the modules that have been called
        self.has_idle_members = False  # so calls that make no node are heard after the window too
        self._frozen: set[int] = set()  # the ids of those that have only run frozen
        self._owners: dict[int, weakref.ref[nn.Module]] = {}  # by the called model's id
        self._follower = follower
        self._ledger = follower.ledger
        self._heard: dict[int, bool] = {}  # the grad mode, by the parameter's id
        self._models: MutableMapping[nn.Module, frozenset[Account]] = WeakIdKeyDictionary()

    def hear(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        """Most calls have no parameter that is new, so this does without the cost of `guarded`."""
        for argument in (*args, *kwargs.values()) if kwargs else args:
            kind = type(argument)
            if kind is nn.Parameter:
                if self._heard.get(id(argument)) is not is_grad_enabled():
                    self._note_call(op, args, kwargs)
                    return
            elif kind is list and argument and type(argument[0]) is nn.Parameter:
                self.hear(op, argument, {})

    def before_thaw(self, leaf: Tensor) -> None:
        """The same lines will do something new."""
        if id(leaf) in self._frozen:
            self._frozen.discard(id(leaf))
            self._heard.pop(id(leaf), None)
            self._follower.window.open()

    def start_over(self) -> None:
        """A parameter can be used in another way in the next pass, or die and leave its id."""
        self._heard.clear()
        self._owners.clear()
        self.has_idle_members = not self.members <= self.uses.keys()

    def renew(self) -> None:
        """A check begins, which lists only the models that it calls."""
        self._heard.clear()
        self._models.clear()

    @guarded
    def _note_call(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        follower = self._follower
        if op.role != "compute" or op.name in _NO_FORWARD or op.name.startswith(_QUESTIONS):
            return
        if follower.grad_mode.is_for_a_step and not is_grad_enabled():
            return
        if modes.is_compiling() or modes.is_jit_tracing():
            return
        target = first_argument(args, kwargs) if op.targets is first_argument else None
        inputs = cuts.inputs_of(op.name, args, kwargs)
        leaves = [leaf for leaf in inputs if type(leaf) is nn.Parameter and leaf is not target]
        if not leaves:
            return
        call = follower.place(op.name)
        modules: list[Any] = [callee.reference() for callee in call.site.modules]
        # A custom Function's forward has grad mode off, and is recorded as a whole.
        is_recorded = is_grad_enabled() or follower.hidden is not None
        if not modules:  # where weights are also copied, averaged or logged
            leaves = [leaf for leaf in leaves if is_recorded and leaf.requires_grad]
        accounts = [self._note_use(leaf, call, is_recorded) for leaf in leaves]
        if not modules:
            return
        owner = self._owner_of(modules)
        for account in set(accounts) - self._held_by(owner):
            uses = self.uses[account]
            uses.stray = uses.stray or self._as_stray(account, call, [owner, *modules])
        if owner is not modules[0]:
            follower.parameters.name_new()  # under a trainer, no user's frame has the model later

    def _note_use(self, leaf: Tensor, call: Call, is_recorded: bool) -> Account:
        account = self._ledger.account_of(leaf)
        account.met_at = call.time
        account.describe(leaf)
        uses = self.uses.setdefault(account, Uses())
        uses.calls += 1
        if call.site.modules or uses.calls > LOOSE_CALLS:
            self._heard[id(leaf)] = is_grad_enabled()
        if not leaf.requires_grad:
            uses.frozen = True
            if uses.recorded is None:
                self._frozen.add(id(leaf))
        elif is_recorded:
            if uses.recorded is None and not self._ledger.is_listening:
                self._ledger.renew()  # familiar backwards are about to reach a new parameter
            if uses.recorded is None or (call.site.modules and not uses.recorded.site.modules):
                uses.recorded = call
            uses.recorded_at = call.time
        elif uses.unrecorded is None:
            uses.unrecorded = self._follower.grad_mode.culprit_at(call)
        return account

    def _owner_of(self, modules: list[nn.Module]) -> nn.Module:
        """The outermost, or one whose method calls that, as a `training_step` does."""
        key = id(modules[0])
        if key not in self._owners:
            owners = (names.get("self") for names in own_namespaces(self._follower.calls.boundary))
            owner = next((x for x in owners if issubclass(type(x), nn.Module)), None)
            if owner is None or any(owner is module for module in modules):
                owner = modules[0]
            self._owners[key] = weakref.ref(owner)
        owner = self._owners[key]()
        return modules[0] if owner is None else owner

    def _as_stray(self, account: Account, call: Call, callers: list[nn.Module]) -> Stray | None:
        """`callers` are the owner, and the modules that are being called."""
        if account not in self._held_by(callers[-1]):
            return None  # the module was only handed it
        for depth, host in reversed(list(enumerate(callers[:-1]))):
            if account not in self._held_by(host):
                del self._models[host]  # it may have got the layer since
            if account not in self._held_by(host):
                return Stray(call, depth, self._held_by(host))
        return None

    def _held_by(self, model: nn.Module) -> frozenset[Account]:
        """Under `functional_call`, a module has other tensors in place of its parameters."""
        known = self._models.get(model)
        if known is not None:
            return known
        held, now = set(), tick()
        for path, leaf in parameters_in([(AccessPath(type(model).__name__), model)]):
            if isinstance(leaf, nn.Parameter) and leaf.is_leaf:
                account = self._ledger.account_of(leaf)
                account.title, account.met_at = account.title or str(path), now
                held.add(account)
        self.members |= held
        return self._models.setdefault(model, frozenset(held))
