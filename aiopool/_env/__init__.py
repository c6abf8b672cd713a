"""The caller's settings and code versions, as a worker process is told of them."""
