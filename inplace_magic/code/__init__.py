"""The user's code: the text that a frame ran, the cells of a shell, and what the syntax says."""
