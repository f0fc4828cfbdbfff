"""Every patch of a dependency, one module each. A module's docstring states the versions that need it.

This file imports nothing: `mlt_mm.weights` and `mlt_mm.timm` use some patches without any OpenMMLab package.
"""
