"""For a loop that fills a tensor: collect the pieces in a list instead."""

from __future__ import annotations

import ast

from inplace_magic.fixes import examples
from inplace_magic.report import Fix


def advice(filled: str, piece: ast.expr) -> Fix:
    value = ast.unparse(piece)
    if len(value) > examples.MAX_CODE:
        value = "..."
    return examples.advice(
        f"collect the parts of `{filled}` in a list, and stack them",
        "Nothing is overwritten, so the gradient is exact and no copy is needed. Inside the loop, "
        f"read earlier parts from the list and not from `{filled}`.",
        "parts = []",
        f"parts.append({value})  # in the loop",
        f"{filled} = torch.stack(parts)  # after it",
    )
