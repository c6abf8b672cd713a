"""Copies values, arrays, exceptions, functions and classes between processes."""
