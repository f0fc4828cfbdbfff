"""Errors, logging, file output and other helpers that depend on no other package of mlt_mm."""
