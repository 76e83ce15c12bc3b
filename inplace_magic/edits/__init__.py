"""The strategies that make edits, and the proofs that an edit is safe.

A strategy gives a `Repair`, which is a local edit, or a `Proposal`, which is structural and may be
in words. Or it raises `Declined`, with the reason that the report then gives. `writes/` has those
for one write, `loops/` those for a training loop, and `cuts.py` those for a missing gradient.
"""
