"""Importing this module adds the ImageNet recipe to `mmpretrain.list_models` and `get_model`."""

from mmpretrain.apis import ModelHub

from .config.shipped import CONFIGS, ROOT

# The other metafiles hold detectors and segmentors, which mmpretrain cannot build.
ModelHub.register_model_index(CONFIGS / "imagenet/metafile.yml", config_prefix=ROOT)
