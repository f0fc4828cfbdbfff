"""The report of generated predictions, against the toolboxes' metrics."""

import multiprocessing
import os
import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import hotcoco
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.evaluation import Accuracy, MultiLabelMetric, SingleLabelMetric
from mmseg.evaluation import IoUMetric

from mlt_mm.benchmark.evaluation import generate_coco_case
from mlt_mm.compat.gather import use_network_gather
from mlt_mm.metrics import segmentation
from mlt_mm.report.charts import MAX_POINT_COUNT, build_chart
from mlt_mm.tasks.detection.error_analysis import match_boxes
from mlt_mm.tasks.error_analysis import WORST_SAMPLE_COUNT
from mlt_mm.tasks.segmentation.error_analysis import SegmentationAnalysis

from .generated import (
    create_classifier_sample,
    create_segmentor_sample,
    evaluate_classifier,
    evaluate_detector,
    run_evaluation,
    write_image,
)

pytestmark = pytest.mark.every_stack


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = Counter(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.sources += [value for name, value in attributes if name in ("src", "href", "onerror")]

    def handle_data(self, text):
        self.texts.append(text)


def list_scores(result, title):
    return [entry["scores"][title] for entry in result.evaluation["classes"]]


def read_matrix(result):
    content = result.evaluation["confusion_matrix"]
    matrix = np.zeros((len(content["names"]),) * 2, int)
    for label, predicted, count in content["entries"]:
        matrix[label, predicted] = count
    return matrix


@pytest.mark.parametrize("rule", [None, dict(thr=0.7), dict(topk=2)], ids=["single", "threshold", "top-k"])
def test_class_scores_equal_mmpretrain(rule):
    scores = torch.rand(60, 4)
    labels = [(torch.rand(4) < 0.4).nonzero()[:, 0] if rule else index % 4 for index in range(60)]
    samples = [create_classifier_sample("", *pair) for pair in zip(labels, scores, strict=True)]
    metric = MultiLabelMetric(**rule, average=None) if rule else SingleLabelMetric(average=None)
    result = run_evaluation("mmpretrain", list("abcd"), [""] * 60, [samples[:7], samples[7:]], [metric])
    for title in ("Precision", "Recall", "F1"):
        (expected,) = (values for name, values in result.metrics.items() if f"/{title.lower()}" in name)
        assert list_scores(result, title) == pytest.approx(expected, abs=0.006)
    assert read_matrix(result).shape == ((5, 5) if rule else (4, 4))


def test_worst_images_are_the_most_confident_errors_and_padding_is_not_counted():
    confidences = (torch.randperm(21) / 50 + 0.55).tolist()
    paths = [f"{confidence:.2f}.png" for confidence in confidences]
    samples = [
        create_classifier_sample(path, 0, [1 - score, score])
        for path, score in zip(paths, confidences, strict=True)
    ]
    result = run_evaluation("mmpretrain", ["a", "b"], paths[:20], [samples[:16], samples[16:]], Accuracy())
    assert read_matrix(result).tolist() == [[0, 20], [0, 0]]
    worst_paths = [entry["path"] for entry in result.evaluation["worst_images"]]
    assert worst_paths == sorted(paths[:20], reverse=True)[:WORST_SAMPLE_COUNT]  # though no file exists


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])  # a one-channel head returns floats
def test_segmentation_scores_equal_mmseg(dtype):
    labels, predicted = torch.randint(3, (2, 3, 48, 64))
    labels[:, :9], labels[0, 9] = 11, 7  # ignored, and neither ignored nor a class
    predicted[1] = labels[1].clamp(max=2)
    paths = [write_image(f"{index}.png") for index in range(3)]
    samples = list(map(create_segmentor_sample, paths, labels, predicted.to(dtype)))
    result = run_evaluation("mmseg", list("abcd"), paths, [samples], IoUMetric(ignore_index=11))
    intersection, union, _, label_area = IoUMetric.intersect_and_union(predicted, labels, 4, 11)
    assert list_scores(result, "IoU")[:3] == pytest.approx(
        (100 * intersection / union)[:3].tolist(), abs=0.006
    )
    assert np.mean(list_scores(result, "IoU")[:3]) == pytest.approx(result.metrics["mIoU"], abs=0.011)
    assert list_scores(result, "IoU")[3] is None
    assert [entry["count"] for entry in result.evaluation["classes"]] == label_area.tolist()
    assert {entry["path"] for entry in result.evaluation["worst_images"]} == {"0.png", "2.png"}
    assert PageParser(result.path).tags["img"] == 4


def test_segmentation_reuses_the_metrics_counts(monkeypatch):
    monkeypatch.setattr("mlt_mm.tasks.segmentation.error_analysis.compute_confusion_matrix", None)
    label_maps = torch.tensor([[[0, 0], [1, 255]], [[0, 1], [1, 1]], [[1, 1], [1, 1]]])
    samples = [create_segmentor_sample("", labels, label_maps[1]) for labels in label_maps]
    result = run_evaluation(
        "mmseg", ["a", "b"], [""] * 3, [samples[:2], samples[2:]], segmentation.IoUMetric()
    )
    assert result.evaluation["confusion_matrix"]["entries"] == [[0, 0, 2], [0, 1, 1], [1, 0, 1], [1, 1, 7]]


def test_segmentation_draws_labels_then_prediction_without_ignored_pixels():
    labels, predicted = (
        torch.tensor([[255, 0]]).repeat_interleave(600, 1).repeat(600, 1),
        torch.ones(600, 1200),
    )
    analysis = SegmentationAnalysis(["a", "b"], None, [])
    analysis.add_samples([create_segmentor_sample("", labels, predicted)])
    images = analysis.draw(np.zeros((240, 480, 3), np.uint8), analysis.worst_samples[0])
    corners = [[image.getpixel((x, 0)) for x in (0, 479)] for image in images]
    assert corners == [[(0, 0, 0), (128, 26, 26)], [(26, 128, 56)] * 2]


@pytest.mark.parametrize("iou_types", [["bbox"], ["bbox", "segm"]], ids=["boxes", "masks"])
def test_detection_scores_equal_the_log_and_cocos_matching(iou_types):
    ground_truth, samples = generate_coco_case(np.random.default_rng(0), 4, classes=3)
    for annotation in ground_truth["annotations"][::5]:
        annotation["iscrowd"] = 1
    path = write_image(size=(640, 480))
    result = evaluate_detector(path, 4, 3, (ground_truth, samples), metric=iou_types, classwise=True)
    title = "Mask AP" if "segm" in iou_types else "Box AP"  # mmdet's keys have the last IoU type's values
    assert list_scores(result, title) == [result.metrics[f"coco/{label}_precision"] for label in range(3)]
    assert np.mean(list_scores(result, "Box AP")) == pytest.approx(result.metrics["coco/bbox_mAP"], abs=1e-3)

    rows = [
        [sample["img_id"], *box[:2], box[2] - box[0], box[3] - box[1], score, label + 1]
        for sample in samples
        for box, score, label in zip(
            *(sample["pred_instances"][key].tolist() for key in ("bboxes", "scores", "labels")), strict=True
        )
        if score >= 0.3
    ]
    index = hotcoco.COCO(ground_truth)
    evaluator = hotcoco.COCOeval(index, index.load_res(np.array(rows)), "bbox")
    evaluator.evaluate()
    expected = list(evaluator.image_diagnostics()["img_summary"].values())
    matrix = read_matrix(result)
    counts = np.array([0, matrix[:-1].sum(), matrix[:, :-1].sum()]) + matrix.trace() * np.array([1, -1, -1])
    assert counts.tolist() == [sum(image[key] for image in expected) for key in ("tp", "fn", "fp")]
    errors = [entry["error"] for entry in result.evaluation["worst_images"]]
    assert errors == sorted((image["fn"] + image["fp"] for image in expected), reverse=True)
    assert PageParser(result.path).tags["img"] == 8


def test_detection_of_the_right_class_is_matched_before_a_more_confident_one():
    boxes = np.array([[0, 0, 9, 9], [20, 0, 9, 9], [40, 0, 9, 9], [60, 0, 50, 50]], float)
    predicted_boxes = np.array([boxes[0], boxes[0], boxes[1], [60, 0, 9, 9]])
    is_crowd = np.array([False, False, False, True])
    pairs = match_boxes(boxes, np.zeros(4, int), is_crowd, predicted_boxes, np.array([1, 0, 1, 0]), 2)
    assert sorted(pairs) == [(0, 0), (0, 1), (0, 2), (2, 1)]


def test_detector_without_detections_misses_every_object():
    ground_truth, samples = generate_coco_case(np.random.default_rng(0), 2, classes=3)
    for sample in samples:
        sample["pred_instances"] = {key: value[:0] for key, value in sample["pred_instances"].items()}
    matrix = read_matrix(evaluate_detector(write_image(), 2, 3, (ground_truth, samples)))
    assert (
        matrix.sum()
        == matrix[:, -1].sum()
        == sum(not item["iscrowd"] for item in ground_truth["annotations"])
    )


@pytest.mark.slow
def test_two_ranks_without_shared_disk_match_one_process():
    labels, predicted = torch.randint(3, (2, 15, 6, 8))
    paths = [write_image(Path(f"{index}.png").absolute()) for index in range(15)]
    samples = list(map(create_segmentor_sample, paths, labels, predicted))
    expected = run_evaluation("mmseg", list("abc"), paths, [samples], IoUMetric())
    store = Path("store").absolute().as_uri()

    def run_rank(rank):
        torch.set_num_threads(1)  # a forked process has lost OpenMP's threads
        Path(f"node{rank}").mkdir()
        os.chdir(f"node{rank}")
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        padded_samples = [*samples, samples[0]][rank::2]  # as DefaultSampler divides them
        with use_network_gather():
            run_evaluation("mmseg", list("abc"), paths, [padded_samples[:5], padded_samples[5:]], IoUMetric())
        torch.distributed.barrier()

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_rank, args=(rank,), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
    assert [process.exitcode for process in processes] == [0, 0]
    assert Path("node0/run/log/report/report.html").read_text() == expected.path.read_text()
    assert not list(Path("node1").iterdir())


def test_unknown_task_has_only_metrics():
    samples = [create_classifier_sample("", 0, [0.9, 0.1])]
    result = run_evaluation("mmengine", ["a", "b"], [""], [samples], Accuracy())
    assert result.evaluation == dict(checkpoint="model.pth", image_count=1, metrics={"accuracy/top1": 100})
    assert "accuracy/top1" in PageParser(result.path).texts


def test_names_stay_text():
    classes = ["<script>alert(1)</script>", '" onerror="x', "$\\frac{$ {{ 1 + 1 }} 猫", os.fsdecode(b"\xff")]
    paths = [write_image(os.fsdecode(b'"><img src=x>\xe9.png'))]
    labels = torch.arange(4).repeat_interleave(12)[:, None].repeat(1, 64)
    samples = [create_segmentor_sample(paths[0], labels, labels.flip(0))]
    result = run_evaluation("mmseg", classes, paths, [samples], IoUMetric())
    page = PageParser(result.path)
    assert (page.tags["script"], page.tags["img"]) == (0, 2)
    assert all(source.startswith("data:image/jpeg;base64,") for source in page.sources)
    assert {*classes[:3], "\\udcff", '"><img src=x>\\udce9.png'} <= set(page.texts)
    assert [entry["name"] for entry in result.evaluation["classes"]] == classes


def test_page_of_many_classes_is_small_and_json_is_complete():
    result = evaluate_classifier(write_image(), 1500, 1500)
    page = result.path.read_text()
    assert len(re.sub('base64,[^"]*', "", page)) < 300_000
    assert page.split('class="matrix"')[1].split("</table>")[0].count("<tr>") == 21
    matrix = read_matrix(result)
    assert (matrix.sum(), 100 * matrix.trace() / 1500) == (
        1500,
        pytest.approx(result.metrics["accuracy/top1"]),
    )


@given(
    values=st.lists(st.floats(-1e9, 1e9, width=32), min_size=1, max_size=5), repeats=st.sampled_from([1, 999])
)
def test_chart_is_bounded_and_keeps_the_order_of_values(values, repeats):
    points = list(enumerate(np.repeat(values, repeats), start=1))
    line = build_chart("", {"loss": points}, len(points)).lines["loss"]
    assert len(line) == min(len(points), MAX_POINT_COUNT)
    assert all(56 <= x <= 364 and 8 <= y <= 188 for x, y in line)
    assert (line[0][1] - line[-1][1]) * (values[0] - values[-1]) <= 0  # the y axis of SVG points down
