"""The dataset mixin with which a crop decodes only the rows of a JPEG that it needs."""

from typing import Any

from mmengine.dataset import Compose

from .images import DEFER_DECODING_KEY, LoadImageFromFile


class DeferredDecodingMixin:
    """Makes the loader return an `EncodedJpeg` if the next step sets `accepts_encoded_jpeg`.

    This is no argument of the loader: any step that a user inserts before the crop needs an array, and
    dataset validation must decode the whole file. List this mixin before the stock dataset.
    """

    def prepare_data(self: Any, idx: int) -> Any:
        sample = self.get_data_info(idx)
        # The classes must match exactly: a subclass may read the pixels, as browse_dataset.py does.
        steps = self.pipeline.transforms if type(self.pipeline) is Compose else []
        first_types = [type(step) for step in steps[:2]]
        if first_types[:1] == [LoadImageFromFile] and "accepts_encoded_jpeg" in vars(first_types[-1]):
            sample[DEFER_DECODING_KEY] = True
        return self.pipeline(sample)
