"""Who learns from what, and why a gradient did not arrive.

accounts.py      what is known of one parameter, and of one optimizer
ledger.py        keeps those: each parameter's gradients, and the steps that use them
forwards.py      which parameters run, and which models hold them
table.py         from all that to each parameter's state
snapshot.py      a training loop, as a backward in it went wrong

follower.py      follows values that have no graph, from the call that cut them off
window.py        when that is done, and what it keeps
culprits.py      what is known of one cut, and of one loss
blame.py         which of the cuts on the way to a loss is to blame

refusals.py      explains the errors about a missing gradient
missing.py       the warnings about a backward
steps.py         the warnings about an optimizer
shortfall.py     any of those, as it waits to be reported

A set of parameters, or of origins, is an integer with one bit for each.
"""
