"""The caller's side of each kind of worker: sending, taking back and stopping jobs."""
