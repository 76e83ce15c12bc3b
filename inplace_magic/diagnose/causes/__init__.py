"""The well-known stories behind a fault, as frozen data.

Each cause stands beside the function that recognises it. The sentence in the report, the advice
and the fixes all follow from the same object, so they cannot disagree about what happened.
"""
