"""The benchmarks of `mlt-mm benchmark`. docs/performance.md describes the method."""
