"""`--verify`: runs the code again with a fix, and compares gradients, or who learns from what.

cells/          runs a cell again, in its shell, on a copy of the state that it started from
processes/      runs a program or a test again, in child processes
sandbox/        keeps those runs from having any outside effect
verdicts.py     tries each fix, and says whether it is right
structural.py   judges an edit of a training loop by its flows
matching.py     judges a run by its values and by its errors
rerunner.py     the runs that a verdict can ask for, whatever the host
observed.py     one run, from the inside: checked or plain, recorded, and stopped in time
record.py       keeps one run's tensors in files, and compares another's with them
values.py       which tensors those are, and how far two of them are apart
side_values.py  the numbers that are in no tensor
runs.py         what a run is asked to do, and what it gives
origins.py      which line as written an edited line was

The process that judges a program's fixes imports no torch: only `cells/`, `observed.py`,
`record.py`, `values.py`, most of `sandbox/` and the children do.
"""
