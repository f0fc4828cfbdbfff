"""The size of a model's training images, which is the default tile size."""

from ..tasks.trained_model import TrainedModel
from ..utils.config_tree import get_type_name, walk_dicts

_MAX_ASPECT_RATIO = 2


def get_training_size(trained: TrainedModel) -> tuple[int, int] | None:
    """Return the height and width of a typical training image, or None if the model does not record them."""
    if size := (trained.dataset_meta.get("template") or {}).get("size"):
        return size[0], size[1]
    for step in walk_dicts(trained.pipeline):
        if get_type_name(step) in ("Resize", "FixScaleResize") and (scale := step.get("scale")):
            width, height = (scale, scale) if isinstance(scale, int) else scale
            if not step.get("keep_ratio"):
                return height, width
            # With keep_ratio the long side is only a bound: ADE20K's is 2048, for a short side of 512.
            short_side, long_side = sorted((width, height))
            return short_side, min(long_side, _MAX_ASPECT_RATIO * short_side)
    # Without a resize, the model runs at the scale of the image, and was trained on crops of this size.
    size = (trained.cfg.get("model", {}).get("data_preprocessor") or {}).get("size")
    return (size[0], size[1]) if size else None
