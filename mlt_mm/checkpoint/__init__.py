"""Checkpoint files: their format, and reading and writing them safely."""
