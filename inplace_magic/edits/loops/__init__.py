"""The edits of a training loop. `plans.py` says which apply to each cause, best first."""
