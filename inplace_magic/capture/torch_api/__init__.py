"""All that we know of torch's private API, its error texts and its internal layout.

Each name here says what it means, and has a test in `tests/capture/torch_api/` that fails when a
torch release changes the behaviour. A name that torch no longer has fails on import, which the
user sees as `UnsupportedTorch`.

The names that run for every op are bound straight to torch's builtins, because a Python wrapper
would cost as much as the call itself.
"""
