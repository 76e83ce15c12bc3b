"""Who learns from what, and a snapshot of the loop for a fault that concerns it."""
