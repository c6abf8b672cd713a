"""Ordinary programs give the same outcome serially, on threads and in processes, through every call that fits.

To add one, write a ``@program`` in a file of ``programs/``. To see a file's differences without pytest, run it from the
top of the checkout: ``PYTHONPATH=. python tests/differential/programs/functions.py``.
"""
