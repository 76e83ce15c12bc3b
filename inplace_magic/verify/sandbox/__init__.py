"""Keeps an extra run from having any outside effect.

Common writes are diverted to a scratch folder, and the run is stopped before any other effect. It
guards against what programs ordinarily do, and is no defence against hostile code.

workspace.py  the scratch folder of one verification, and why its latest run was stopped
confining.py  begins and ends the confinement of one run
members.py    which threads belong to the run, and how it is stopped
file_view.py  the files as the run sees them: the real ones, with its own changes laid over them
file_calls.py sends the functions that take a path through that view
effects.py    the audit hook, which stops the run before any other effect or process
inherited.py  for a cell: the open files, connections and loggers that the kernel had before
landlock.py   on Linux, the system's own refusal, which binds compiled code too
"""
