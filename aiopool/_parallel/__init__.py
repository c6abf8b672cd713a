"""The many-item calls."""
