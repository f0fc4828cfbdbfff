"""Reading COCO files through the dataset and the metric that the tools substitute for the stock ones."""

import copy
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.registry import DATASETS, METRICS, init_default_scope
from PIL import Image
from pycocotools import mask as rle

from mlt_mm.data.importers.coco_file import read_coco
from mlt_mm.tasks import get_task
from mlt_mm.utils.errors import UsageError

CLASSES = ("cat", "dog", "émeu")
SQUARE_MASK = np.zeros((20, 30), np.uint8, order="F")
SQUARE_MASK[2:10, 4:12] = 1


def create_coco_content():
    """Return a COCO file's content in which image i has one object of class i, and the last has none."""
    geometry = dict(bbox=[4, 2, 8, 8], area=64, iscrowd=0, segmentation=[[4, 2, 12, 2, 12, 10, 4, 10]])
    return dict(
        images=[dict(id=i, file_name=f"día/{i}.png", width=30, height=20) for i in range(4)],
        categories=[dict(id=i + 1, name=name) for i, name in enumerate(CLASSES)],
        annotations=[
            dict(id=i + 1, image_id=i, category_id=i + 1, **copy.deepcopy(geometry)) for i in range(3)
        ],
    )


def load_and_evaluate(content, encoding="utf-8", classes=CLASSES, **config):
    """Return each image's objects, and the box and mask mAP of predicting exactly those objects."""
    Path("día").mkdir(exist_ok=True)
    for i in range(4):
        Image.new("RGB", (30, 20)).save(f"día/{i}.png")
    Path("a.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    init_default_scope("mmdet")
    cfg = Config(dict(default_scope="mmdet", **config))
    steps = [
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations", with_mask=True),
        dict(type="PackDetInputs"),
    ]
    dataset, metric = get_task(cfg).override_components(
        cfg,
        [
            dict(
                type="CocoDataset",
                ann_file="a.json",
                data_prefix=dict(img=""),
                metainfo=dict(classes=classes),
                pipeline=steps,
            ),
            dict(type="mmdet.CocoMetric", ann_file="a.json", metric=["bbox", "segm"], classwise=True),
        ],
    )
    dataset, metric = DATASETS.build(dataset), METRICS.build(metric)
    metric.dataset_meta, objects = dataset.metainfo, []
    for sample in (dataset[i]["data_samples"] for i in range(len(dataset))):
        ground_truth = sample.gt_instances
        masks, boxes = torch.from_numpy(ground_truth.masks.masks), ground_truth.bboxes.tensor
        objects.append(
            (
                ground_truth.labels.tolist(),
                boxes.tolist(),
                [(mask.numpy() == SQUARE_MASK).all() for mask in masks],
            )
        )
        predictions = dict(
            labels=ground_truth.labels, bboxes=boxes, masks=masks, scores=torch.ones(len(ground_truth))
        )
        metric.process(None, [dict(img_id=sample.img_id, ori_shape=(20, 30), pred_instances=predictions)])
    scores = metric.evaluate(len(dataset))
    return objects, (scores["coco/bbox_mAP"], scores["coco/segm_mAP"])


def create_expected_objects(*labels):
    return [([], [], []) if label is None else ([label], [[4, 2, 12, 10]], [True]) for label in labels]


EXPECTED_RESULT = create_expected_objects(0, 1, 2, None), (1, 1)


@given(order=st.permutations(range(3)), ids=st.lists(st.integers(0, 99), min_size=3, max_size=3, unique=True))
def test_dataset_matches_categories_by_name(order, ids):
    content = create_coco_content()
    content["categories"] = [dict(id=ids[i], name=CLASSES[i]) for i in order]
    for annotation, category_id in zip(content["annotations"], ids, strict=True):
        annotation["category_id"] = category_id
    assert load_and_evaluate(content) == EXPECTED_RESULT


def test_dataset_accepts_missing_class_and_unused_category():
    content = create_coco_content()
    del content["categories"][0], content["annotations"][0]
    assert load_and_evaluate(content) == (create_expected_objects(None, 1, 2, None), (1, 1))
    assert load_and_evaluate(create_coco_content(), classes=["émeu", "cat"]) == (
        create_expected_objects(1, None, 0, None),
        (1, 1),
    )


@pytest.mark.parametrize("format_id", [float, "{:03}".format], ids=["1.0", "001"])
def test_dataset_accepts_non_integer_ids_with_missing_class(format_id):
    content = create_coco_content()
    del content["categories"][2], content["annotations"][2]
    create_editor("categories", id=format_id)(content)
    create_editor("images", id=format_id)(content)
    create_editor("annotations", image_id=format_id, category_id=format_id)(content)
    assert load_and_evaluate(content) == (create_expected_objects(0, 1, None, None), (1, 1))


def create_editor(section, **changes):
    """Return a function that applies `changes` to each entry of `section`. None deletes the key."""

    def edit(content):
        for entry in content[section]:
            for key, value in changes.items():
                entry[key] = value(entry[key]) if callable(value) else value
                if value is None:
                    del entry[key]

    return edit


RLE_COUNTS = [82, *[8, 12] * 7, 8, 600 - 82 - 148]
VALID_EDITS = {
    "backslashes": create_editor("images", file_name=lambda name: name.replace("/", "\\")),
    "sizes as floats": create_editor("images", width=30.0),
    "NFD accents": create_editor("categories", name=lambda name: unicodedata.normalize("NFD", name)),
    "compressed RLE": create_editor(
        "annotations", segmentation=dict(size=[20, 30], counts=rle.encode(SQUARE_MASK)["counts"].decode())
    ),
    "plain RLE": create_editor("annotations", segmentation=dict(size=[20, 30], counts=RLE_COUNTS)),
    "unnested polygon": create_editor("annotations", segmentation=lambda polygons: polygons[0]),
    "extra two-point polygon": create_editor(
        "annotations", segmentation=lambda polygons: [[1, 1, 25, 18], *polygons]
    ),
    "masks only": create_editor("annotations", bbox=None, area=None, iscrowd=None),
    "an area of 0": create_editor("annotations", area=0),
    "duplicate annotation ids": create_editor("annotations", id=0),
    "Roboflow's supercategory": lambda content: content["categories"].insert(0, dict(id=0, name="dog")),
}


@pytest.mark.parametrize("edit", VALID_EDITS)
def test_dataset_accepts_valid_variant(edit):
    VALID_EDITS[edit](content := create_coco_content())
    assert load_and_evaluate(content) == EXPECTED_RESULT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_dataset_accepts_byte_order_mark(encoding):
    assert load_and_evaluate(create_coco_content(), encoding) == EXPECTED_RESULT


def test_crowd_is_excluded_from_training_and_evaluation():
    content = create_coco_content()
    crowd = dict(image_id=3, iscrowd=1, segmentation=dict(size=[20, 30], counts=RLE_COUNTS))
    content["annotations"].append(content["annotations"][0] | crowd)
    assert load_and_evaluate(content) == EXPECTED_RESULT


INVALID_EDITS = {
    "no category named 'cat', 'dog', 'émeu', and has 'CAT', 'DOG', 'ÉMEU'": create_editor(
        "categories", name=str.upper
    ),
    "has the image_id 9": create_editor("annotations", image_id=9),
    "of día/0.png has the category_id 0": create_editor("annotations", category_id=0),
    "in fractions": create_editor("annotations", bbox=[0.1, 0.1, 0.3, 0.4]),
    "is not in 30×20": create_editor("annotations", bbox=[40, 2, 8, 8]),
    "4, 2, 12, 10., which is its mask's corners": create_editor("annotations", bbox=[4, 2, 12, 10]),
    "4, 2, 11, 9., which is its mask's corners": create_editor(
        "annotations", bbox=[4, 2, 11, 9], segmentation=dict(size=[20, 30], counts=RLE_COUNTS)
    ),
    "a mask of size .30, 20.": create_editor(
        "annotations", segmentation=dict(size=[30, 20], counts=RLE_COUNTS)
    ),
    "runs that do not add up": create_editor("annotations", segmentation=dict(size=[20, 30], counts=[5])),
    "odd number": create_editor("annotations", segmentation=[[1, 2, 3, 4, 5, 6, 7]]),
    "is malformed": create_editor("annotations", segmentation=dict(counts=RLE_COUNTS)),
    "has '4px' in its box": create_editor("annotations", bbox=["4px", "2", "8", "8"]),
    "has 'nan' in its area": create_editor("annotations", area="nan"),
    "has 'maybe' in its iscrowd": create_editor("annotations", iscrowd="maybe"),
    "7, in annotations, is not a JSON object": lambda content: content["annotations"].append(7),
    "has None in its polygon": create_editor("annotations", segmentation=[[4, 2, 12, None, 12, 10]]),
    "has nan in its polygon": create_editor("annotations", segmentation=[[4, 2, 12, float("nan"), 12, 10]]),
    "a size that is not a number": create_editor("images", width="30px"),
    "has boxes and no masks": create_editor("annotations", segmentation=[]),
    "'día/0.png'.* a box and no mask": lambda content: content["annotations"][0].update(segmentation=[]),
    "several images have the id 0": create_editor("images", id=0),
    "has no width": create_editor("images", width=None),
    "has no categories": lambda content: content.pop("categories"),
}


@pytest.mark.parametrize("message", INVALID_EDITS)
def test_dataset_rejects_invalid_file(message):
    INVALID_EDITS[message](content := create_coco_content())
    with pytest.raises(UsageError, match=f"a.json.*{message}"):
        load_and_evaluate(content)


def test_read_coco_keeps_box_of_empty_polygon():
    create_editor("annotations", segmentation=[[]])(content := create_coco_content())
    Path("a.json").write_text(json.dumps(content))
    assert [annotation["bbox"] for annotation in read_coco("a.json")["annotations"]] == [[4, 2, 8, 8]] * 3


ID_TYPES = [int, float, str, "{}.0".format, "{:03}".format]
NUMBER_TYPES = [int, float, str, "{:.1f}".format]
FALSE_VALUES = [0, 0.0, False, None, "0", "0.0", "false", "False", ""]
TRUE_VALUES = [1, 1.0, True, "1", "1.0", "true", "True"]


@given(random=st.randoms(use_true_random=True))
def test_dataset_accepts_any_json_type(random):
    def randomize_types(entry, keys, types):
        def convert(value):
            return list(map(convert, value)) if isinstance(value, list) else random.choice(types)(value)

        entry.update({key: convert(entry[key]) for key in keys if key in entry})

    content = create_coco_content()
    content["annotations"].append(copy.deepcopy(content["annotations"][0]) | dict(image_id=3))
    for annotation in content["annotations"]:
        annotation.update(iscrowd=random.choice(FALSE_VALUES), ignore=random.choice(FALSE_VALUES))
    content["annotations"][3]["iscrowd"] = random.choice(TRUE_VALUES)
    mask = dict(size=[20, 30], counts=RLE_COUNTS)
    randomize_types(mask, ["size", "counts"], NUMBER_TYPES)
    for entry in (*content["images"], *content["categories"], *content["annotations"]):
        randomize_types(entry, ["id", "image_id", "category_id"], ID_TYPES)
        randomize_types(entry, ["width", "height", "bbox", "area", "segmentation"], NUMBER_TYPES)
    content["annotations"][1]["segmentation"] = mask
    assert load_and_evaluate(content) == EXPECTED_RESULT


def test_dataset_accepts_mixed_integer_and_string_ids():
    content = create_coco_content()
    content["images"][1]["id"] = content["annotations"][1]["image_id"] = "frame-b"
    content["categories"][2]["id"] = content["annotations"][2]["category_id"] = "bird"
    content["annotations"][0]["bbox"] = "[4, 2, 8, 8]"
    assert load_and_evaluate(content) == EXPECTED_RESULT


@pytest.mark.parametrize("value", TRUE_VALUES, ids=repr)
def test_dataset_skips_ignored_object(value):
    content = create_coco_content()
    content["annotations"][0]["ignore"] = value
    assert load_and_evaluate(content)[0] == create_expected_objects(None, 1, 2, None)


def make_brush_mask(**entries):
    return dict(iscrowd=1, segmentation=dict(size=[20, 30], counts=RLE_COUNTS), **entries)


@pytest.mark.parametrize("brush_count", [1, 3])
def test_cvat_brush_masks_are_single_objects(brush_count):
    create_editor("annotations", attributes=dict(occluded=False))(content := create_coco_content())
    for annotation in content["annotations"][:brush_count]:
        annotation.update(make_brush_mask())
    assert load_and_evaluate(content) == EXPECTED_RESULT


@pytest.mark.parametrize("attributes", [None, dict(occluded=False, is_crowd="true")])
def test_crowd_flag_is_preserved_among_cvat_brush_masks(attributes):
    create_editor("annotations", **make_brush_mask(attributes=dict(occluded=False)))(
        content := create_coco_content()
    )
    content["annotations"].append(content["annotations"][0] | dict(image_id=3, attributes=attributes))
    assert load_and_evaluate(content) == EXPECTED_RESULT


@pytest.mark.parametrize(
    ("header", "mask_count"), [({}, 5), (dict(licenses=[dict(name="", id=0, url="")]), 1)]
)
def test_ambiguous_iscrowd_requires_option(header, mask_count):
    content = create_coco_content() | header
    content["annotations"] += [content["annotations"][0] | make_brush_mask(image_id=3)] * mask_count
    with pytest.raises(UsageError, match=r"a.json has iscrowd=1.*iscrowd=object.*iscrowd=crowd"):
        load_and_evaluate(content)
    assert load_and_evaluate(content, iscrowd="crowd") == EXPECTED_RESULT
    objects, scores = load_and_evaluate(content, iscrowd="object")
    assert (objects[3][0], scores) == ([0] * mask_count, (1, 1))
    with pytest.raises(UsageError, match="iscrowd must be one of"):
        load_and_evaluate(content, iscrowd="yes")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (create_editor("annotations", iscrowd=1), "only crowd regions"),
        (create_editor("annotations", category_id=3), "'cat'"),
    ],
)
def test_metric_rejects_file_without_objects(edit, message):
    edit(content := create_coco_content())
    with pytest.raises(UsageError, match=f"a.json has no object to score.*{message}"):
        load_and_evaluate(content, classes=["cat"])
