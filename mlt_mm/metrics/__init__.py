"""Faster versions of the toolboxes' metrics, with equal results. Each imports only its own toolbox."""
