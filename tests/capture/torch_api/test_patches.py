"""Torch really calls each attribute that we replace, and gets its own back afterwards."""

import inspect
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from inplace_magic.capture.torch_api import patches
from tests.capture.torch_api.samples import Product, leaf
from tests.versions import needs_torchscript

OPTIMIZERS = [each for each in vars(torch.optim).values() if isinstance(each, type)]
NEVER_FREED = []


def calls_of(target, action):
    """The positional arguments with which torch calls the target, as `action` runs."""

    def spying(original):
        def spy(*args, **kwargs):
            calls.append(args)
            return original(*args, **kwargs)

        return spy

    calls = []
    before = vars(target.owner()).get(target.name)
    with patches.patched({target: spying}):
        action()
    assert vars(target.owner()).get(target.name) is before
    return calls


def test_both_kinds_of_backward_enter_the_engine_once():
    weight = leaf()
    assert len(calls_of(patches.ENGINE, weight.sum().backward)) == 1
    assert len(calls_of(patches.ENGINE, lambda: torch.autograd.grad(weight.sum(), weight))) == 1
    assert not patches.ENGINE.optional


def test_a_custom_function_is_applied_through_the_target():
    installed = patches.Patches({patches.FUNCTION_APPLY: lambda _: classmethod(lambda *args: args)})
    left, right = leaf(), leaf()
    installed.install("test")
    try:
        function, *arguments = Product.apply(left, right)
    finally:
        installed.uninstall("test")
    assert (function, len(arguments)) == (Product, 2)
    assert Product.apply(left, right).grad_fn is not None


def test_a_transformers_fast_path_asks_whether_there_is_an_override():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    with torch.no_grad():
        assert calls_of(patches.HAS_TORCH_FUNCTION, lambda: layer(torch.ones(1, 2, 4)))


def test_converting_a_module_can_swap_its_tensors():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert len(calls_of(patches.SWAP_TENSORS, nn.Linear(1, 1).double)) == 2
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_fsdp_frees_a_storage_by_resizing_it():
    import torch.distributed._functional_collectives  # which `_free_storage` takes for granted
    from torch.distributed.utils import _free_storage

    tensor = torch.ones(3)
    ((storage, size),) = calls_of(patches.RESIZE_STORAGE, lambda: _free_storage(tensor))
    assert (storage is tensor.untyped_storage(), size) == (True, 0)


def test_distributed_data_parallel_broadcasts_its_buffers_before_a_forward(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3))
        (args,) = calls_of(patches.BROADCAST_BUFFERS, lambda: model(leaf(2, 3)))
    finally:
        torch.distributed.destroy_process_group()
    assert args[1][0] is model.module.running_mean


def test_a_warning_from_torch_is_shown_through_the_target():
    with warnings.catch_warnings(record=True, action="always"):
        ((warning,),) = calls_of(patches.SHOW_WARNING, lambda: leaf().exp().grad)
    assert "not a leaf" in str(warning.message)


def updating_with(target, weight):
    if target.module.endswith("clip_grad"):
        return lambda: nn.utils.clip_grad_norm_([weight], 0.1)
    (kind,) = [kind for kind in OPTIMIZERS if kind.__module__ == target.module]
    return kind([weight], lr=0.1).step


@pytest.mark.parametrize("target", patches.PARAMETER_UPDATES, ids=lambda target: target.name)
def test_an_update_leaves_the_gradients_alone_unless_its_keywords_say_otherwise(target):
    (kind,) = [kind for kind in OPTIMIZERS if kind.__module__ == target.module]
    flags = ("foreach", "fused", "maximize", "nesterov", "centered", "amsgrad")
    settings = dict.fromkeys(flags, True) | {"weight_decay": 0.1, "momentum": 0.9}
    names = [name for name in settings if name in inspect.signature(kind).parameters]
    for chosen in itertools.product((False, True), repeat=len(names)):
        keywords = {name: settings[name] for name in itertools.compress(names, chosen)}
        lacks_momentum = "nesterov" in keywords and "momentum" not in keywords
        if lacks_momentum or {"foreach", "fused"} <= keywords.keys():
            continue  # torch refuses these
        weight = leaf()
        weight.grad = torch.ones(3)
        optimizer = kind([weight], lr=0.1, **keywords)
        optimizer.step()
        (args,) = calls_of(target, optimizer.step)
        assert args[1][0] is weight.grad
        if not patches.writes_to_gradients(keywords):
            assert (weight.grad._version, weight.grad.tolist()) == (0, [1, 1, 1]), keywords


def test_a_fused_update_takes_the_scale_off_the_gradients_themselves():
    weight = leaf()
    weight.grad = torch.ones(3)
    optimizer = torch.optim.Adam([weight], fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(0.0)
    module = inspect.getmodule(torch.optim.Adam)
    with mock.patch.object(module, "adam", wraps=module.adam) as update:
        optimizer.step()
    assert weight.grad.tolist() == [0.5, 0.5, 0.5]
    assert patches.writes_to_gradients(update.call_args.kwargs)


@pytest.mark.parametrize(
    "target", [*patches.PARAMETER_UPDATES, patches.CLIP_GRADIENTS], ids=lambda target: target.name
)
def test_an_update_is_given_the_parameters_first_and_makes_all_of_the_writes(target):
    weight = leaf()
    weight.grad = torch.ones(3)
    update = updating_with(target, weight)
    skipped = patches.Patches({target: lambda _: lambda *args, **kwargs: None})
    skipped.install("test")
    try:
        update()
    finally:
        skipped.uninstall("test")
    assert (weight._version, weight.grad._version) == (0, 0)
    (args,) = calls_of(target, update)
    assert type(args[0]) is list
    assert args[0][0] is weight
    assert weight._version + weight.grad._version > 0


def test_an_attribute_is_ours_until_its_last_user_leaves():
    target = patches.Attribute("torch", "resize_", "UntypedStorage")
    assert target.holder == target.owner().__name__
    original = torch.UntypedStorage.resize_
    installed = patches.Patches({target: lambda _: "ours"})
    assert list(installed.wraps) == [target]
    try:
        installed.install("first")
        installed.install("second")
        installed.uninstall("first")
        assert torch.UntypedStorage.resize_ == "ours"
    finally:
        installed.uninstall("second")
    assert torch.UntypedStorage.resize_ is original


def test_a_double_passes_for_its_builtin_in_both_compilers_tables():
    from torch._dynamo.variables import TorchInGraphFunctionVariable
    from torch.jit._builtins import _find_builtin

    builtin = torch.overrides.has_torch_function
    double = patches.BuiltinDouble(builtin, lambda _: "ours")
    NEVER_FREED.append(double)
    assert double(()) == "ours"
    assert builtin in {double: None}
    assert double in TorchInGraphFunctionVariable._get_handlers()
    assert _find_builtin(double) == "aten::has_torch_function"


def test_assigning_a_real_part_passes_through_setattr():
    number = torch.zeros(2, dtype=torch.cfloat)
    ((tensor, name, _),) = calls_of(patches.SET_ATTRIBUTE, lambda: setattr(number, "real", 1.0))
    assert (tensor is number, name, number.real.tolist()) == (True, "real", [1, 1])


def test_a_slot_is_given_hooks_through_the_target():
    result = leaf().sin()
    raw = result.grad_fn._raw_saved_self
    assert calls_of(patches.REGISTER_SLOT_HOOKS, lambda: raw.register_hooks(torch.clone, abs))


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_scripted_functions_and_modules_are_called_through_the_targets():
    of_functions, of_methods = patches.SCRIPT_CALLS
    function = torch.jit.trace(torch.sin, torch.ones(1))
    module = torch.jit.script(nn.Tanh())
    ((called, _),) = calls_of(of_functions, lambda: function(leaf()))
    assert called.name == "sin"
    ((called, _),) = calls_of(of_methods, lambda: module(leaf()))
    assert called.name == "forward"


def test_threads_and_tasks_are_started_through_the_targets():
    with ThreadPoolExecutor(1) as pool:
        assert calls_of(patches.START_THREAD, lambda: pool.submit(int).result())
        assert calls_of(patches.SUBMIT_TASK, lambda: list(pool.map(int, "1")))


@pytest.mark.parametrize("target", [*patches.GATHERINGS, patches.ZERO_GRAD], ids=str)
def test_an_optimizers_bookkeeping_is_looked_up_on_its_class(target):
    weight = torch.ones(1, requires_grad=True)
    kind = torch.optim.SGD if target is patches.ZERO_GRAD else target.owner()
    optimizer = kind([weight])
    with mock.patch.object(target.owner(), target.name, return_value=False) as stand_in:
        optimizer.zero_grad()
        optimizer.step()
    stand_in.assert_called_once()


def test_the_engine_runs_a_custom_backward_through_its_class():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value * 2

    weight, (target, _) = torch.ones(1, requires_grad=True), patches.CUSTOM_BACKWARDS
    with mock.patch.object(target.owner(), target.name, lambda node, given: given * 7):
        Twice.apply(weight).backward()
    assert weight.grad == 7
