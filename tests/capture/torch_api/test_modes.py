"""The stack of function modes, and the tracers and compilers beside it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from inplace_magic.capture.torch_api import modes
from tests.capture.torch_api.samples import inside_grad, leaf
from tests.versions import needs_torchscript


class Spy(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


class DispatchSpy(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"saw {func}")


@pytest.fixture
def spy():
    """A mode that is on the stack."""
    spy = Spy()
    modes.push_mode(spy)
    yield spy
    modes.remove_mode(spy)
    assert modes.mode_stack() == []


def test_a_pushed_mode_sees_calls_unless_overrides_are_disabled(spy):
    torch.ones(1)
    with modes.overrides_disabled():
        torch.zeros(1)
        assert modes.is_on_stack(spy)
    assert spy.seen == ["ones"]


def test_a_mode_is_removed_from_under_another(spy):
    with Spy() as above:
        assert modes.mode_stack() == [spy, above]
        modes.remove_mode(spy)
        assert modes.mode_stack() == [above]
        assert not modes.is_on_stack(spy)


def test_a_mode_is_back_after_work_without_it_even_if_that_raises(spy):
    assert modes.without_mode(spy, modes.mode_stack) == []
    with pytest.raises(TypeError):
        modes.without_mode(spy, torch.ones, "three")
    assert (modes.mode_stack(), spy.seen) == ([spy], [])


def test_a_mode_that_torch_has_set_aside_is_recalled_once(spy):
    left_open = _pop_mode_temporarily()
    left_open.__enter__()
    assert modes.mode_stack() == []
    modes.recall_mode(spy)
    assert modes.mode_stack() == [spy]
    del left_open
    assert modes.mode_stack() == [spy]


def test_a_mode_or_a_subclass_is_an_override():
    class Subclass(torch.Tensor):
        pass

    tensor = torch.ones(1)
    assert not modes.has_override(tensor)
    assert not modes.has_override(torch.nn.Parameter(tensor))
    assert modes.has_override(tensor.as_subclass(Subclass))
    with Spy():
        assert modes.has_override(tensor)


def test_a_transform_is_noticed():
    assert inside_grad(lambda _: modes.in_transform())
    assert not modes.in_transform()


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_jit_tracing_is_noticed():
    def function(tensor):
        answers.append(modes.is_jit_tracing())
        return tensor + 1

    answers = []
    torch.jit.trace(function, torch.ones(1), check_trace=False)
    assert (answers, modes.is_jit_tracing()) == ([True], False)


@pytest.mark.slow
def test_a_compilers_backend_counts_as_compiling_and_the_compiled_code_does_not():
    def backend(graph, _inputs):
        answers.append(modes.is_compiling())
        return lambda tensor: answers.append(modes.is_compiling()) or graph(tensor)

    answers = []
    torch.compile(lambda tensor: tensor + 1, backend=backend)(torch.ones(1))
    assert answers == [True, False]


def test_nobody_observes_our_own_ops():
    double = modes.unobserved(lambda tensor: tensor * 2)
    weight = leaf()
    with Spy() as spy, DispatchSpy():
        assert double(weight) is not None
    assert spy.seen == []
    assert not double(weight).requires_grad
    assert torch.is_grad_enabled()
    with torch.inference_mode():
        assert not double(weight).is_inference()
        assert not torch.is_grad_enabled()
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    assert inside_grad(lambda _: is_wrapped(weight * 2) and not is_wrapped(double(weight)))


@pytest.mark.parametrize(("callees", "compiled"), [(True, []), (False, ["cos"])])
def test_a_function_is_kept_from_the_compiler_with_or_without_its_callees(callees, compiled):
    def callee(tensor):
        return tensor.cos()

    def ours(tensor):
        return callee(tensor.sin())

    def backend(graph, _inputs):
        ops.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    ops = []
    torch.compiler.reset()
    modes.never_compile(ours, callees=callees)
    torch.compile(ours, backend=backend)(torch.ones(1))
    assert ops == compiled


def test_a_first_compiled_graph_is_noticed(monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setitem(counters["stats"], "unique_graphs", 0)
    assert not modes.has_compiled()
    torch.compiler.reset()
    torch.compile(lambda tensor: tensor.sin(), backend="eager")(torch.ones(1))
    assert modes.has_compiled()


def test_every_switch_of_grad_mode_reaches_a_mode_as_one_function():
    seen = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, args))
            return func(*args)

    with Noting(), torch.no_grad():
        pass
    assert seen == [(modes.set_grad_mode, (False,)), (modes.set_grad_mode, (True,))]


def test_the_top_mode_is_the_innermost():
    with torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode() as inner:
        assert modes.top_mode() is inner


def test_dispatch_modes_and_transforms_watch_below_autograd_and_function_modes_do_not():
    answers = []
    with Spy():
        answers.append(modes.is_watched_below_autograd())
    with DispatchSpy():
        answers.append(modes.is_watched_below_autograd())
    torch.vmap(lambda row: answers.append(modes.is_watched_below_autograd()) or row)(torch.ones(2))
    assert answers == [False, True, True]
