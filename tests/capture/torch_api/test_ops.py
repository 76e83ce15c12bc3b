"""The op table, against the functions that a mode is really given and the writes that they make."""

import pytest
import torch
from torch.nn import functional

from inplace_magic.capture.torch_api import ops
from tests.capture.torch_api.samples import leaf


def first_call(action, *tensors):
    """The row and the arguments of the first call that reaches a mode. The call is not run."""

    class Reached(Exception):
        pass

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append((func, args, kwargs or {}))
            raise Reached

    calls = []
    with pytest.raises(Reached), Spy():
        action(*tensors)
    func, args, kwargs = calls[0]
    return ops.classify(func), args, kwargs


def assert_writes_as_its_row_says(op, action, tensors, args, kwargs):
    """It changes just the tensors that the row names, and moves no version if it has a route."""
    before = [tensor.clone() for tensor in tensors]
    declared = set(map(id, op.written(args, kwargs)))
    action()
    changed = [new for old, new in zip(before, tensors, strict=True) if not torch.equal(old, new)]
    assert set(map(id, changed)) == declared
    assert all((tensor._version == 0) == (op.route is not None) for tensor in changed)
    return changed


def statement(code):
    compiled = compile(code, "<statement>", "exec")
    names = {"torch": torch, "functional": functional}
    return lambda a, b: exec(compiled, {**names, "a": a, "b": b})


OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"]
WRITES = [
    *(f"a {operator}= b" for operator in OPERATORS),
    "a[0] = 1",
    "a.data = b",
    "a.copy_(b)",
    "torch.add(b, b, out=a)",
    "torch.relu_(a)",
    "functional.relu(a, inplace=True)",
    "functional.hardtanh(input=a, inplace=True)",
    "torch.nn.init.constant_(a, 1)",
    "torch._foreach_add_([a, b], 1)",
    "torch.ops.aten.mul_(a, b)",
    "torch.ops.aten.mul_.Tensor(a, b)",
]
READS = ["a + b", "functional.relu(a)", "a.sort()", "a.share_memory_()", "torch.ops.aten.mul(a, b)"]


@pytest.mark.parametrize("code", WRITES + READS)
def test_a_call_writes_to_what_its_row_says(code):
    dtype = torch.int64 if any(sign in code for sign in "&|^<>") else torch.float32
    tensors = [torch.tensor([-13, 22], dtype=dtype), torch.tensor([2, 3], dtype=dtype)]
    run = statement(code)
    op, args, kwargs = first_call(run, *tensors)
    changed = assert_writes_as_its_row_says(op, lambda: run(*tensors), tensors, args, kwargs)
    assert bool(changed) == (code in WRITES)


def test_a_fused_step_writes_without_moving_a_version():
    weight, gradient = torch.ones(2), torch.ones(2)
    settings = {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.1, "dampening": 0.0}
    settings |= {"nesterov": False, "maximize": False, "is_first_step": False}
    op = ops.classify(torch._fused_sgd_)
    torch._fused_sgd_([weight], [gradient], [], **settings)
    assert op.route == "fused"
    assert op.written(([weight], [gradient], []), settings)[0] is weight
    assert (weight[0] < 1, weight._version) == (True, 0)


def embedding(on):
    return torch.tensor([[0, 1]]), torch.full((2, 3), 5.0), None, 1.0 if on else None


def functional_norm(on):
    return torch.rand(2, 3, 4), torch.zeros(3), torch.ones(3), None, None, on


def builtin_norm(on):
    return torch.rand(2, 3, 4), None, None, torch.zeros(3), torch.ones(3), on, 0.1, 1e-5


HIDDEN_WRITES = {
    functional.embedding: embedding,
    functional.embedding_bag: embedding,
    functional.instance_norm: functional_norm,
    functional.batch_norm: functional_norm,
    torch.instance_norm: lambda on: (*builtin_norm(on), False),
    torch.batch_norm: lambda on: (*builtin_norm(on), False),
    torch.native_batch_norm: builtin_norm,
    torch.ops.aten.native_batch_norm.default: builtin_norm,
}


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize(
    "function",
    [*ops._HIDDEN_WRITES, torch.ops.aten.native_batch_norm.default],
    ids=lambda function: f"{function.__module__}.{function.__name__}",
)
def test_each_hidden_write_happens_just_when_its_switch_is_on(function, on):
    given = HIDDEN_WRITES[function](on)
    op, args, kwargs = first_call(function, *given)
    tensors = list(ops.tensors_in(given))
    changed = assert_writes_as_its_row_says(op, lambda: function(*given), tensors, args, kwargs)
    assert bool(changed) == on


ROLES = {
    "a.sin()": "compute",
    "a.mT": "compute",
    "a.shape": "inspect",
    "a.size()": "inspect",
    "a.requires_grad_()": "switch",
    "a.data": "switch",
    "a.backward()": "backward",
    "torch.autograd.grad(a, b)": "backward",
    "a.data = b": "rebind",
    "a.numpy()": "expose",
    "a.__array__()": "expose",
    "a.__dlpack__()": "expose",
    "a.data_ptr()": "expose",
    "torch.ops.higher_order.cond(True, torch.sin, torch.cos, (a,))": "higher-order",
}


@pytest.mark.parametrize("code", ROLES)
def test_a_call_reaches_a_mode_as_a_function_of_its_role(code):
    op, _, _ = first_call(statement(code), leaf(2, 2), leaf(2, 2))
    assert op.role == ROLES[code]


def test_only_torchs_own_functions_are_plain_and_remembered():
    def stranger(tensor):
        return tensor

    op = ops.classify(torch.sin)
    assert (op.name, op.plain, op.targets) == ("sin", True, None)
    assert ops.known[torch.sin] is op
    assert ops.classify(stranger) == ops.Op("stranger", "unknown")
    assert stranger not in ops.known


def test_a_collective_writes_to_its_first_argument():
    tensor = torch.ones(2)
    op, args, kwargs = first_call(torch.distributed.all_reduce, tensor)
    assert (op.written(args, kwargs)[0] is tensor, op.route) == (True, "fused")
    assert op.role == "collective"


def test_a_broadcast_of_buffers_writes_to_the_argument_that_torch_calls_tensors():
    buffer = torch.ones(2)
    signature = torch.distributed._broadcast_coalesced.__doc__.partition("\n")[0]
    assert signature.split(", ")[1].startswith("tensors:")
    assert ops.BUFFER_BROADCAST.written((None, [buffer], 1), {})[0] is buffer


def test_tensors_are_found_in_nested_arguments():
    first, second, third = leaf(), leaf(), leaf()
    found = ops.tensor_arguments((1, [first, (second,)]), {"other": third})
    assert list(map(id, found)) == [id(first), id(second), id(third)]
    assert ops.first_argument((first,), {"other": second}) is first
    assert ops.first_argument((), {"input": second}) is second


@pytest.mark.parametrize("part", ops.PART_ASSIGNMENTS)
def test_assigning_a_part_writes_through_a_view(part):
    number = torch.ones(2, dtype=torch.cfloat, requires_grad=True) * 2
    setattr(number, part, torch.ones(2))
    assert (number._version, number.grad_fn.name().endswith("CopySlices")) == (1, True)
    assert ops.PART_ASSIGNMENTS[part].name in ops.THROUGH_A_VIEW


@pytest.mark.parametrize("index", [0, (..., slice(1), None), [0], torch.tensor([0])])
def test_assigning_a_slice_saves_nothing(index):
    table, value, saved = torch.ones(2, 2), torch.ones(1, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        table[index] = value
    op = ops.classify(torch.Tensor.__setitem__)
    assert ops.assigns_a_slice(op, (table, index, value)) == (not saved)


aten = torch.ops.aten


def test_schemas_declare_the_written_arguments():
    assert ops.written_arguments(torch.Tensor.add_, "add_") == {(0, "self")}
    assert not ops.written_arguments(torch.add, "add")


def test_an_operator_is_asked_for_its_own_schemas():
    assert ops.written_arguments(aten.add_.Tensor, "") == {(0, "self")}
    assert ops.written_arguments(aten._foreach_add_, "") == {(0, "self")}
    assert not ops.written_arguments(aten.add.out, "")  # a keyword, which the table reads
    statistics = {(3, "running_mean"), (4, "running_var")}
    assert ops.written_arguments(aten._native_batch_norm_legit.default, "") == statistics


def test_torchscripts_sorting_of_a_list_is_no_write_to_a_tensor():
    assert not ops.written_arguments(torch.sort, "sort")
    assert not ops.written_arguments(aten.sort, "sort")


def test_operators_are_told_from_functions():
    assert ops.is_operator(aten.add)
    assert ops.is_operator(aten.add.Tensor)
    assert not ops.is_operator(torch.add)
    assert ops.classify(torch.ops.higher_order.cond).role == "higher-order"
    assert ops.classify(aten.add).role == "compute"


@pytest.mark.parametrize(
    "code", ["x.bernoulli_()", "torch.poisson(x)", "functional.dropout(x)", "x.exp()", "x.mul_(2)"]
)
def test_an_op_draws_just_if_it_moves_the_generator(code):
    def action(x):
        return eval(code, globals(), {"x": x})

    op, _, _ = first_call(action, torch.ones(8))
    before = torch.get_rng_state()
    action(torch.ones(8))
    assert op.draws == (not torch.equal(before, torch.get_rng_state()))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("__setitem__", (slice(1, 3), 1.0)),
        ("index_put_", ((torch.tensor([2]),), torch.ones(3))),
        ("index_copy_", (0, torch.tensor([1, 3]), torch.ones(2, 3))),
        ("index_add_", (1, torch.tensor([2]), torch.ones(4, 1))),
        ("index_fill_", (0, torch.tensor([0]), 1.0)),
        ("scatter_", (0, torch.tensor([[3, 0]]), 1.0)),
        ("scatter_add_", (1, torch.tensor([[2], [0]]), torch.ones(2, 1))),
        ("fill_", (1.0,)),
    ],
)
def test_the_written_part_is_just_what_changes(name, arguments):
    target = torch.zeros(4, 3)
    getattr(target, name)(*arguments)
    part = ops.written_part(ops.Op(name), (target, *arguments), target)
    assert part.all() and part.numel() == target.count_nonzero()


def test_pointwise_ops_are_known_by_their_tags():
    assert all(map(ops.is_pointwise, ["sqrt", "mul_", "__truediv__"]))
    assert not any(map(ops.is_pointwise, ["softmax", "sum", "Unknown"]))


def test_a_scaler_hands_its_scale_to_the_update():
    scaler, weight, seen = torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True), {}

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen[ops.classify(func).name] = ops.classify(func).written(args, kwargs or {})
            return func(*args, **(kwargs or {}))

    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    with Noting():
        scaler.update()
    assert seen[ops.SCALE_UPDATE][0].item() == scaler.get_scale()


def test_only_the_empty_factories_are_uninitialised():
    functions = torch.empty, torch.empty_like, torch.Tensor.new_empty, torch.zeros_like
    names = [ops.classify(function).name for function in functions]
    assert list(map(ops.is_uninitialised, names)) == [True, True, True, False]
