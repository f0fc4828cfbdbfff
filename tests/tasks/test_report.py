"""The class distribution table and the sample grid of check_data."""

from collections import Counter
from io import BytesIO

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData, PixelData
from mmpretrain.structures import DataSample
from mmseg.structures import SegDataSample
from PIL import Image

from mlt_mm.apis.dataset_report import draw_sample_grid, format_class_distribution
from mlt_mm.tasks import get_task
from mlt_mm.tasks.palette import get_label_color

CLASSES = ("a", "b")
BLACK = (0, 0, 0)
COLOR = get_label_color(1)
HALF_COLOR = pytest.approx([value / 2 for value in COLOR], abs=1)


def draw_at_double_size(scope, sample):
    image = np.zeros((320, 320, 3), np.uint8)
    return get_task(dict(default_scope=scope)).draw_ground_truth(image, sample, CLASSES, 2)


def test_class_distribution_keeps_numeric_names_and_excludes_ignore_index():
    counts = dict(train=Counter({0: 3000, 1: 1000, 255: 7}), val=Counter())
    assert [line.split() for line in format_class_distribution(("007", "1e3"), counts).splitlines()] == [
        ["class", "train", "val"],
        ["007", "3,000", "75.0%", "0", "0.0%"],
        ["1e3", "1,000", "25.0%", "0", "0.0%"],
    ]


def test_count_labels_skips_crowds_and_repeated_labels():
    instances = [dict(bbox_label=1), dict(bbox_label=1), dict(bbox_label=0, ignore_flag=1)]
    assert get_task(dict(default_scope="mmdet")).count_labels(dict(instances=instances)) == {1: 2}
    assert get_task(dict(default_scope="mmpretrain")).count_labels(dict(gt_label=[0, 2, 2])) == {0: 1, 2: 1}


def test_class_label_is_drawn_as_caption():
    assert draw_at_double_size("mmpretrain", DataSample().set_gt_label(1)).getpixel((0, 0)) == COLOR


def test_boxes_and_masks_are_scaled_with_the_image():
    masks = np.zeros((1, 160, 160), np.uint8)
    masks[0, 60:80, 100:120] = 1
    instances = InstanceData(
        bboxes=torch.tensor([[90.0, 40, 130, 90]]),
        labels=torch.tensor([1]),
        masks=BitmapMasks(masks, 160, 160),
    )
    image = draw_at_double_size("mmdet", DetDataSample(gt_instances=instances))
    assert image.getpixel((180, 150)) == COLOR
    assert image.getpixel((201, 121)) == HALF_COLOR
    assert image.getpixel((198, 121)) == BLACK


def test_ignored_pixels_are_not_colored():
    labels = torch.full((1, 160, 160), 255)
    labels[0, :, 80:] = 1
    image = draw_at_double_size("mmseg", SegDataSample(gt_sem_seg=PixelData(data=labels)))
    assert image.getpixel((159, 5)) == BLACK
    assert image.getpixel((160, 5)) == HALF_COLOR


@pytest.mark.parametrize(("bgr", "expected"), [((0, 0, 200), (200, 0, 0)), ((90,), (90, 90, 90))])
def test_sample_grid_shows_rgb_pixels(bgr, expected):
    inputs = torch.tensor(bgr, dtype=torch.uint8)[:, None, None].expand(-1, 8, 10)
    dataset = [dict(inputs=inputs, data_samples=DataSample().set_gt_label(0))]
    grid = Image.open(BytesIO(draw_sample_grid(dataset, CLASSES, get_task(dict(default_scope="mmpretrain")))))
    assert grid.getpixel((grid.width - 100, grid.height - 100)) == pytest.approx(expected, abs=3)
