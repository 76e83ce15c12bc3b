"""A report as text for a terminal: a diagnostic, with its snippets of code and its fixes."""

from inplace_magic.render.text.diagnostic import clean_line, render_text

__all__ = ["clean_line", "render_text"]
