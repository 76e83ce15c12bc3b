from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from inplace_magic.source.cells import line_map, unwrap

PIECES = [
    "",
    "# note",
    "mark()",
    "!ls",
    "!echo \\\n  more",
    "files = !ls \\\n -a \\\n -l",
    "%time f(1, \\\n 2)",
    "total = 1 + \\\n  2",
    "get_ipython().foo(1, \\\n  2)",
    "text = '''\n!quoted \\\n'''",
    "if a:\n    %pwd\n    mark()",
]


def transform(text):
    return unwrap(TransformerManager().transform_cell(text), transform)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(["", "\n\n", "%%autograd_check\n", "\n%%autograd_check -o\n"]),
    st.lists(st.sampled_from(PIECES), max_size=8),
    st.sampled_from(["\n", "\r\n"]),
)
def test_each_compiled_line_maps_to_the_line_that_was_typed(head, pieces, ending):
    lines = (head + "\n".join(pieces)).split("\n")
    typed = "\n".join(
        line.replace("()", f"({n})") if "mark" in line else line for n, line in enumerate(lines, 1)
    )
    if "\\" not in typed:  # IPython does not continue a command at a backslash and CRLF
        typed = typed.replace("\n", ending)
    compiled = transform(typed)
    numbered = zip(compiled.splitlines(), line_map(typed, compiled), strict=False)
    marks = [(text.strip(), number) for text, number in numbered if "mark" in text]
    assert marks == [(f"mark({n})", n) for n, line in enumerate(lines, 1) if "mark" in line]
