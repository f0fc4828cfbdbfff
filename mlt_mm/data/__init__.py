"""Datasets, transforms and file readers, with subpackages for validation, importers and synthetic data."""
