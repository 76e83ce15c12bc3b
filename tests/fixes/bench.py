"""Applies the fixes of a program, and judges them by plain PyTorch alone."""

import contextlib
import textwrap
import warnings

import torch

import inplace_magic
from inplace_magic.render.diff import apply_edits

PRELUDE = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
w = torch.randn(3, 3, requires_grad=True)
v = torch.randn(3, requires_grad=True)
x = torch.randn(3, 3)
"""
MAGIC = "%%autograd_check --deep\n"
ROUNDS = 3


def cells_of(program):
    """Cells are split at `---`. The last one is checked, and any text after `===` runs later."""
    cells, _, later = textwrap.dedent(program).partition("===\n")
    return [cell.strip("\n") + "\n" for cell in cells.split("---\n")], later


def run_plain(cells, later="", cloning=False):
    """What `result` holds in the end, with the gradients of the prelude's leaves."""
    namespace = {}
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), torch.clone)
    with hooks if cloning else contextlib.nullcontext(), warnings.catch_warnings(action="ignore"):
        for cell in (PRELUDE, *cells, later):
            exec(compile(cell, "<plain>", "exec"), namespace)
    found = [namespace["w"].grad, namespace["v"].grad, *namespace.get("result", ())]
    return [each if each is None else torch.as_tensor(each).detach() for each in found]


class Bench:
    def __init__(self, shell, run_cell):
        self.shell, self.run_cell = shell, run_cell

    def check(self, cells):
        for name in set(self.shell.user_ns) - set(self.shell.user_ns_hidden):
            del self.shell.user_ns[name]
        for cell in (PRELUDE, *cells[:-1]):
            self.run_cell(cell).raise_error()
        assert self.run_cell(MAGIC + cells[-1]).error_before_exec is None
        return inplace_magic.last_report()

    def repaired(self, cells):
        """The program after each edit of its first error, and after further rounds if needed."""
        report = self.check(cells)
        assert report.errors, "the program is meant to be faulty"
        fixes = [fix for fix in report.errors[0].fixes if keeps_values(fix)]
        return [self._further(applied(cells, report, fix)) for fix in fixes]

    def _further(self, cells):
        for _ in range(ROUNDS - 1):
            report = self.check(cells)
            best = next((fix for e in report.errors for fix in e.fixes if keeps_values(fix)), None)
            if best is None:
                break
            cells = applied(cells, report, best)
        return cells


def keeps_values(fix):
    """Whether it is an edit that claims to compute what the code does as written."""
    return bool(fix.edits) and (fix.scope != "choice" or fix.keeps_values)


def applied(cells, report, fix):
    typed = [*cells[:-1], MAGIC + cells[-1]]
    for key in {edit.source for edit in fix.edits}:
        edits = [edit for edit in fix.edits if edit.source == key]
        index = typed.index(report.sources[key].text)
        typed[index] = apply_edits(typed[index], edits)
    return [*typed[:-1], typed[-1].removeprefix(MAGIC)]


def assert_same(found, true, cells):
    torch.testing.assert_close(found, true, msg=lambda text: f"{text}\n{''.join(cells)}")
