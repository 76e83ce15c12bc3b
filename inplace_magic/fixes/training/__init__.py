"""What the edits of a training loop share: which statements may move, and what steps when."""
