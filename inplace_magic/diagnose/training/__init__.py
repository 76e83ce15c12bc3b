"""Reads a snapshot of a training loop: who learns from what, and how an older graph got in."""
