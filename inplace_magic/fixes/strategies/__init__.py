"""One file for each way to fix a fault. `repair` and `repairs` give edits, and `advice` none."""
