"""Triton kernels and their launchers. Importing a module of this package imports Triton.

Activations are contiguous, with the channels last, and every sum is accumulated in float32. No kernel uses
atomics: programs write partial sums, which `sum_partials` adds in a fixed order, so results are repeatable.
Batch and image sizes are never specialized on, so a new input shape compiles nothing.
"""
