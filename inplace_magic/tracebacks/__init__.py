"""Shortens the traceback of an error that a check explains, so that the diagnosis is in sight.

frames.py   which frames are the user's own
plain.py    the short traceback in Python's layout, for a script
shell.py    the short traceback in IPython's layout, and the hook that shows it

The exception and its traceback are left whole, for debuggers and for `%tb`.
"""
