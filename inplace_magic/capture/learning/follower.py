"""Follows values that have no graph, from the call that cut them off to the backward they reach.

Until some call cuts, it hears only of the calls that make no node. From then on it hears of every
call, for as long as a marked value lives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from inplace_magic.capture.calls.recorder import CallRecorder
from inplace_magic.capture.calls.sites import Call, Site, calling_frame, outward_from
from inplace_magic.capture.evidence.names import describe
from inplace_magic.capture.evidence.outline import UNMARKED, Mark, Strand
from inplace_magic.capture.learning.culprits import Loss, Origin
from inplace_magic.capture.learning.ledger import Ledger
from inplace_magic.capture.learning.window import (
    MAX_RUNS,
    MAX_STRANDS,
    GradMode,
    Makers,
    Marks,
    Origins,
    Replacements,
    Strands,
    Window,
    node_behind,
)
from inplace_magic.capture.torch_api import cuts, modes, nodes, tensors
from inplace_magic.capture.torch_api.nodes import Node
from inplace_magic.capture.torch_api.ops import Args, Kwargs, tensors_in
from inplace_magic.trace import Items, Way

_ESCAPE_LASTS = 2  # backwards, for which a number that was given out may come back
_SPENT = "inplace_magic_spent"  # in the metadata of a node that a backward has started from


class Follower:
    """The cuts, the results and the losses of the window that is open."""

    def __init__(self, calls: CallRecorder, ledger: Ledger) -> None:
        self.calls = calls
        # Gives the running call. It makes no node, so it must not count as a part of an iteration.
        self.place = calls.glimpse
        self.ledger = ledger
        self.replacements = Replacements()
        self.parameters = ledger.parameters
        self.window = Window(self._end_window)
        self.grad_mode = GradMode()
        self.marks = Marks()
        self.makers = Makers(self.place)
        self.follows = False  # it must hear of the calls that make nodes too
        self.before_close: Callable[[], None] = lambda: None
        self.hidden: int | None = None  # inside a custom Function: the parameters that it has read
        self._begin_window()
        calls.on_several = self._after_several
        calls.tracker.on_new_site = self._at_new_site

    def _begin_window(self) -> None:
        self.marks.clear()
        self.makers.marks.clear()
        self.makers.every.clear()
        self.origins = Origins()
        self.strands = Strands(self.calls, self.parameters, self.marks, self.window)
        self.losses: list[Loss] = []
        self.results: list[tuple[Strand, int]] = []  # each with the count of losses before it
        self._latest_backwards: dict[Site, int] = {}
        self._unrecorded: Origin | None = None  # stands for the ops since grad mode went off
        self.latest_backward: Call | None = None
        self._escape_lasts = 0
        # The very floats that `item` gave, by id. One that is kept in an attribute is known again.
        self._numbers: dict[int, tuple[float, Mark]] = {}

    def _end_window(self) -> None:
        self.before_close()
        self.parameters.drop_dead()
        self._begin_window()

    def _at_new_site(self, site: Site) -> None:
        """New code is running, whose first backward may fail."""
        if site.op not in ("step", "backward"):
            self.window.open()

    def close(self) -> None:
        """Drop every weak reference, since `swap_tensors` refuses a tensor that has one."""
        self.replacements.of.clear()
        self.parameters.forget_all()
        self.window.is_open = False
        self._begin_window()

    def forget(self, *given: Tensor) -> None:
        self.marks.forget(*given)
        self.makers.marks.forget(*given)
        self.parameters.forget(*given)
        for tensor in given:
            self.replacements.of.pop(tensor, None)

    def settle(self) -> None:
        """Close the window if its budget is spent, and choose which calls to hear of."""
        window = self.window
        if window.is_spent or self.origins.is_full:
            window.close()
        self.follows = bool(self.marks or self._escape_lasts or window.holders)

    def may_concern(self, args: Args, kwargs: Kwargs) -> bool:
        """For a call that has made nodes. Marks that are in the graph already need no help."""
        if self.window.holders or self._escape_lasts:
            return True
        self.window.count_calls(1)
        return any(map(self.marks.may_be_on, (*args, *kwargs.values())))

    def after_call(
        self,
        name: str,
        args: Args,
        kwargs: Kwargs,
        result: Any,
        written: Sequence[Tensor] = (),
        way: Way | None = None,
    ) -> None:
        if self.grad_mode.is_for_a_step and not torch.is_grad_enabled():
            return
        self.window.count_calls(1, evaluates=self._unrecorded is not None)
        inputs = cuts.inputs_of(name, args, kwargs)
        if self.hidden is not None:
            for given in inputs:
                if given.requires_grad and node_behind(given) is None:
                    self.hidden |= self.strands.behind([given])[1]
            return
        self.makers.after_call(name, inputs, result)
        way = way or cuts.WAYS.get(name)
        live = [given for given in inputs if _is_live(given) and not _is_among(given, written)]
        if not (live or self.follows):
            return
        mark = UNMARKED
        if self.follows:
            mark = self._mark_of(inputs)
            self._note_uses(name, args, kwargs, inputs, written)
        if way in ("number", "numpy"):
            self._escape(name, way, live, mark, result)
            return
        if name in cuts.PRINTS:
            self._note_printed(live)
            return
        results = [tensor for tensor in tensors_in(result) if not _is_among(tensor, inputs)]
        results += written
        if not results or not (inputs or way):
            return
        if self._escape_lasts:
            mark = mark.joined(self._entry(name, way, args, kwargs, inputs))
        loose = []
        for each in results:
            node = node_behind(each) if each.requires_grad and torch.is_grad_enabled() else None
            if node is None:
                loose.append(each)
            elif mark.origins or self.window.holders:
                self._into_graph(self.strands.of(node), mark, inputs)
        # What is only broadcast along with them is cut from nothing.
        keeps_a_graph = any(tensor.requires_grad for tensor in (*tensors_in(result), *written))
        if live and keeps_a_graph and torch.is_grad_enabled():
            loose = [result for result in loose if tensors.base_of(result) is None]
        if loose and self._is_only_loaded(loose[0], live, mark):
            return
        if loose and (live or mark.origins):
            way = way or _way_of(loose[0], inputs, is_live=bool(live))
            if way is not None:
                mark = self._cut(name, way, live, mark, _items(name, args, loose[0]))
            self.marks.add(mark, *loose)

    def _is_only_loaded(self, result: Tensor, live: list[Tensor], mark: Mark) -> bool:
        """`module.to` and `load_state_dict` give a parameter values that nothing has computed."""
        if live or not isinstance(result, torch.nn.Parameter):
            return False
        return not mark.parameters & ~(1 << self.parameters.number(result))

    def _after_several(self, name: str, result: Any) -> None:
        """A call has made nodes, and given more than a tensor: perhaps values and their indices."""
        if not self.window.is_open or self.hidden is not None or modes.in_transform():
            return
        every = list(tensors_in(result))
        live = [each for each in every if each.requires_grad]
        # An input that is only broadcast along with the others was an integer before.
        loose = [x for x in every if not _can_have_gradient(x) and tensors.base_of(x) is None]
        if live and loose:
            self.marks.add(self._cut(name, "integer", live, UNMARKED), *loose)
            self.settle()

    def before_detach(self, tensor: Tensor) -> None:
        """`detach_` takes the node off its own argument."""
        if tensor.requires_grad:
            self.marks.add(self._cut("detach_", "detach", [tensor], UNMARKED), tensor)

    def before_flag(self, tensor: Tensor, requires_grad: bool) -> None:
        if requires_grad == tensor.requires_grad or not tensor.is_leaf:
            return
        if torch.nn.parameter.is_lazy(tensor):
            return
        if not requires_grad:
            self.marks.add(self._cut("requires_grad", "frozen", [tensor], UNMARKED), tensor)
        elif isinstance(tensor, torch.nn.Parameter):
            self.marks.forget(tensor)  # it thaws
        else:
            mark = self._mark_of([tensor])
            self.marks.add(self._cut("requires_grad", "forced", [], mark), tensor)

    def after_function(self, function: type, args: Args, result: Any, read: int) -> None:
        """A custom Function is one call. `read` are the parameters that its forward has used."""
        name = function.__name__
        if self.hidden is not None:
            self.hidden |= read
        self.after_call(name, args, {}, result)
        if self.hidden is not None or not (read and nodes.is_checkpoint_function(function)):
            return
        results = [tensor for tensor in tensors_in(result) if _can_have_gradient(tensor)]
        for each in results:
            node = node_behind(each)
            if node is not None:
                self.strands.of(node).parameters |= read  # its backward will reach them
        if not any(tensor.requires_grad for tensor in tensors_in(args)):
            origin = self.origins.at(self.place(name), "checkpoint")
            origin.parameters |= read
            self.marks.add(Mark(origin.bit, read), *results)

    def after_derivative(self, outputs: Sequence[Tensor], gradients: Any, call: Call) -> None:
        """`autograd.grad` has given gradients that have no graph."""
        origin = self.origins.at(call, "derivative")
        self.marks.add(self._through(origin, outputs, UNMARKED), *tensors_in(gradients))

    def loss_of(self, outputs: Sequence[Tensor], call: Call) -> Loss:
        loss = Loss(call, self._latest_backwards.get(call.site, 0), self._mark_of(outputs))
        loss.strands, loss.parameters = self.strands.behind(outputs)
        for strand in loss.strands:
            strand.is_used = True
            loss.mark = loss.mark.joined(strand.mark)
        return loss

    def after_backward(self, call: Call, loss: Loss | None, spent: Sequence[Node]) -> None:
        for root in spent:
            root.metadata[_SPENT] = True
        if loss is not None:
            self.losses.append(loss)
        self._latest_backwards[call.site] = call.time
        if spent:
            self.latest_backward = call
        self._escape_lasts = max(self._escape_lasts - 1, 0)
        self._unrecorded = None
        self.origins.after_backward()

    def before_grad_switch(self, enabled: bool, frame: FrameType) -> None:
        self._unrecorded = None
        if enabled:
            self.grad_mode.went_on(frame)
        else:
            self.grad_mode.went_off(frame)

    def take_in_results(self, results: Iterable[Tensor]) -> None:
        """Those that are still alive, where not every result has been followed."""
        for node in filter(None, map(node_behind, results)):
            self.results.append((self.strands.of(node), -1))

    def _mark_of(self, inputs: Sequence[Tensor]) -> Mark:
        """A view shows what has been written to its base since."""
        return self.marks.of([*inputs, *map(tensors.base_of, inputs)])

    def _note_uses(
        self, name: str, args: Args, kwargs: Kwargs, inputs: list[Tensor], written: Sequence[Tensor]
    ) -> None:
        origins = self.origins
        origins.written |= self._mark_of(written).origins
        target = cuts.target_of(name, args, kwargs)
        if isinstance(target, Tensor):
            origins.as_target |= self._mark_of([target]).origins
            origins.as_input |= self._mark_of([x for x in inputs if x is not target]).origins
        elif name in cuts.COMPARING and any(map(_is_live, inputs)):
            fixed = self._mark_of([given for given in inputs if not given.requires_grad]).origins
            if "sub" in name:
                origins.subtracted |= fixed
            else:
                origins.multiplied |= fixed
        for each in written:
            base = tensors.base_of(each)
            if base is not None and not base.requires_grad:
                self.marks.add(self._mark_of(inputs), base)

    def _into_graph(self, strand: Strand, mark: Mark, inputs: list[Tensor]) -> None:
        strand.take_in(mark)
        if self.window.holders:
            strand.meets_data |= _has_data(inputs)
            self.results.append((strand, len(self.losses)))

    def _note_printed(self, live: list[Tensor]) -> None:
        if self.window.holders:
            for node in filter(None, map(node_behind, live)):
                self.strands.of(node).is_cut = True

    def _escape(self, name: str, way: Way, live: list[Tensor], mark: Mark, result: Any) -> None:
        if mark.origins or live:
            mark = self._cut(name, way, live, mark)
            self._escape_lasts = _ESCAPE_LASTS
            if name == "item" and type(result) is float:
                self._numbers[id(result)] = result, mark

    def _entry(
        self, name: str, way: Way | None, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Mark:
        """No mode sees `from_numpy` or `FloatTensor`, so any tensor of unknown descent counts."""
        strangers = [x for x in inputs if not x.requires_grad and not self._mark_of([x]).origins]
        has_number = any(isinstance(each, float | int) for each in (*args, *kwargs.values()))
        if not (strangers or has_number or way == "tensor"):
            return UNMARKED
        entry = self.origins.at(self.place(name), "tensor", is_entry=True)
        entry.took_array |= any(type(argument).__name__ == "ndarray" for argument in args)
        entry.took_array |= any(map(_lies_in_array, strangers))
        mark = Mark(entry.bit)
        for argument in args:
            if id(argument) in self._numbers:
                mark = mark.joined(self._numbers[id(argument)][1])
        return mark

    def _cut(self, name: str, way: Way, live: list[Tensor], mark: Mark, items: Items = "") -> Mark:
        is_unrecorded = way in ("grad-mode", "inference")
        origin = self._unrecorded
        if origin is None or origin.way != way or self._has_left(origin):
            origin = self.origins.at(self.place(name), way)
            origin.switch = self.grad_mode.switch if way == "grad-mode" else None
        if is_unrecorded:
            self._unrecorded = origin
        given = describe(live[0]) if live else None
        if not origin.runs:
            origin.given, origin.items = given, items
        elif (origin.given, origin.items) != (given, items):
            origin.given, origin.items = None, ""
        origin.runs += 1
        if origin.runs > MAX_RUNS and not is_unrecorded:
            self.window.spend()
        return self._through(origin, live, mark)

    def _has_left(self, origin: Origin) -> bool:
        """Whether the function that switched grad mode off has returned since this origin."""
        if origin.switch is None:
            return False
        code = origin.switch.code
        was_inside = any(each is code for each, _ in origin.call.site.frames)
        return was_inside and not any(x.f_code is code for x in outward_from(calling_frame()))

    def _through(self, origin: Origin, live: Sequence[Tensor], mark: Mark) -> Mark:
        first_node = 0
        # To copy the outline of a carried state's graph would cost more than the iteration.
        if self.latest_backward is not None and not self.window.holders:
            first_node = self.latest_backward.first_node
        strands, behind = self.strands.behind(live, first_node)
        for strand in strands:
            strand.is_cut = True
            mark = mark.joined(strand.mark)
        origin.strands += strands[: MAX_STRANDS - len(origin.strands)]
        origin.parameters |= behind
        origin.before = origin.before.joined(mark)
        return mark.joined(Mark(origin.bit, behind))


def _way_of(result: Tensor, inputs: list[Tensor], *, is_live: bool) -> Way | None:
    """None for an op that would pass a gradient on, if its input had a graph."""
    if torch.is_inference_mode_enabled():
        return "inference"
    if not torch.is_grad_enabled():
        return "grad-mode"
    if not _can_have_gradient(result):
        return "integer" if any(map(_can_have_gradient, inputs)) else None
    return "op" if is_live else None


def _can_have_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_live(tensor: Tensor) -> bool:
    """A loss that has had its backward is only being logged."""
    if not tensor.requires_grad or torch.nn.parameter.is_lazy(tensor):
        return False
    node = node_behind(tensor)
    return node is None or _SPENT not in node.metadata


def _is_among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is each for each in others)


def _lies_in_array(tensor: Tensor) -> bool:
    return tensors.is_dense(tensor) and not tensors.owns_its_memory(tensor)


def _has_data(inputs: list[Tensor]) -> bool:
    """A tensor in the very shape of a parameter is its mask, its gradient or an earlier copy."""
    shapes = [describe(given).shape for given in inputs if given.requires_grad and given.is_leaf]
    for given in inputs:
        if not given.requires_grad and given.dim() and describe(given).shape not in shapes:
            return True
    return False


def _items(name: str, args: Args, result: Tensor) -> Items:
    if name not in ("tensor", "as_tensor") or not args:
        return ""
    given = args[0]
    every = given if type(given) in (list, tuple) else [given]
    items = [item for item in every if type(item) not in (int, float)]
    for item in items:
        if not isinstance(item, Tensor):
            return ""
        if (item.dtype, item.device) != (result.dtype, result.device):
            return ""
    if isinstance(given, Tensor):
        return "tensor"
    shapes = {describe(item).shape for item in items}
    if len(items) < len(every):
        is_default = result.is_cpu and result.dtype == torch.get_default_dtype()
        return "mixed" if shapes == {()} and is_default else ""
    if shapes == {()}:
        return "scalars"
    return "singles" if shapes == {(1,)} else ""
