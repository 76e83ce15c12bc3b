"""Running one program plain and checked, and reading a report."""

import itertools
import linecache
import warnings

import torch

import inplace_magic

_numbers = itertools.count()


def compiled(lines):
    name, text = f"<program {next(_numbers)}>", "\n".join(lines) + "\n"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    return compile(text, name, "exec")


def labelled(report, role, severity="error"):
    """The code of each line with this role."""
    return [
        report.sources[label.source].text.split("\n")[label.line - 1].strip()
        for finding in report.findings
        if finding.severity == severity
        for label in finding.labels
        if label.role == role
    ]


def outcome(program):
    """What a program gives from a fixed seed: its result, or its exception's type and text."""
    torch.manual_seed(0)
    try:
        return program()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def checked(program, **options):
    with inplace_magic.check(**options) as watcher:
        result = outcome(program)
    return result, watcher.report


def assert_identical(first, second):
    if isinstance(first, str) or isinstance(second, str):
        assert first == second, f"{first}\n{second}"
    else:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def assert_unchanged_and_quiet(program, **options):
    with warnings.catch_warnings(action="ignore"):
        plain = outcome(program)
        result, report = checked(program, **options)
    assert not isinstance(plain, str), plain
    assert_identical(result, plain)
    assert not (report.errors or report.warnings), str(report)
    return report


def start_hooks():
    """Spoil a throwaway graph, after which a default check runs every op under its hooks."""
    result = torch.ones(1, requires_grad=True).exp()
    result.detach().add_(1)
