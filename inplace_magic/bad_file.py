"""The error for a file that the user named: a program to run, or a report to write."""


class BadFile(Exception):
    """A file cannot be read or written. The message is one line, with its name and the cause."""
