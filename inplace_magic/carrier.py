"""The variable that took an older graph into a newer one. A finding and its fixes must agree."""

from __future__ import annotations

import ast
import re

from inplace_magic.code import syntax
from inplace_magic.trace import Fault


def carrier_of(fault: Fault) -> str | None:
    """For a part of a tuple, such as an LSTM's state, it is the whole."""
    into = fault.carried_into or fault.needed
    used = {
        ast.unparse(node)
        for place in (into.stack if into else ())
        if place.node is not None
        for node in ast.walk(place.node)
        if syntax.is_variable(node)
    }
    holders = [re.sub(r"\[\d+\]$", "", name) for name in fault.carriers]
    both = (name for name in (*holders, *given_older_result(fault)) if name in used)
    return next(both, None) or next(iter(fault.carriers), None)


def given_older_result(fault: Fault) -> list[str]:
    """What the lines that made the older graph assigned to, innermost first."""
    made = fault.carried_from.stack if fault.carried_from else ()
    return [name for place in reversed(made) for name in syntax.assigned_names(place.statement)]
