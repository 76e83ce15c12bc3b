"""Random programs in which only some passes, or only some callers, show who holds a tensor.

The reference is plain PyTorch with every saved tensor cloned.
"""

import contextlib
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import inplace_magic
from inplace_magic.render.diff import apply_edits
from tests.capture.helpers import compiled, outcome
from tests.fixes.bench import keeps_values

pytestmark = pytest.mark.slow

ROUNDS = 4
PRELUDE = """\
import collections
import torch
import torch.nn.functional as F
class Box:
    last = None
def note(t):
    note.last = t
def remember(t, *, seen=[]):
    seen[:] = [t]
def closure():
    cell = None
    def put(t):
        nonlocal cell
        cell = t
    return put, lambda: cell
put, get = closure()
note.last = _private = None
_queue = collections.deque([None], maxlen=1)
def keep_private(t):
    global _private
    _private = t
def total(t):
    return 0 if t is None else (t * t).sum()
"""
# How a tensor is kept, and how it is read again.
HOLDERS = [
    ("pass", "None"),
    ("kept = {a}", "kept"),
    ("kept = {a}[0]", "kept"),
    ("kept = F.dropout({a}, training=False)", "kept"),
    ("kept = {a}.contiguous()", "kept"),
    ("Box.last = {a}", "Box.last"),
    ("note({a})", "note.last"),
    ("remember({a})", "next(iter(remember.__kwdefaults__['seen']), None)"),
    ("put({a})", "get()"),
    ("keep_private({a})", "_private"),
    ("_queue.append({a})", "_queue[0]"),
]
CONDITIONS = ["True", "step == 0", "step == 2", "step > 0", "extra is not None"]
# Each makes `h`, and saves the variable that it names.
SAVERS = [
    ("h = t.sigmoid()", "h"),
    ("h = torch.tanh(t @ w)", "h"),
    ("h = act(t * w)", "h"),
    ("h = act(t)", "h"),
    ("h = t * w", "t"),
    ("h = t.sin() + w", "t"),
    ("h = F.linear(t, w, bias)", "t"),
    ("h = F.linear(t, w, bias)\n    h = h * t", "t"),
]
WRITES = [
    "{a} += 1",
    "{a} *= scale",
    "{a} -= w / 2",
    "{a}.mul_(0.5)",
    "{a}.clamp_(max=0.6)",
    "{a}[0] = 0.25",
    "F.leaky_relu({a}, 0.5, inplace=True)",
    "{a}.data.mul_(2)",
    "if extra is None:\n        {a} += 1\n    else:\n        {a} += extra",
]
ARGUMENTS = [
    "",
    ", extra=u",
    ", scale=u.detach()",
    ", scale=0.5",
    ", bias=u[0]",
    ", act=torch.nn.Identity()",
    ", act=torch.relu",
]
CALLERS = [
    "loss = loss + total(block(u * 2, step{arguments}))",
    "x = u + step\nloss = loss + total(block(x, step{arguments}))",
    "x = u + step\ny = block(x, step{arguments})\nloss = loss + total(x + y)",
    "x = u * 3\nblock(x, step{arguments})\nloss = loss + total(x)",
    "if step == 2:\n    x = u * 3\n    loss = loss + total(block(x, step{arguments}) + x)",
]
LOOPS = [
    "for step in range(3):\n    loss = 0 * u.sum()\n{body}\n    finish(loss)",
    "loss = 0 * u.sum()\nfor step in range(3):\n{body}\nfinish(loss)",
]


@st.composite
def programs(draw):
    def one_of(choices):
        return draw(st.sampled_from(choices))

    (saver, saved), (keeping, reading) = one_of(SAVERS), one_of(HOLDERS)
    block = f"""\
def block(t, step, extra=None, scale=2.0, bias=None, act=torch.tanh):
    kept = None
    {saver}
    if {one_of(CONDITIONS)}:
        {keeping.format(a=saved)}
    {one_of(WRITES).format(a=saved)}
    return {one_of(["h", f"h + {saved}", "h + total(kept)"])}
def finish(loss):
    loss.backward()
    losses.append(loss.detach())
"""
    count = draw(st.integers(1, 3))
    callers = [one_of(CALLERS).format(arguments=one_of(ARGUMENTS)) for _ in range(count)]
    if reading != "kept":
        callers.append(f"losses.append(torch.as_tensor(total({reading})).detach())")
    loop = one_of(LOOPS).format(body=textwrap.indent("\n".join(callers), "    "))
    if draw(st.booleans()):
        loop = f"def main():\n{textwrap.indent(loop, '    ')}\nmain()"
    return f"{PRELUDE}{block}{loop}\n"


def run(text, around=None):
    def program():
        w, u = (torch.randn(2, 2, requires_grad=True) for _ in range(2))
        scope = {"w": w, "u": u, "losses": []}
        with around or contextlib.nullcontext():
            exec(code, scope)
        return [w.grad, u.grad, *scope["losses"]]

    code = compiled(text.splitlines())
    return outcome(program)


def edits_for(text):
    """Those of each fix of the first error. None if the program is clean."""
    watcher = inplace_magic.check()
    run(text, watcher)
    if not watcher.report.errors:
        return None
    return [fix.edits for fix in watcher.report.errors[0].fixes if keeps_values(fix)]


def followed(text):
    """The program once no error is left. None if the edits run out first."""
    for _ in range(ROUNDS):
        offered = edits_for(text)
        if offered is None:
            return text
        if not offered:
            break
        text = apply_edits(text, offered[0])
    return None


def test_no_edit_is_wrong_and_four_programs_in_five_get_one():
    repaired = []

    @settings(
        max_examples=200,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.filter_too_much, HealthCheck.too_slow],
    )
    @given(programs())
    def check(text):
        cloning = torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().clone(), torch.clone
        )
        true, offered = run(text, cloning), edits_for(text)
        assume(offered is not None and not isinstance(true, str))
        ends = [followed(apply_edits(text, edits)) for edits in offered]
        for end in filter(None, ends):
            result, shown = run(end), end.removeprefix(PRELUDE)
            assert not isinstance(result, str), f"{result}\n{shown}"
            torch.testing.assert_close(result, true, msg=shown)
        repaired.append(bool(ends and ends[0]))

    check()
    assert len(repaired) > 150
    assert sum(repaired) >= 0.8 * len(repaired)
