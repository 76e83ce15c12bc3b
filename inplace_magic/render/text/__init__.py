"""A report as text for a terminal: a diagnostic, with its snippets of code and its fixes."""

from inplace_magic.render.text.diagnostic import render_text

__all__ = ["render_text"]
