"""Lets `mmseg::` base configs resolve on the onedl fork.

Needed by: onedl-mmengine 0.10, which looks for the upstream distribution, `mmsegmentation`.
"""

from importlib.metadata import distributions
from importlib.util import find_spec

from mmengine.config.utils import MODULE2PACKAGE


def install() -> None:
    # If no distribution has the name, mmengine looks for a module instead.
    if find_spec("mmseg") and not any(distributions(name=MODULE2PACKAGE["mmseg"])):
        MODULE2PACKAGE["mmseg"] = "mmseg"
