"""Runs a program or a test again in child processes, seeded alike, with edits laid over its files.

In the parent, which imports no torch for this:

program.py         `autograd-check --verify`: the first run, and the verdicts
rounds.py          with `--diff`: from fault to fault, to one patch
tests.py           `pytest --autograd-check-verify`
rerun.py           the runs that a verdict can ask for
launch.py          starts a child, waits for it, and ends it
overlay.py         the edited bytes of some files

In a child:

child.py           carries out one job
pytest_child.py    runs the one test
serving.py         gives imports the overlay's text
seeds.py           the same random numbers in each run
variables.py       those that are compared at the end
standard_input.py  notices a read

jobs.py has what passes between the two.
"""
