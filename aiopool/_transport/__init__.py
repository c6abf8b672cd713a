"""How functions, values and errors travel between processes."""
