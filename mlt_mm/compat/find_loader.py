"""Restores `pkgutil.find_loader`.

Needed by: Python 3.14 and later, which removed it, with mmengine 0.10 and mmcv 2.1, which call it.
"""

import pkgutil
from importlib.abc import Loader
from importlib.util import find_spec


def install() -> None:
    vars(pkgutil).setdefault("find_loader", find_loader)


def find_loader(fullname: str) -> Loader | None:
    spec = find_spec(fullname)
    return spec.loader if spec else None
