"""Selects the CPU instead of Apple's `mps` device.

Needed by: mmengine 0.10, which selects `mps` wherever it is available. Adaptive pooling on `mps` requires
input sizes that are multiples of the output sizes, and MLT's are not.
"""

from mmengine.device import utils


def install() -> None:
    if utils.get_device() == "mps":
        utils.DEVICE = "cpu"
