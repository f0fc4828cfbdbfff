import numpy as np
import pytest

from mlt_mm.predict import Predictor
from mlt_mm.utils.errors import UsageError

from ..export.test_onnx_predict import write_segmentor
from .test_video import write_video


def test_onnx_file_predicts_video_in_tiles():
    model = write_segmentor()  # the logits are the pixels, so tiles must not change any label
    with pytest.raises(UsageError, match=r"does not record the size.*--tile-size"):
        Predictor(model, tile=True)
    results = list(Predictor(model, tile_size=(40, 32)).predict(write_video("clip.mp4", 2), batch_size=3))
    assert [result.frame.index for result in results] == [0, 1]
    for result in results:
        np.testing.assert_array_equal(result.labels, result.image.argmax(2))
