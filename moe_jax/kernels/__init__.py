"""Device-local operations. Each has a folder: its interface with the XLA reference, and a file for each other backend.

`table.py` lists the backends and their kernels, `backend.py` picks from it, and `trust.py` checks what it picks.
"""
