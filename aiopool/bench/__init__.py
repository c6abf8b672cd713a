"""Measure a function on each backend, to choose between them."""
