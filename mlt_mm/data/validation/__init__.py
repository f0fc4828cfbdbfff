"""Validation of a dataset's paths, files and labels."""
