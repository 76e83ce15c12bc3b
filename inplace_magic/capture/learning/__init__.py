"""Who learns from what, and why a gradient did not arrive.

ledger.py        each parameter's gradients, the steps that use them, and who waits for one
snapshot.py      a training loop, as a backward in it went wrong
follower.py      follows values that have no graph, from the call that cut them off
window.py        when that is done, and what it keeps
blame.py         which of the cuts on the way to a loss is to blame
missing.py       sees that a gradient is missing, from the loss or from the parameters
shortfall.py     a missing gradient, as it waits to be reported

A set of parameters, or of origins, is an integer with one bit for each.
"""
