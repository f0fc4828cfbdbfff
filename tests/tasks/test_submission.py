import json
import shutil
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import mmengine
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmseg.datasets import CityscapesDataset
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mlt_mm.apis.submission import set_submission
from mlt_mm.tasks.detection.submission import CocoSubmission
from mlt_mm.tasks.segmentation.submission import CityscapesSubmission

from ..helpers import DEMOS, get_last_checkpoint_path, read_logged_values, run_test

# COCO's own ids, which have gaps, and the official label ids of the demo's Cityscapes classes.
CATEGORIES = {"person": 1, "car": 3, "traffic light": 10, "stop sign": 13}
LABEL_IDS = {"road": 7, "traffic light": 19, "traffic sign": 20, "sky": 23, "person": 24, "car": 26}
ANNOTATION_FILE = Path("coco/annotations/image_info_test-dev2017.json")


@pytest.fixture
def submit(trained):
    def run_submission(name, *flags):
        run_test(
            DEMOS[name],
            get_last_checkpoint_path(trained(name)),
            "--data-root",
            name,
            "--submit",
            "out",
            *flags,
        )

    return run_submission


@pytest.fixture
def coco_ground_truth(data):
    """The server's ground truth, for the validation set copied to the unlabeled test-dev layout."""
    content = json.loads((data["coco"] / "annotations/instances_val2017.json").read_text())
    names = {category["id"]: category["name"] for category in content["categories"]}
    content["categories"] = [dict(id=id, name=name) for name, id in CATEGORIES.items()]
    for annotation in content["annotations"]:
        annotation["category_id"] = CATEGORIES[names[annotation["category_id"]]]
    shutil.copytree(data["coco"] / "val2017", "coco/test2017")
    shutil.copy("coco/test2017/000000000001.jpg", "coco/test2017/000000000099.jpg")  # not in test-dev
    mmengine.dump({key: content[key] for key in ("info", "images", "categories")}, ANNOTATION_FILE)
    mmengine.dump(content, "truth.json")
    return COCO("truth.json")


@pytest.fixture
def frames(data):
    shutil.copytree(data["cityscapes"] / "leftImg8bit/val", "cityscapes/leftImg8bit/test")
    return sorted(Path("cityscapes/leftImg8bit/test/toytown").iterdir())


def read_archive(archive):
    with ZipFile(archive) as zip_file:
        return {name: zip_file.read(name) for name in zip_file.namelist()}


def read_coco_records(iou_type):
    name = f"detections_test-dev2017_{iou_type}_results"
    files = read_archive(f"out/{name}.zip")
    assert list(files) == [f"{name}.json"]
    return json.loads(files[f"{name}.json"])


def read_label_maps():
    files = read_archive("out/cityscapes_test.zip")
    return {name: np.asarray(Image.open(BytesIO(content))) for name, content in files.items()}


def test_coco_submission_scores_match_validation(submit, coco_ground_truth, trained, capsys):
    submit("coco")
    assert "covers 5 images, and the server scores 20,288" in capsys.readouterr().out
    for iou_type, key in (("bbox", "bbox"), ("segm", "segmentation")):
        records = read_coco_records(iou_type)
        assert {frozenset(record) for record in records} == {
            frozenset({"image_id", "category_id", key, "score"})
        }
        evaluation = COCOeval(coco_ground_truth, coco_ground_truth.loadRes(records), iou_type)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        expected = [
            read_logged_values(trained("coco"), f"coco/{iou_type}_mAP{suffix}")[-1]
            for suffix in ("", "_50", "_75", "_s")
        ]
        assert expected[1] > 0.1
        assert evaluation.stats[:4] == pytest.approx(expected, abs=0.001)


def test_coco_submission_contains_tta_predictions(submit, coco_ground_truth):
    submit("coco", "--tta", "--out", "all.pkl")
    samples = mmengine.load("all.pkl")
    boxes, masks = read_coco_records("bbox"), read_coco_records("segm")
    ids = list(CATEGORIES.values())
    for sample in samples:
        instances = sample["pred_instances"]
        image_records = [
            (box, mask) for box, mask in zip(boxes, masks, strict=True) if box["image_id"] == sample["img_id"]
        ]
        assert [box["category_id"] for box, _ in image_records] == [
            ids[label] for label in instances["labels"]
        ]
        corners = [(x, y, x + w, y + h) for x, y, w, h in (box["bbox"] for box, _ in image_records)]
        assert np.array(corners) == pytest.approx(instances["bboxes"].numpy(), abs=0.011)
        assert (
            rle.decode([mask["segmentation"] for _, mask in image_records]) == rle.decode(instances["masks"])
        ).all()
    assert {box["image_id"] for box in boxes} == {1, 2, 3, 4, 5}


def test_cityscapes_submission_accuracy_matches_validation(submit, frames, data, trained):
    frames[0].with_name(f"._{frames[0].name}").write_text("left by macOS")
    submit("cityscapes")
    maps = read_label_maps()
    assert list(maps) == [f"toytown_{number:06d}_000019.png" for number in range(5)]
    ids = np.array([LABEL_IDS.get(name, 0) for name in CityscapesDataset.METAINFO["classes"]])
    masks = sorted((data["cityscapes"] / "gtFine/val/toytown").iterdir())
    ground_truth = np.stack([ids[np.asarray(Image.open(mask))] for mask in masks])
    predicted = np.stack(list(maps.values()))
    assert (predicted.dtype, predicted.shape) == (np.uint8, ground_truth.shape)
    assert 100 * (predicted == ground_truth).mean() == pytest.approx(
        read_logged_values(trained("cityscapes"), "aAcc")[-1], abs=0.01
    )


def test_cityscapes_tta_ignores_existing_masks(submit, frames):
    blank = Path("cityscapes/gtFine/test/toytown/toytown_000000_000019_gtFine_labelTrainIds.png")
    blank.parent.mkdir(parents=True)
    blank.write_text("never opened")
    submit("cityscapes", "--tta", "--out", "all.pkl")
    ids = np.array(list(LABEL_IDS.values()))
    expected = [ids[sample["pred_sem_seg"]["data"][0]] for sample in mmengine.load("all.pkl")]
    assert np.array_equal(list(read_label_maps().values()), expected)
    assert np.shape(expected) == (5, 96, 128)


def test_coco_submission_rejects_unknown_class(submit, coco_ground_truth):
    ANNOTATION_FILE.write_text(ANNOTATION_FILE.read_text().replace("stop sign", "give way"))
    with pytest.raises(SystemExit, match="no category named 'stop sign'"):
        submit("coco")


def get_submission_error(name):
    dataset_type = dict(coco="CocoDataset", cityscapes="CityscapesDataset", ade20k="ADE20KDataset")[name]
    loader = dict(dataset=dict(type=dataset_type, data_root=name, pipeline=[]))
    cfg = Config(dict(default_scope="mmdet" if name == "coco" else "mmseg", test_dataloader=loader))
    with pytest.raises(ValueError) as caught:
        set_submission(cfg, Path("out"))
    return str(caught.value)


def test_submission_validates_data_before_building_model(coco_ground_truth, frames):
    assert "tests on ADE20KDataset" in get_submission_error("ade20k")
    torch.save({"weight": torch.ones(1)}, "weights.pth")
    with pytest.raises(SystemExit, match=r"truth\.json cannot be written to"):
        run_test(DEMOS["coco"], "weights.pth", "--data-root", "coco", "--submit", "truth.json")
    Path("coco/test2017/000000000004.jpg").unlink()
    assert "lacks 1 image of test-dev, such as 000000000004.jpg" in get_submission_error("coco")
    ANNOTATION_FILE.unlink()
    assert "Unzip test2017.zip and image_info_test2017.zip" in get_submission_error("coco")
    shutil.copy(frames[0], "cityscapes/leftImg8bit/test")
    assert f"{frames[0].name} twice" in get_submission_error("cityscapes")
    shutil.rmtree("cityscapes")
    assert "Unzip leftImg8bit_trainvaltest.zip" in get_submission_error("cityscapes")


def test_cityscapes_metric_writes_official_label_ids():
    metric = CityscapesSubmission("out")
    metric.dataset_meta = CityscapesDataset.METAINFO
    labels = torch.arange(19).view(1, 1, 19)
    metric.process(None, [dict(img_path="city/frame_leftImg8bit.png", pred_sem_seg=dict(data=labels))])
    metric.evaluate(1)
    expected = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
    assert read_label_maps()["frame.png"].tolist() == [expected]


def test_coco_metric_writes_boxes_and_masks(coco_ground_truth):
    metric = CocoSubmission("out", str(ANNOTATION_FILE))
    metric.dataset_meta = dict(classes=list(CATEGORIES))
    masks = torch.rand(1, 6, 8) < 0.5
    instances = dict(
        labels=torch.tensor([2]), bboxes=torch.tensor([[1.0, 2, 4, 6]]), scores=torch.ones(1), masks=masks
    )
    metric.process(None, [dict(img_id=3, pred_instances=instances)])
    metric.evaluate(1)
    assert read_coco_records("bbox") == [dict(image_id=3, category_id=10, bbox=[1, 2, 3, 4], score=1)]
    np.testing.assert_array_equal(rle.decode(read_coco_records("segm")[0]["segmentation"]), masks[0])
