"""Sends a report where the user asked for it. `render/` decides what it looks like.

terminal.py   a report, or one line of our own, on a terminal or a pipe
selection.py  how much of a report a cell shows
files.py      `--html` and `--json`
stored.py     reads those files back
baseline.py   `--against`
announcer.py  a silent fault, printed as soon as it is seen
diff.py       `--diff`
"""
