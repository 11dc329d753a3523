"""Device-local operations. Each has a folder, with its interface and gradient, and a file for each backend.

`table.py` lists the backends and their kernels, and `backend.py` picks from it.
"""
