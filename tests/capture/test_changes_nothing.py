"""Torch's other features give the same bits under a check, and raise no false alarm."""

import copy
import io
import re
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import inplace_magic
from inplace_magic.capture.torch_api.slots import SLOTS_ARE_OPEN
from tests.capture.helpers import (
    assert_identical,
    assert_unchanged_and_quiet,
    checked,
    labelled,
    outcome,
    start_hooks,
)
from tests.versions import needs_torchscript


def small_net():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 2))


def gradients(net, loss):
    loss.backward()
    return [p.grad for p in net.parameters()]


def autocast():
    net = small_net()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = net(torch.randn(5, 4)).float().square().sum() + net(torch.randn(5, 4)).sum()
    return gradients(net, loss)


def functional_transforms():
    def misfit(w, row):
        level = row @ w
        level += 1
        return level.tanh_().sum()

    w, rows = torch.randn(3, 2), torch.randn(4, 3)
    each = torch.func.vmap(torch.func.grad(misfit), (None, 0))(w, rows)
    pure = torch.func.functionalize(misfit)(w, rows[0])
    return [each, pure, torch.func.hessian(misfit)(w, rows[0])]


def forward_mode():
    x = torch.randn(3, requires_grad=True)
    with forward_ad.dual_level():
        y = (forward_ad.make_dual(x, torch.ones(3)) * x).sin()
        y.mul_(2)
        (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        return [*forward_ad.unpack_dual(y), *forward_ad.unpack_dual(slope)]


def double_backward():
    net, x = small_net(), torch.randn(5, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(net(x).tanh().sum(), x, create_graph=True)
    return gradients(net, slope.square().sum())


def gradcheck():
    x = torch.randn(3, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda t: (t * t).sin(), (x,))
    return [torch.tensor(torch.autograd.gradcheck(lambda t: (t * t).exp(), (x,)))]


def compiled(backend):
    def run():
        torch.compiler.reset()
        net = small_net()

        def forward(x):
            hidden = net(x)
            torch._dynamo.graph_break()
            hidden += 1
            return hidden.sigmoid().sum()

        fast = torch.compile(forward, backend=backend)
        return gradients(net, fast(torch.randn(5, 4)) + fast(torch.randn(5, 4)))

    run.__name__ = f"compiled_{backend}"
    return run


def compiled_whole():
    torch.compiler.reset()
    net = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    fast = torch.compile(net, backend="aot_eager", fullgraph=True)
    return gradients(net, fast(torch.randn(2, 3, 4)).square().sum())


def compiled_custom_function():
    class Scaled(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(level, by=2):
            return level * level * by

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])
            ctx.by = inputs[1]

        @staticmethod
        def backward(ctx, upstream):
            return 2 * ctx.by * ctx.saved_tensors[0] * upstream, None

    torch.compiler.reset()
    x = torch.randn(3, requires_grad=True)
    whole = torch.compile(lambda x: Scaled.apply(x, 3).sin(), backend="aot_eager", fullgraph=True)
    (whole(x) + Scaled.apply(x)).sum().backward()
    return [x.grad, torch.func.vmap(torch.func.grad(Scaled.apply))(x.detach())]


def torchscript():
    net = small_net()
    traced = torch.jit.trace(copy.deepcopy(net).eval(), torch.randn(5, 4))
    loss = torch.jit.script(net)(torch.randn(5, 4)).sum() + traced(torch.randn(5, 4)).sum()
    return gradients(net, loss) + [p.grad for p in traced.parameters()]


def inference_mode():
    net, kept = small_net(), torch.ones(5, 2)
    view = kept[0]
    with torch.inference_mode():
        out = net(torch.randn(5, 4))
        out[0] += 1
        kept.add_(out)
    return [out, view, *gradients(net, (net(torch.randn(5, 4)) * kept).sum())]


def sparse():
    weight = torch.randn(3, 2, requires_grad=True)
    links = torch.eye(3).to_sparse()
    links.mul_(2)
    torch.sparse.mm(links, weight).square().sum().backward()
    links.mul_(2)
    return [weight.grad]


def nested():
    found = []
    for layout in (torch.strided, torch.jagged):
        rows = [torch.randn(n, 3, requires_grad=True) for n in (2, 4)]
        batch = torch.nested.as_nested_tensor(rows, layout=layout) * 2
        torch.nested.to_padded_tensor(batch.relu_().sin(), 0.0).sum().backward()
        found += [row.grad for row in rows]
    return found


def meta():
    with torch.device("meta"):
        net = small_net()
        found = gradients(net, net(torch.randn(5, 4)).sum())
    return [torch.tensor(each.shape) for each in found]


def subclass():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.randn(3, requires_grad=True)
    y = x.as_subclass(Logged) * x
    y += 1
    y.exp().sum().backward()
    return [x.grad, torch.tensor(len(seen))]


def wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
    (x * x).relu_().sin().sum().backward()
    return [x.grad.a, x.grad.b]


def own_saved_tensor_hooks():
    packed = []
    net = small_net()

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().to(torch.float16)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.float()):
        hidden = net(torch.randn(5, 4)).sigmoid()
        hidden += 1  # safe, since the hook has made a copy
    return [*gradients(net, hidden.sum()), torch.tensor(len(packed))]


def own_modes():
    seen = []

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is not torch.ops.aten.detach.default:  # autograd's own, under any hook
                seen.append(func)
            return func(*args, **(kwargs or {}))

    net = small_net()
    with Functions(), Kernels():
        found = gradients(net, net(torch.randn(5, 4)).sum())
    return [*found, torch.tensor(len(seen))]


def own_backward_hooks():
    net = small_net()
    net[3].register_full_backward_hook(lambda module, into, out: (into[0] * 2,))
    net[0].weight.register_post_accumulate_grad_hook(lambda p: p.data.sub_(p.grad) is None or None)
    return [*gradients(net, net(torch.randn(5, 4)).sum()), net[0].weight.detach()]


def anomaly_mode():
    net = small_net()
    with torch.autograd.detect_anomaly():
        return gradients(net, net(torch.randn(5, 4)).sum())


def threads():
    net, losses = small_net(), []
    builder = threading.Thread(target=lambda: losses.append(net(torch.ones(5, 4)).sum()))
    builder.start()
    builder.join()
    consumer = threading.Thread(target=(losses[0] + net(torch.randn(5, 4)).sum()).backward)
    consumer.start()
    consumer.join()
    return [p.grad for p in net.parameters()]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert not torch.overrides._get_current_function_mode_stack()
        return torch.full((4,), float(index)).mul_(2)


def loader_workers():
    net = small_net()
    return gradients(net, sum(net(rows).sum() for rows in DataLoader(Rows(), 4, num_workers=1)))


def transformer_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        return [nn.TransformerEncoder(layer, 2).eval()(torch.randn(2, 3, 8), None, padding)]


def recurrent_layers():
    net = nn.ModuleList([nn.LSTM(3, 3), nn.GRU(3, 3)])
    loss = net[1](net[0](torch.randn(4, 2, 3))[0])[0].sum()
    loss.backward(retain_graph=True)
    return gradients(net, loss)


def random_activations():
    x = torch.randn(8, requires_grad=True)
    nn.functional.rrelu(
        nn.functional.rrelu(x, training=True) * 1, 0.1, 0.9, True, True
    ).sum().backward()
    return [x.grad]


def checkpoints():
    net, x = small_net(), torch.randn(5, 4, requires_grad=True)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for reentrant in (True, False, True):
        optimizer.zero_grad()
        loss = sum(checkpoint(net, x, use_reentrant=reentrant).sum() for _ in range(2))
        loss.backward()
        optimizer.step()
    return [p.detach() for p in net.parameters()]


def saved_tensor_identity():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x * weight

        @staticmethod
        def backward(ctx, upstream):
            assert ctx.saved_tensors[0] is weight
            return None, upstream

    weight = nn.Parameter(torch.randn(3))
    Scale.apply(torch.ones(3), weight).sum().backward()
    return [weight.grad]


def swapped_and_pickled():
    net = small_net()
    gradients(net, net(torch.randn(5, 4)).sum())
    torch.utils.swap_tensors(net[0].bias, nn.Parameter(torch.ones(4)))
    first, second = net[0].bias * 2, net[0].bias * 3
    torch.utils.swap_tensors(first, second)
    torch.save(net, stream := io.BytesIO())
    stream.seek(0)
    return [first.detach(), torch.load(stream, weights_only=False)[0].bias.detach()]


def sharded_parameter():
    """As FSDP does it: free the storage after the forward, and fill it again for backward."""
    weight, x = nn.Parameter(torch.randn(3, 3)), torch.randn(2, 3, requires_grad=True)
    shard, storage = weight.detach().clone(), weight.untyped_storage()
    loss = checkpoint(torch.matmul, x, weight, use_reentrant=False).sum() + (x @ weight).sum()
    storage.resize_(0)
    storage.resize_(36)
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(weight):
        weight.copy_(shard)
    loss.backward()
    return [x.grad]


def higher_order_op():
    x = torch.randn(3, requires_grad=True)
    torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,)).sum().backward()
    return [x.grad]


PROGRAMS = [
    *(autocast, functional_transforms, forward_mode, double_backward, gradcheck),
    *(compiled("eager"), compiled("aot_eager"), compiled_whole, torchscript, inference_mode),
    *(sparse, nested, meta, subclass, wrapper_subclass, own_saved_tensor_hooks, own_modes),
    *(own_backward_hooks, anomaly_mode, threads, loader_workers, transformer_fast_path),
    *(recurrent_layers, random_activations, checkpoints, saved_tensor_identity),
    compiled_custom_function,
    *(swapped_and_pickled, sharded_parameter, higher_order_op),
]


def marked(program):
    if program is torchscript:
        return pytest.param(program, marks=needs_torchscript)
    is_compiled = program.__name__.startswith("compiled")
    return pytest.param(program, marks=[pytest.mark.slow] if is_compiled else [])


@pytest.mark.parametrize("mode", ["default", "hooked", "deep"])
@pytest.mark.parametrize(
    "program", list(map(marked, PROGRAMS)), ids=lambda program: program.__name__
)
def test_results_are_bit_equal_and_no_alarm_is_raised(program, mode):
    def run():
        if mode == "hooked":
            start_hooks()
        return program()

    assert_unchanged_and_quiet(run, deep=mode == "deep")


@pytest.mark.slow
def test_code_from_inductor_gives_the_same_bits():
    assert_unchanged_and_quiet(compiled("inductor"))


def spoil(make):
    def run():
        x = make().requires_grad_()
        y = x * 1
        z = y * y
        y.mul_(2)
        z.backward(z.detach())

    return run


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, dtype=torch.bfloat16),
        lambda: torch.ones((), dtype=torch.complex64),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    ],
    ids=["bfloat16", "complex", "meta", "sparse", "nested"],
)
def test_the_error_is_word_for_word_the_same_for_any_tensor(make, deep):
    with warnings.catch_warnings(action="ignore"):
        plain = outcome(spoil(make))
        result, report = checked(spoil(make), deep=deep)
    assert "modified by an inplace operation" in plain
    nested_shape = r"\[torch.FloatTensor .*?(?=, which)"  # C++ prints it as a table
    assert len({re.sub(nested_shape, "", each, flags=re.S) for each in (result, plain)}) == 1
    assert result == plain or "LongTensor{" in plain
    assert labelled(report, "write") == ["y.mul_(2)"]


@pytest.mark.parametrize("deep", [False, True])
def test_the_error_is_word_for_word_the_same_for_an_ops_second_result(deep):
    def program():
        _, mean = torch.var_mean(torch.ones(2, 3, requires_grad=True), 0)
        loss = mean.sin().sum()
        mean.detach().add_(1)
        loss.backward()

    assert checked(program, deep=deep)[0] == outcome(program)


def test_anomaly_modes_hint_is_kept():
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        program = spoil(lambda: torch.ones(2))
        assert_identical(checked(program)[0], outcome(program))


def test_a_fault_inside_a_transform_is_located():
    def loss(w):
        gate = w.sigmoid()
        gate += 1
        return gate.sum()

    def program():
        return torch.func.grad(loss)(torch.ones(2))

    result, report = checked(program)
    assert result == outcome(program)
    # torch 2.9 does not show which tensor a node's error is about.
    assert labelled(report, "write") == (["gate += 1"] if SLOTS_ARE_OPEN else [])


def test_warnings_keep_their_places_and_their_number():
    def program():
        for _ in range(2):
            torch.tensor(torch.ones(1))
            torch.tensor(torch.ones(1))
            nn.functional.softmax(torch.ones(1))
            nn.functional.mse_loss(torch.ones(2, 1), torch.ones(2))

    def places(run):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            run()
        return [(each.filename, each.lineno, str(each.message)) for each in caught]

    plain = places(program)
    assert len(plain) == 4
    assert places(inplace_magic.check()(program)) == plain


def test_a_traceback_has_none_of_our_frames():
    with pytest.raises(RuntimeError) as caught, inplace_magic.check(deep=True):
        torch.ones(2, 3, requires_grad=True) @ torch.ones(2, 3)
    assert [entry.path.name for entry in caught.traceback] == ["test_changes_nothing.py"]


def test_a_healthy_graph_gets_no_hooks():
    with inplace_magic.check():
        x = torch.ones(2, requires_grad=True)
        y = x.sin()
        y += 1
    assert y.grad_fn.next_functions[0][0]._saved_self is x


def test_a_subclass_sees_only_the_users_ops_when_its_leaf_is_updated():
    class Logged(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

        def __init__(self, inner):
            self.inner = inner

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            plain = [each.inner if isinstance(each, Logged) else each for each in args]
            return Logged(func(*plain, **(kwargs or {})))

    def ops_of_an_update():
        weight = Logged(torch.ones(3)).requires_grad_()
        loss = weight + 1
        seen.clear()
        with torch.no_grad():
            weight.add_(1)
        assert loss.requires_grad
        return list(seen)

    seen = []
    assert checked(ops_of_an_update)[0] == ops_of_an_update() == [torch.ops.aten.add_.Tensor]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_leaf_can_be_updated_while_its_graph_lives():
    def program():
        weight = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], requires_grad=True)
        copied = weight.clone()
        with torch.no_grad():
            weight.mul_(2)
        return [*weight.unbind(), *copied.unbind()]

    assert not assert_unchanged_and_quiet(program).notes
