"""`--verify`: runs the code again with a fix, and compares gradients, or who learns from what.

cells/         runs a cell again, in its shell, on a copy of the state that it started from
processes/     runs a program or a test again, in child processes
sandbox/       keeps those runs from having any outside effect
verdicts.py    tries each fix, and says whether it is right
structural.py  judges an edit of a training loop by its flows
matching.py    judges a run by its values
blame.py       which errors of two runs are the same
learning.py    compares the flows of two runs
rerunner.py    the runs that a verdict can ask for, whatever the host
observed.py    one run, from the inside: checked or plain, recorded, and stopped in time
values/        keeps the true values on disk, and compares another run with them
coverage.py    whether the edited lines ran
runs.py        what a run is asked to do, and what it gives
origins.py     which line as written an edited line was

The process that judges a program's fixes imports no torch: only `cells/`, `observed.py`, most of
`values/` and of `sandbox/`, and the children do.
"""
