"""Why a gradient did not arrive.

    follower.py      follows values that have no graph, from the call that cut them off
    window.py        when that is done: it is too dear for every step
    origins.py       the calls that cut, and the marks that their values carry
    strands.py       a copy of a graph's outline, which keeps no tensor alive
    grad_mode.py     where grad mode went off
    unfed.py         the parameters that have had no gradient so far
    replacements.py  the lines that took a parameter out of a module
    routes.py        the cuts that lie on the way to a loss
    blame.py         which of those is to blame
    raised.py        what PyTorch raises for: a loss with no graph, an unused input
    forced.py        a loss that was made to require grad
    starved.py       a stepped parameter that gets no gradient, or that was replaced
    lost.py          a parameter that an earlier, failing run reached
    shortfall.py     any of those four, as it waits to be reported
    located.py       a culprit as plain data, with its lines
    drawing.py       its boxes in the report's graph

A set of parameters, or of origins, is an integer with one bit for each.
"""
