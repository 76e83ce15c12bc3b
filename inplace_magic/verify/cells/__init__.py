"""Runs a cell again in its own shell, on a copy of the state that it started from.

offers.py     begins and ends the verification of a cell, for the magic and for the widget
rerun.py      one more run of the cell, with any edit of another cell or of a file
sealed.py     the thread on which the system refuses that run's writes, and how it is cancelled
snapshot.py   the starting state, and putting a copy of it in place
settings.py   its random generators, torch's switches, its working folder and its figures
copying.py    copies of what `deepcopy` gets wrong or refuses
stand_ins.py  what takes the place of a cache, or of an object that cannot be copied
reachable.py  which variables and objects the snapshot needs
"""
