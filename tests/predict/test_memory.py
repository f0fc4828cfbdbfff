import tracemalloc
import weakref
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.registry import MODELS, init_default_scope
from mmpretrain.datasets import CenterCrop, ResizeEdge
from mmseg.models import UPerHead
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from mlt_mm.cli import predict
from mlt_mm.predict import Classification, Predictor, resizing
from mlt_mm.predict.geometry import CoordinateMap
from mlt_mm.predict.threads import map_in_threads
from mlt_mm.tasks.segmentation import label_maps
from mlt_mm.tasks.segmentation.inference import predict_label_maps
from mlt_mm.tasks.segmentation.memory import reduce_activation_memory
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError

from .common import RELEASED_CHECKPOINTS, TINY_CLASSIFIER, generate_noise_image, run_predict


class LargestTensorRecorder(TorchDispatchMode):
    """Records the largest element count among the outputs of torch's operators."""

    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        outputs = function(*args, **kwargs or {})
        counts = [item.numel() for item in tree_flatten(outputs)[0] if torch.is_tensor(item)]
        self.element_count = max([self.element_count, *counts])
        return outputs


def test_queue_is_bounded_by_pixels():
    pixel_counts, consumed = [1, 1, 1, 1, 3, 3, 9, 9, 1, 1], []

    def generate_items():
        for count in pixel_counts:
            consumed.append(count)
            yield count

    results = map_in_threads(str, generate_items(), prefetch_count=8, count_pixels=int, max_pixels=4)
    assert [(result, len(consumed)) for result in results] == list(
        zip(map(str, pixel_counts), [5, 5, 5, 6, 6, 7, 7, 8, 10, 10], strict=True)
    )


def test_command_keeps_one_large_image_in_memory(monkeypatch):
    monkeypatch.setattr(Classification, "max_pixels_in_flight", 1000)
    Path("photos").mkdir()
    for index in range(6):
        Image.fromarray(generate_noise_image(40, 40, index)).save(f"photos/{index}.png")
    images, live_counts, forward = [], [], Predictor._forward

    def record_live_images(predictor, batch, point):
        images.extend(weakref.ref(item.image) for item in batch)
        live_counts.append(sum(image() is not None for image in images))
        return forward(predictor, batch, point)

    monkeypatch.setattr(predict.Predictor, "_forward", record_live_images)
    run_predict(TINY_CLASSIFIER, "photos")
    assert live_counts == [1] * 6


def test_dense_model_releases_decoded_image():
    predictor = Predictor(RELEASED_CHECKPOINTS["semantic_segmentation"], device="cpu")
    image, traced_bytes = generate_noise_image(8, 8).repeat(300, 0).repeat(300, 1), []
    Image.fromarray(image).save("photo.bmp")
    predictor.trained.model.backbone.register_forward_pre_hook(
        lambda *_: traced_bytes.append(tracemalloc.get_traced_memory()[0])
    )
    tracemalloc.start()
    try:
        result = predictor("photo.bmp")
    finally:
        tracemalloc.stop()
    assert traced_bytes[0] < image.nbytes / 4
    np.testing.assert_array_equal(result.image, image)


def test_masks_are_encoded_without_a_stack_of_bitmaps():
    predictor = Predictor(RELEASED_CHECKPOINTS["instance_segmentation"], device="cpu")
    roi_head = predictor.trained.model.roi_head
    roi_head.test_cfg.update(score_thr=0, max_per_img=20)
    roi_head.mask_head.conv_logits.register_forward_hook(
        lambda _, inputs, logits: torch.arange(logits[0].numel()).view_as(logits[0]).sin().expand_as(logits)
    )
    image = generate_noise_image(600, 800)
    tracemalloc.start()
    try:
        with LargestTensorRecorder() as largest:
            result = predictor(image, channels="rgb")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(result.mask(index).any() for index in range(20))
    assert max(largest.element_count, peak_bytes) < 20 * 600 * 800


@pytest.mark.parametrize(
    "test_cfg",
    [dict(mode="whole"), dict(mode="slide", crop_size=(48, 128), stride=(32, 64))],
    ids=["whole", "slide"],
)
def test_label_map_matches_mmseg_without_full_size_logits(test_cfg, monkeypatch):
    monkeypatch.setattr(label_maps, "_CPU_TILE", (8, 1 << 16))
    trained = Predictor(RELEASED_CHECKPOINTS["semantic_segmentation"], device="cpu").trained
    config = deepcopy(trained.cfg.model)
    config.decode_head.update(num_classes=150)
    config.data_preprocessor.update(test_cfg=dict(size_divisor=32))
    config.update(test_cfg=test_cfg)
    init_default_scope("mmseg")
    model = MODELS.build(config).eval()
    model.decode_head.conv_seg.bias.data.zero_()
    steps = [dict(type="Resize", scale=(90, 60)), dict(type="PackSegInputs")]
    sample = Compose(steps)(dict(img=generate_noise_image(100, 150), ori_shape=(100, 150)))
    batch = {key: [value] for key, value in sample.items()}
    with torch.no_grad():
        expected = model.test_step(deepcopy(batch))[0].pred_sem_seg.data[0]
        with LargestTensorRecorder() as largest:
            (labels,) = predict_label_maps(model, batch)
    assert len(expected.unique()) > 1
    assert (labels != expected).float().mean() < 1e-3
    assert largest.element_count < 150 * 60 * 90 / 4


@pytest.mark.parametrize("norm_cfg", [None, dict(type="BN")])
def test_upernet_head_matches_mmseg_without_its_concatenation(norm_cfg):
    head = UPerHead(
        in_channels=[4] * 4, in_index=(0, 1, 2, 3), channels=8, num_classes=3, norm_cfg=norm_cfg
    ).eval()
    features = [torch.randn(2, 4, 33 >> level, 50 >> level) for level in range(4)]
    with torch.no_grad():
        expected = head(features)
        reduce_activation_memory(head, supports_channels_last=True)
        with LargestTensorRecorder() as largest:
            torch.testing.assert_close(head(features), expected)
    assert largest.element_count == 2 * 8 * 33 * 50


@pytest.mark.parametrize("size", [(64, 96), (33, 97)])
def test_semantic_fpn_matches_mmseg(size):
    checkpoint, images = RELEASED_CHECKPOINTS["semantic_segmentation"], torch.randn(2, 3, *size)
    expected = load_trained(checkpoint, device="cpu").model(images)
    torch.testing.assert_close(Predictor(checkpoint, device="cpu").trained.model(images), expected)


def test_label_map_outputs_allocate_no_int64_copy():
    predictor = Predictor(RELEASED_CHECKPOINTS["semantic_segmentation"], device="cpu")
    result = predictor(np.zeros((2000, 3000), np.uint8))
    tracemalloc.start()
    try:
        result.to_json(), result.draw(), result.label_map()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * result.pixel_count


@pytest.mark.parametrize("task", RELEASED_CHECKPOINTS)
def test_extreme_aspect_ratios_are_predicted_in_little_memory(task):
    predictor = Predictor(RELEASED_CHECKPOINTS[task], device="cpu")
    for shape in ((2, 20000), (20000, 2)):
        image = generate_noise_image(*shape)
        tracemalloc.start()
        try:
            result = predictor(image, channels="rgb")
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert result.draw().size == shape[::-1]
        assert peak_bytes < 10_000_000


@pytest.mark.parametrize("backend", ["pillow", "cv2"])
@pytest.mark.parametrize("shape", [(2, 2000), (1501, 3), (7, 2999), (2500, 37)])
def test_resizing_only_the_crop_matches_mmpretrain(shape, backend, monkeypatch):
    monkeypatch.setattr(resizing, "_MAX_RESIZED_PIXELS", 0)
    resize, crop = ResizeEdge(scale=64, backend=backend, interpolation="bicubic"), CenterCrop((56, 48))
    image, outputs = generate_noise_image(*shape), []
    for apply_resize in (resizing.apply_transform, apply_stock_transform):
        results, coordinate_map = apply_resize(resize, crop, dict(img=image), CoordinateMap(), "a")
        results, coordinate_map = apply_stock_transform(crop, None, results, coordinate_map, "a")
        outputs.append((results["img"].astype(int), coordinate_map.to_input([1, 1])))
    np.testing.assert_allclose(outputs[0][0], outputs[1][0], atol=2)
    np.testing.assert_allclose(outputs[0][1], outputs[1][1])


def apply_stock_transform(transform, next_transform, results, coordinate_map, source):
    shape, results = results["img"].shape, transform(results)
    return results, coordinate_map.apply_transform(transform, shape, results["img"].shape)


def test_resize_rejects_unbounded_enlargement():
    with pytest.raises(UsageError, match=r"thin\.png is 20000×2.*2,560,000 pixels"):
        resizing.apply_transform(
            ResizeEdge(scale=256), None, dict(img=generate_noise_image(2, 20000)), CoordinateMap(), "thin.png"
        )
