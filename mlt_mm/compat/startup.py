"""The patches that `import mlt_mm` applies, before a toolbox is imported or a checkpoint is read."""

from . import checkpoint_globals, find_loader, fork_bases, local_loader, mps, multimodal, spawned
from .torchvision_dynamo import import_torchvision


def install_patches(load_checkpoint: local_loader.PathLoader) -> None:
    """Apply each patch. mmengine will call `load_checkpoint` for every source that is not a URL."""
    import_torchvision()
    from . import mmcv_ext  # it imports torchvision too

    find_loader.install()
    mps.install()
    mmcv_ext.install()
    spawned.install()
    checkpoint_globals.install()
    local_loader.install_loader(load_checkpoint)
    multimodal.install()
    fork_bases.install()
