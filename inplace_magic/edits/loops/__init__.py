"""The edits of a training loop. `choices.py` says which apply to each cause, best first."""
