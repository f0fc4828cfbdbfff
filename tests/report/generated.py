"""Tests of generated predictions, without a model. As a program, it measures the cost of their reports."""

import json
import logging
import os
import pickle
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.dist import get_rank, get_world_size
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData, PixelData
from mmpretrain.evaluation import Accuracy
from mmpretrain.structures import DataSample
from mmseg.structures import SegDataSample
from PIL import Image

from mlt_mm.benchmark.evaluation import generate_coco_case
from mlt_mm.metrics.detection import CocoMetric
from mlt_mm.metrics.segmentation import IoUMetric
from mlt_mm.report import EvaluationReportHook


class ListDataset(BaseDataset):
    def __init__(self, paths, classes):
        self.paths = paths
        super().__init__(metainfo=dict(classes=classes))

    def load_data_list(self):
        return [dict(img_path=path, img_id=index + 1) for index, path in enumerate(self.paths)]


def write_image(path="image.png", size=(64, 48)):
    noise = np.random.default_rng(0).integers(256, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def run_evaluation(scope, classes, paths, batches, metric, model=None):
    """Drive the evaluator and the hook as a test loop does. Return the report, and the CPU time of each."""
    dataset, evaluator, hook = ListDataset(paths, classes), Evaluator(metric), EvaluationReportHook()
    evaluator.dataset_meta = dataset.metainfo
    runner = SimpleNamespace(
        cfg=Config(dict(default_scope=scope, load_from="model.pth")),
        test_loop=SimpleNamespace(dataloader=SimpleNamespace(dataset=dataset), evaluator=evaluator),
        model=model or torch.nn.Identity(),
        logger=logging.getLogger("report"),
        rank=get_rank(),
        world_size=get_world_size(),
        work_dir="run",
        log_dir="run/log",
    )
    seconds = Counter()

    def time_call(name, function, *args):
        start = time.process_time()
        result = function(*args)
        seconds[name] += time.process_time() - start
        return result

    hook.before_test_epoch(runner)
    for samples in batches:
        time_call("metric", evaluator.process, samples)
        time_call("counting", hook.after_test_iter, runner, 0, None, samples)
    metrics = time_call("metric", evaluator.evaluate, len(dataset))
    time_call("writing", hook.after_test_epoch, runner, metrics)
    if hook.path is None:
        return None
    report = json.loads(hook.path.with_suffix(".json").read_text())
    return SimpleNamespace(
        path=hook.path,
        metrics=metrics,
        evaluation=report["evaluation"],
        seconds=seconds,
        hook=hook,
        runner=runner,
    )


def create_classifier_sample(path, labels, scores):
    return (
        DataSample(metainfo=dict(img_path=path)).set_gt_label(labels).set_pred_score(torch.as_tensor(scores))
    )


def create_segmentor_sample(path, labels, predicted):
    maps = dict(gt_sem_seg=PixelData(data=labels[None]), pred_sem_seg=PixelData(data=predicted[None]))
    return SegDataSample(metainfo=dict(img_path=path), **maps)


def evaluate_classifier(path, image_count, class_count):
    def generate_batches():
        for start in range(0, image_count, 100):
            labels = torch.arange(start, start + 100) % class_count
            logits = torch.randn(100, class_count) + 4 * torch.nn.functional.one_hot(labels, class_count)
            yield [
                create_classifier_sample(path, *pair) for pair in zip(labels, logits.softmax(1), strict=True)
            ]

    classes = [f"class {label}" for label in range(class_count)]
    return run_evaluation("mmpretrain", classes, [path] * image_count, generate_batches(), Accuracy())


def evaluate_segmentor(path, image_count, class_count):
    def generate_batches():
        for _ in range(image_count):
            labels, predicted = torch.randint(class_count, (12,))[torch.randint(12, (2, 8, 11))]
            predicted = torch.where(torch.rand(8, 11) < 0.7, labels, predicted)
            maps = (cells.repeat_interleave(64, 0).repeat_interleave(64, 1) for cells in (labels, predicted))
            yield [create_segmentor_sample(path, *maps)]

    classes = [f"class {label}" for label in range(class_count)]
    return run_evaluation("mmseg", classes, [path] * image_count, generate_batches(), IoUMetric())


def evaluate_detector(path, image_count, class_count, case=None, **options):
    ground_truth, samples = case or generate_coco_case(np.random.default_rng(0), image_count, class_count)
    Path("truth.json").write_text(json.dumps(ground_truth))
    batches = (
        [
            DetDataSample(
                metainfo=dict(img_id=sample["img_id"], ori_shape=sample["ori_shape"]),
                pred_instances=InstanceData(**sample["pred_instances"]),
            )
        ]
        for sample in samples
    )
    metric = CocoMetric("truth.json", **{"metric": ["bbox", "segm"], **options})
    return run_evaluation("mmdet", list(map(str, range(class_count))), [path] * image_count, batches, metric)


def measure_costs():
    path = write_image("image.jpg", (640, 480))
    for name, evaluate, image_count, class_count in (
        ("ImageNet", evaluate_classifier, 50_000, 1000),
        ("COCO", evaluate_detector, 5000, 80),
        ("ADE20K", evaluate_segmentor, 2000, 150),
    ):
        torch.manual_seed(0)
        result = evaluate(path, image_count, class_count)
        times = ", ".join(f"{step} {seconds:.2f} s" for step, seconds in result.seconds.items())
        sizes = ", ".join(
            f"{file.name} {file.stat().st_size / 1e3:.0f} kB" for file in result.path.parent.glob("r*")
        )
        analysis = result.hook._recorder.analysis
        state_size = len(pickle.dumps([analysis.pair_counts, analysis.worst_samples]))
        tracemalloc.start()  # it is slow, so the report is written a second time
        result.hook.after_test_epoch(result.runner, result.metrics)
        memory = f"state {state_size / 1e3:.0f} kB, peak {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"
        tracemalloc.stop()
        print(f"{name}: {times}; {sizes}; {memory}", file=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        measure_costs()
