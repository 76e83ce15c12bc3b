"""The ways in which a fault is found. `base.py` has the events, and `monitor.py` the list."""
