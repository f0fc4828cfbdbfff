"""The labels of the synthetic datasets match their images."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mmdet.datasets.api_wrappers import COCO
from PIL import Image
from pycocotools import mask as rle

from mlt_mm.data.synthetic.scenes import CLASSES, OBJECT_STYLES, draw_scene


@given(st.permutations(list(OBJECT_STYLES)), st.integers(0, 1000))
def test_draw_scene_outlines_match_labels(object_classes, seed):
    scene = draw_scene(np.random.default_rng(seed), 512, 200, object_classes, noise_std=6)
    for class_name, outline in scene.objects:
        assert ((outline >= 0) & (outline <= (512, 200))).all()
        polygon_mask = rle.decode(rle.frPyObjects([outline.ravel().tolist()], 200, 512))[..., 0] > 0
        label_mask = scene.labels == CLASSES.index(class_name)
        assert (polygon_mask & label_mask).sum() / (polygon_mask | label_mask).sum() > 0.9


def test_coco_boxes_and_areas_match_their_masks(data):
    coco = COCO(str(data["coco"] / "annotations/instances_train2017.json"))
    assert len(coco.anns) >= 64
    for annotation in coco.anns.values():
        mask = coco.annToRLE(annotation)
        np.testing.assert_allclose(rle.toBbox(mask), annotation["bbox"], atol=2)
        np.testing.assert_allclose(rle.area(mask), annotation["area"], rtol=0.15)


def test_masks_use_label_ids_of_each_dataset(data):
    def read_unique_values(files):
        return set(np.unique([np.asarray(Image.open(file)) for file in files]))

    assert read_unique_values(data["cityscapes"].glob("gtFine/train/*/*.png")) == {0, 6, 7, 10, 11, 13}
    assert read_unique_values(data["ade20k"].glob("annotations/training/*.png")) == {3, 7, 13, 21, 44, 137}
