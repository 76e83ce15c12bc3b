"""Runs the user's code as its usual host would, for an entry point that checks it.

program.py        what the command line needs of anything that it runs
loading.py        reads a file, and tells a script from a notebook
script.py         a script or a module, as `python` runs it
notebook.py       a notebook, in an IPython shell inside this process
notebook_file.py  a notebook's JSON
pytest_item.py    where one test's own code begins
spawned.py        checks the children of `torch.multiprocessing.spawn`
termination.py    lets a run write its report before SIGTERM kills it
failure.py        the exception that ended a run, as plain data
cell.py           one cell's body, where IPython does not run it for the magic
"""
