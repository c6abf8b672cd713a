"""The caller's side of the process backend."""
