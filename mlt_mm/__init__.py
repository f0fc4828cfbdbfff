"""The MLT backbone for OpenMMLab. Importing this package registers `type='MLT'` in every toolbox."""

from typing import Any

from .config.shipped import config_path
from .utils.environment import find_import_error
from .version import __version__

__all__ = ["MLT", "__version__", "config_path"]

_import_error = find_import_error()

if not _import_error:
    from .checkpoint.toolbox_loading import load_for_toolbox
    from .compat.startup import install_patches

    install_patches(load_for_toolbox)

    from . import engine  # noqa: F401  (these imports register components)
    from .models import initializers, neck  # noqa: F401
    from .models.backbone import MLT
else:
    # `mlt_mm.nn` needs only torch, so importing the package must still succeed.
    def __getattr__(name: str) -> Any:
        if name == "MLT":
            raise ImportError(_import_error)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
