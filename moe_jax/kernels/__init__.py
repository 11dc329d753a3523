"""Device-local operations. Each has a folder: its interface with the XLA reference, and a file for each other backend.

`table.py` lists the backends and their kernels, and `backend.py` picks from it. `ranking.py` orders an operation's
backends by the times that `timing.py` takes and `tuned.py` keeps. `trust.py` checks what is picked.
"""
