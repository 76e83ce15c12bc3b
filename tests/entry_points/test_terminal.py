"""A console of old Windows, which shows escape sequences as text."""

import sys
import types

import rich.console

from inplace_magic.render.text import render_text
from inplace_magic.run import terminal
from tests.entry_points.helpers import SILENT


def test_a_legacy_windows_console_is_coloured_through_its_api(check_cell, monkeypatch):
    report, segments = check_cell(SILENT), []
    # The two modules of rich that call Windows cannot be imported elsewhere.
    api = types.SimpleNamespace(LegacyWindowsTerm=lambda file: file)
    renderer = types.SimpleNamespace(legacy_windows_render=lambda given, _: segments.extend(given))
    monkeypatch.setitem(sys.modules, "rich._win32_console", api)
    monkeypatch.setitem(sys.modules, "rich._windows_renderer", renderer)
    monkeypatch.setattr(rich.console, "WINDOWS", True)
    monkeypatch.setattr(rich.console, "detect_legacy_windows", lambda: True)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)

    terminal.print_report(report, sys.__stderr__)

    shown = "".join(segment.text for segment in segments)
    assert shown == render_text(report, width=terminal.WIDEST) + "\n"
    alarm = next(segment for segment in segments if segment.text == "error[silent]")
    assert alarm.style.color.number == 1  # red
