"""The user's code: the text that a frame ran, the cells of a shell, and the flow of data in it."""
