"""Shared memory: arenas, and the heap that hands out their slots."""
