"""The public classes and calls."""
