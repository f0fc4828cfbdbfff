import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.evaluation import CocoMetric as StockCocoMetric
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

from mlt_mm.benchmark.evaluation import compute_coco_metrics, generate_coco_case
from mlt_mm.metrics.detection import CocoMetric
from mlt_mm.utils.errors import UsageError


def generate_case(seed=0, images=12):
    ground_truth, samples = generate_coco_case(np.random.default_rng(seed), images, classes=3)
    for annotation in ground_truth["annotations"][::5]:
        annotation["iscrowd"] = 1
    ground_truth["annotations"] = [
        annotation for annotation in ground_truth["annotations"] if annotation["image_id"] != 2
    ]
    samples[0]["pred_instances"] = {key: value[:0] for key, value in samples[0]["pred_instances"].items()}
    return ground_truth, samples


def compute_scores(metric_type, ground_truth, samples, **options):
    Path("truth.json").write_text(json.dumps(ground_truth))
    return compute_coco_metrics(metric_type, Path("truth.json"), copy.deepcopy(samples), classes=3, **options)


@settings(max_examples=8)
@given(seed=st.integers(0, 999))
def test_precision_and_recall_match_pycocotools(seed):
    tables, summarize = [], COCOeval.summarize

    def record_tables(evaluation):
        tables.append([np.asarray(evaluation.eval[name]) for name in ("precision", "recall")])
        summarize(evaluation)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(COCOeval, "summarize", record_tables)
        actual, expected = (
            compute_scores(metric_type, *generate_case(seed)) for metric_type in (CocoMetric, StockCocoMetric)
        )
    assert actual == expected
    assert 0 < actual["coco/segm_mAP"] < 1
    torch.testing.assert_close(tables[:2], tables[2:], rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    "options",
    [
        dict(classwise=True),
        dict(metric="proposal", proposal_nums=(3, 10, 100)),
        dict(iou_thrs=np.array([0.3, 0.5]), metric_items=["mAP", "mAP_50", "AR@100"]),
        dict(proposal_nums=(100, 1, 10), metric_items=["mAP", "AR@100", "AR@300"]),
    ],
    ids=str,
)
def test_options_match_mmdet(options):
    assert compute_scores(CocoMetric, *generate_case(), **options) == compute_scores(
        StockCocoMetric, *generate_case(), **options
    )


def test_mask_scores_match_mmdet():
    ground_truth, samples = generate_case()
    for instances in (sample["pred_instances"] for sample in samples):
        instances["mask_scores"] = 1 - instances["scores"]
    assert compute_scores(CocoMetric, ground_truth, samples) == compute_scores(
        StockCocoMetric, ground_truth, samples
    )


def test_outfile_prefix_writes_complete_files():
    for metric_type, name in ((CocoMetric, "actual"), (StockCocoMetric, "expected")):
        compute_scores(metric_type, *generate_case(), outfile_prefix=name)
    for iou_type in ("bbox", "segm"):
        assert Path(f"actual.{iou_type}.json").read_text() == Path(f"expected.{iou_type}.json").read_text()


def test_ground_truth_from_samples_matches_mmdet():
    ground_truth, samples = generate_case()
    for sample in samples:
        sample["instances"] = [
            dict(
                bbox=[x, y, x + w, y + h],
                bbox_label=annotation["category_id"] - 1,
                mask=annotation["segmentation"],
            )
            for annotation in ground_truth["annotations"]
            if annotation["image_id"] == sample["img_id"]
            for x, y, w, h in [annotation["bbox"]]
        ]
    actual, expected = (
        compute_coco_metrics(metric_type, None, samples, classes=3)
        for metric_type in (CocoMetric, StockCocoMetric)
    )
    assert actual == expected

    # mmdet passes the objects only to the first evaluation of a run.
    metric = CocoMetric(metric=["bbox", "segm"])
    metric.dataset_meta = {"classes": ["0", "1", "2"]}
    for _ in range(2):
        metric.process(None, samples)
        assert metric.evaluate(len(samples)) == expected


def test_scores_are_independent_of_id_type_and_order():
    """Here mmdet's metric reports APs under the wrong classes, and pycocotools never matches annotation 0."""
    ground_truth, samples = generate_case()
    expected = compute_scores(StockCocoMetric, ground_truth, samples, classwise=True)
    for category in ground_truth["categories"]:
        category["id"] = 10 - category["id"]
    for image in ground_truth["images"]:
        image.update(id=f"photo {image['id']:02}", height=480.0)
    for sample in samples:
        sample["img_id"] = f"photo {sample['img_id']:02}"
    for index, annotation in enumerate(ground_truth["annotations"][::-1]):
        annotation.update(
            id=index,
            category_id=10 - annotation["category_id"],
            image_id=f"photo {annotation['image_id']:02}",
        )
        annotation["iscrowd"] = bool(annotation["iscrowd"])
    assert compute_scores(CocoMetric, ground_truth, samples, classwise=True) == expected


@pytest.mark.parametrize("options", [{}, dict(classwise=True, outfile_prefix="out"), dict(metric="proposal")])
def test_scores_are_zero_without_detections(options):
    ground_truth, samples = generate_case()
    expected = {
        key: min(value, 0)
        for key, value in compute_scores(CocoMetric, ground_truth, samples, **options).items()
    }
    assert 0 in expected.values()
    assert compute_scores(CocoMetric, ground_truth, samples[:1], **options) == expected
    if "outfile_prefix" in options:
        assert Path("out.bbox.json").read_text() == Path("out.segm.json").read_text() == "[]"


def test_metric_rejects_samples_without_objects():
    samples = [{**sample, "instances": []} for sample in generate_case()[1]]
    with pytest.raises(UsageError, match="no object to score"):
        compute_coco_metrics(CocoMetric, None, samples, classes=3)


def test_format_only_accepts_unlabeled_file():
    ground_truth, samples = generate_case()
    assert (
        compute_scores(
            CocoMetric, ground_truth | dict(annotations=[]), samples, format_only=True, outfile_prefix="a"
        )
        == {}
    )
    assert json.loads(Path("a.bbox.json").read_text())


def test_metric_rejects_mismatched_ann_file():
    ground_truth, samples = generate_case()
    with pytest.raises(UsageError, match="ann_file has no image 13"):
        compute_scores(CocoMetric, ground_truth, [*samples, {**samples[-1], "img_id": 13}])
    with pytest.raises(UsageError, match="predicts label 2, but only 2"):
        compute_coco_metrics(CocoMetric, Path("truth.json"), samples, classes=2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.parametrize("shape", [(3, 37, 50), (2, 1, 9), (2, 9, 1), (0, 5, 5)])
def test_mask_encoding_matches_pycocotools(shape, dtype):
    masks = (torch.rand(shape) < 0.4).to(dtype)
    sample = {**generate_case()[1][0], "instances": []}
    sample["pred_instances"]["masks"] = masks
    metric = CocoMetric()
    metric.process(None, [sample])
    assert metric.results[0][1]["masks"] == [
        rle.encode(np.asfortranarray(mask.byte().numpy())) for mask in masks
    ]
    assert sample["pred_instances"]["masks"] is masks
