"""What a call can do with the tensors that it is given, besides reading them."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from inplace_magic.source import syntax


@dataclass(frozen=True, slots=True)
class Handling:
    """What holds for a callee on any pass, whichever branches it takes."""

    keeps_argument: bool = False  # something that outlives the call can hold an argument
    returns_argument: bool = False  # the result can be an argument, a view of one, or hold one
    keeps_result: bool = False  # something else can hold the result
    is_method: bool = False  # of a tensor, which is then the only argument that it can return


NEW_RESULT = Handling()
PASSES_ON = Handling(returns_argument=True)
UNKNOWN = Handling(keeps_argument=True, returns_argument=True, keeps_result=True)

# No schema tells which ops give their input back for some arguments, as `dropout` does in eval
# mode. A test compares this with what every op of PyTorch's own database does.
_MAY_RETURN_INPUT = syntax.VIEW_CALLS | {
    *("adjoint", "alias", "alpha_dropout", "as_subclass", "atleast_1d", "atleast_2d", "atleast_3d"),
    *("bfloat16", "bool", "broadcast_tensors", "broadcast_to", "byte", "cartesian_prod", "cdouble"),
    *("cfloat", "chalf", "char", "coalesce", "conj", "conj_physical", "cuda", "diff", "double"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "dsplit", "einsum", "from_dlpack", "half"),
    *("feature_alpha_dropout", "feature_dropout", "hsplit", "imag", "int", "long", "meshgrid"),
    *("moveaxis", "new", "pin_memory", "positive", "real", "resolve_conj", "resolve_neg", "short"),
    *("split_with_sizes", "sum_to_size", "swapaxes", "swapdims", "tensor_split", "to_dense"),
    *("type", "type_as", "unsafe_chunk", "unsafe_split", "values", "view_as_complex", "vsplit"),
    *("slice", "view_as_real", "xpu"),
}
# Torch's ops that draw random numbers. A test compares them with torch's own tags.
DRAWING = {
    *("alpha_dropout", "bernoulli", "binomial", "cauchy", "dropout", "dropout1d", "dropout2d"),
    *("dropout3d", "exponential", "feature_alpha_dropout", "feature_dropout", "geometric"),
    *("gumbel_softmax", "kaiming_uniform", "log_normal", "multinomial", "native_dropout"),
    *("normal", "poisson", "rand", "rand_like", "randint", "randint_like", "randn"),
    *("randn_like", "random", "randperm", "rrelu", "sample_dirichlet", "standard_gamma", "uniform"),
}


def of_torch(name: str, call: ast.Call, *, is_method: bool) -> Handling:
    """For a function of torch's, or a method of its tensors."""
    if name in syntax.FOLLOW_WRITES:
        return UNKNOWN
    passes_on = name in _MAY_RETURN_INPUT or name.endswith("_") or _may_be_told_to_write(name, call)
    return Handling(returns_argument=passes_on, is_method=is_method)


def by_spelling(call: ast.Call) -> Handling:
    """For code that was not running, so that its names could not be looked up."""
    name = syntax.called(call)
    if isinstance(call.func, ast.Attribute) and syntax.is_package(call.func) and name.islower():
        return of_torch(name, call, is_method=False)
    if syntax.receiver(call) and not of_torch(name, call, is_method=True).returns_argument:
        return Handling(keeps_argument=True, keeps_result=True)
    return UNKNOWN


def by_name(call: ast.Call) -> Handling:
    """As if it were torch's, unless it has the name of something that holds what it is given."""
    name = syntax.called(call)
    if name in syntax.HOLDING:
        return PASSES_ON if name in syntax.COLLECTING else UNKNOWN
    return of_torch(name, call, is_method=syntax.receiver(call) is not None)


def either(handlings: Iterable[Handling]) -> Handling:
    """For a call that can go to any of several callees."""
    every = list(handlings)
    return Handling(
        any(each.keeps_argument for each in every),
        any(each.returns_argument for each in every),
        any(each.keeps_result for each in every),
        bool(every) and all(each.is_method for each in every),
    )


def one_after_another(handlings: Iterable[Handling]) -> Handling:
    """For a chain, in which each callee gets the result of the one before."""
    whole = PASSES_ON
    for handling in handlings:
        keeps_input = handling.keeps_argument or whole.keeps_result
        whole = Handling(
            whole.keeps_argument or (whole.returns_argument and handling.keeps_argument),
            whole.returns_argument and handling.returns_argument,
            handling.keeps_result or (handling.returns_argument and keeps_input),
        )
    return whole


def _may_be_told_to_write(name: str, call: ast.Call) -> bool:
    """An activation takes `inplace` by keyword, or as the last of its arguments."""
    flag = syntax.keyword_of(call, "inplace")
    if flag:
        return not syntax.is_false(flag.value)
    if not name.endswith(("elu", "elu6", "silu", "mish", "threshold")) and "hard" not in name:
        return False
    return any(syntax.is_true(each) or syntax.is_variable(each) for each in call.args[1:])
