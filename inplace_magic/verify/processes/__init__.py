"""Runs a program or a test again in child processes, seeded alike, with edits laid over its files.

In the parent, which imports no torch for this:

program.py        `autograd-check --verify`, and with `--diff` from fault to fault, to one patch
tests.py          `pytest --autograd-check-verify`
rerun.py          the runs that a verdict can ask for
launch.py         starts a child, waits for it, and ends it

In a child:

child.py          carries out one job
pytest_child.py   runs the one test
serving.py        gives imports the edited text, and notices a read of standard input
program_state.py  the same random numbers in each run, and the variables that are compared

jobs.py has what passes between the two.
"""
