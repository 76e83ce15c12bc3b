"""The layout is held to golden files. `UPDATE_GOLDEN=1 pytest tests/render_text` rewrites them."""

import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from inplace_magic.render.text import render_text
from inplace_magic.report import Cause, Edit, Finding, Fix, Label, Report, Source, TensorInfo

GOLDEN = Path(__file__).parent / "golden"


def label(role, text, code, message="", source="cell"):
    """A label on the first place where `code` stands in `text`."""
    message = message or f"{role} here"
    before = text[: text.index(code)].split("\n")
    through = text[: text.index(code) + len(code)].split("\n")
    return Label(
        role, source, len(before), len(through), len(before[-1]), len(through[-1]), message
    )


def report_of(text, saved, write, **fields):
    labels = (label("saved", text, saved), label("write", text, write, "overwritten here"))
    finding = Finding("saved-mutated", "error", "`h` was overwritten", labels, **fields)
    return Report({"cell": Source("In[1]", text)}, (finding,))


GATE = "%%autograd_check\ngate = torch.sigmoid(scores)\ngate *= mask\ngate.sum().backward()\n"
GATE_SOURCES = {"cell": Source("In[3]", GATE)}
GATE_FINDING = Finding(
    "saved-mutated",
    "error",
    "`gate` was overwritten after sigmoid saved it for backward",
    (
        label("saved", GATE, "torch.sigmoid(scores)", "saved here: sigmoid needs its result"),
        label("write", GATE, "gate *= mask", "overwritten here (mul_, version 0 -> 1)"),
        label("needed", GATE, "gate.sum().backward()"),
    ),
    (Fix("make a new tensor instead", "local", edits=(Edit("cell", 3, 3, "gate = gate * mask"),)),),
    tensor=TensorInfo((8, 16), "float32", "cpu"),
    reason="sigmoid needs its result",
)
LIBRARY = "\n" * 118 + "def block(x):\n    y = x.exp()\n    y += 1\n    return y\n"
CALLER = "out = block(x)\nout.sum().backward()\n"
EVERYTHING = replace(
    GATE_FINDING,
    count=1200,
    reason="The gradient of sigmoid is computed from its result, so that must stay as it was.",
    advice="Leave the saved tensor alone until backward has run.",
    causes=(Cause("loop", "The save was in iteration 1, and the write in iteration 2."),),
    notes=("`gate` shares its memory with `flat`.",),
    fixes=(
        Fix(
            "write under no_grad",
            "local",
            "verified",
            (Edit("cell", 3, 4, "with torch.no_grad():\n    gate *= mask\ngate.sum().backward()"),),
            explanation="The values stay the same.",
            extra_bytes=512,
            verdict_reason="largest difference 0",
        ),
        Fix("copy it first", "local", "failed", verdict_reason="it still raises", extra_bytes=0),
        Fix("run backward earlier", "structural"),
    ),
)
LONG_CALL = "h = torch.tanh(\n" + "".join(f"    part{n} +\n" for n in range(6)) + "    bias\n)"
LONG_LINE = "h = x.exp(); " + "padding = 0; " * 20 + "h.add_(1); done = True"

REPORTS = {
    "classic": Report(GATE_SOURCES, (GATE_FINDING,)),
    "everything": Report(
        GATE_SOURCES,
        (EVERYTHING, replace(GATE_FINDING, severity="latent", fixes=(), advice="Clone it.")),
        accepted=(replace(GATE_FINDING, kind="silent", count=3),),
        notes=("Compiled code ran in this check.",),
        rank=1,
    ),
    "clean": Report(operations=1234, backwards=1),
    "same_line": report_of("h[t] = torch.tanh(h[t - 1] @ w)", "h[t - 1] @ w", "h[t]"),
    "write_above_save": report_of("h.add_(1)\na\nb\nc\ny = h * w\n", "h * w", "h.add_(1)"),
    "wide_characters": report_of(
        "門 = 点数.exp()  # é\ne\u0301 = 1; 門 *= 2", "点数.exp()", "門 *= 2"
    ),
    "tabs_and_crlf": report_of(
        "if a:\r\n\th = x.exp()\r\n\tb\r\n\th\t+= 1\r\n", "x.exp()", "h\t+= 1"
    ),
    "control_characters": report_of(
        "s = '\x1b[2J\u202e\x0c'; h = x.exp()\nh += 1", "x.exp()", "h += 1"
    ),
    "spans_of_lines": report_of(f"{LONG_CALL}\nh.add_(\n    1)", LONG_CALL[4:], "h.add_(\n    1)"),
    "long_line": report_of(LONG_LINE, "x.exp()", "h.add_(1)"),
    "advice_with_example": report_of(
        "h = x.exp()\nh += 1",
        "x.exp()",
        "h += 1",
        fixes=(Fix("keep the parts in a list", "structural", example="parts = []\nparts += [h]"),),
    ),
    "library_and_cell": Report(
        {"cell": Source("In[2]", CALLER), "lib": Source("lib/block.py", LIBRARY, library=True)},
        (
            replace(
                GATE_FINDING,
                labels=(
                    label("saved", LIBRARY, "x.exp()", source="lib"),
                    label("write", LIBRARY, "y += 1", "written here", source="lib"),
                    label("caller", CALLER, "block(x)", "called from here"),
                    Label("needed", "cell", 2, message="needed here"),
                ),
                fixes=(Fix("copy", "local", edits=(Edit("lib", 121, 121, "    y = y + 1"),)),),
            ),
        ),
    ),
}


@pytest.mark.parametrize("name", [*REPORTS, "classic.color", "everything.narrow"])
def test_diagnostic_matches_its_golden_file(name):
    key, _, variant = name.partition(".")
    width = 50 if variant == "narrow" else 88
    text = render_text(REPORTS[key], width=width, color=variant == "color") + "\n"
    path = GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", REPORTS)
def test_colour_changes_no_text(name):
    coloured = render_text(REPORTS[name], color=True)
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == render_text(REPORTS[name])


def test_a_label_past_the_end_of_its_source_is_still_shown():
    finding = replace(GATE_FINDING, labels=(Label("write", "cell", 99, 104, 7, 3),))
    assert "In[3], line 99" in render_text(Report(GATE_SOURCES, (finding,)))


any_text = st.text(st.characters(exclude_categories=()), max_size=120)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(any_text, any_text, st.integers(0, 130), st.integers(0, 130), st.integers(40, 120))
def test_any_text_comes_out_harmless_and_within_the_width(code, prose, start, end, width):
    labels = (Label("write", "cell", 1, 2, start, end, prose),)
    finding = Finding("silent", "error", prose, labels, notes=(prose,), advice=prose)
    report = Report({"cell": Source("In[1]", code)}, (finding,), notes=(prose,))
    for line in render_text(report, width=width).split("\n"):
        assert not {unicodedata.category(character) for character in line} & {"Cc", "Cs"}
        assert cell_len(line) <= width


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("a門 \t\x07", max_size=150), st.text("a門 ", max_size=150), st.integers(40, 120))
def test_the_underline_stands_under_the_expression(before, after, width):
    text = f"{before}WRITE{after}"
    finding = Finding("silent", "error", "m", (label("write", text, "WRITE"),))
    lines = render_text(Report({"cell": Source("In[1]", text)}, (finding,)), width=width).split(
        "\n"
    )
    code, underline = lines[3:5]
    assert cell_len(code[: code.index("WRITE")]) == underline.index("^")
    assert underline.count("^") == len("WRITE")
