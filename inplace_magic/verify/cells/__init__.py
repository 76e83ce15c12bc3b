"""Runs a cell again in its own shell, on a copy of the state that it started from.

offers.py     begins and ends the verification of a cell, for the magic and for the widget
rerun.py      one more run of the cell
sealed.py     the thread on which the system refuses that run's writes
control.py    progress and cancelling, for the widget
patching.py   an edit of another cell or of a file, for one run
snapshot.py   the starting state, and putting a copy of it in place
settings.py   its random generators, torch's switches and its working folder
spilled.py    its tensors, on disk
copying.py    copies of what `deepcopy` gets wrong or refuses
caches.py     a copy of a function's `lru_cache`
stand_in.py   what takes the place of an object that cannot be copied
reachable.py  which variables and objects the snapshot needs
figures.py    keeps matplotlib's figures of the extra runs off the screen
"""

from inplace_magic.verify.cells.control import Cancelled, RunControl
from inplace_magic.verify.cells.offers import Judged, offer, prepare, verifier_for

__all__ = ["Cancelled", "Judged", "RunControl", "offer", "prepare", "verifier_for"]
