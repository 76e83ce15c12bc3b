"""Runs the user's code under a check, as its usual host would, and sends the report where asked.

watcher.py      one check from its start to its report, for every entry point
program.py      what the command line needs of anything that it runs
script.py       a script or a module, as `python` runs it
notebook.py     a notebook, in an IPython shell inside this process
pytest_item.py  where one test's own code begins
spawned.py      checks the children of `torch.multiprocessing.spawn`
termination.py  lets a run write its report before SIGTERM kills it
tracebacks.py   shortens the traceback of an error that a check explains
terminal.py     a report, or one line of our own, on a terminal or in a cell
files.py        `--html`, `--json` and `--against`
patch.py        `--diff`
"""
