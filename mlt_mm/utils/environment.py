"""Detects installations that pip accepts and that cannot run.

Each message is one line, with the remedy in the form Run `COMMAND`, which the doctor extracts.
"""

import re
from importlib import import_module
from importlib.metadata import distributions, version
from importlib.util import find_spec

from .errors import format_install_advice

_OPENCV_DISTRIBUTIONS = (
    "opencv-python",
    "opencv-contrib-python",
    "opencv-python-headless",
    "opencv-contrib-python-headless",
)
_GUI_LIBRARY_ERROR = re.compile(r"(lib(?:GL|X|xcb|gthread|glib|SM|ICE)[\w.-]*): cannot open shared object")


def find_import_error() -> str | None:
    """Return why mmengine and mmcv cannot be imported, if the cause has a known remedy."""
    if missing_packages := [name for name in ("mmengine", "mmcv") if find_spec(name) is None]:
        return format_install_advice(*missing_packages)
    try:
        import_module("cv2")
    except ImportError as error:
        if not (match := _GUI_LIBRARY_ERROR.search(str(error))):
            raise
        # The installed minor version, so that the wheel's Python files and numpy requirement still apply.
        installed_version = next(iter(_get_opencv_versions().values()), None)
        specifier = f"=={'.'.join(installed_version.split('.')[:2])}.*" if installed_version else ""
        return (
            f"OpenCV's GUI build needs {match[1]}, which is not installed. Run "
            f"`pip install --force-reinstall --no-deps 'opencv-python-headless{specifier}'`."
        )
    return None


def find_numpy_error() -> str | None:
    """Return an error if torch cannot use numpy: 2.1 and 2.2 import with numpy 2, and fail later."""
    import numpy
    import torch

    try:
        torch.from_numpy(numpy.zeros(1))
    except RuntimeError as error:
        # OpenCV requires numpy 2 from 4.12 on. Its wheels share a directory, so all are reinstalled.
        requirements = ["numpy<2", *(f"{name}<4.12" for name in _get_opencv_versions())]
        return (
            f"torch {torch.__version__} cannot use numpy {numpy.__version__} ({error}). "
            f"Run `pip install --force-reinstall {' '.join(map(repr, requirements))}`."
        )
    return None


def _get_opencv_versions() -> dict[str, str]:
    return {name: version(name) for name in _OPENCV_DISTRIBUTIONS if any(distributions(name=name))}
