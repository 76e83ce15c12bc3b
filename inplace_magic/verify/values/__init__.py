"""Keeps the true values of a run on disk, and compares another run with them as it goes.

record.py       the two sides: one keeps a run's tensors, and the other compares them
store.py        the files
numbers.py      a tensor in pieces, its summary, and the distance between two
gradients.py    the tensors that one backward gave
side_values.py  the numbers that are in no tensor. It alone needs no torch
"""
