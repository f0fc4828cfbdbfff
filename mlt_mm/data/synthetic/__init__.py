"""Synthetic datasets for the demo, the benchmark and the tests."""
