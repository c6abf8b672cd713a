"""The table of programs. Each file runs as a script, and then again as an imported module."""
