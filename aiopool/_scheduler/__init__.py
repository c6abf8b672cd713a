"""Who runs what next. Decisions only: no I/O, no locks and no clock."""
