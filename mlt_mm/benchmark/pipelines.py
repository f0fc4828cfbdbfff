"""Benchmarks of the training data pipelines on one core."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.registry import DATASETS

from ..tasks import get_task
from .recipes import load_recipe, use_stock_components
from .timing import Comparison, Workload, run_benchmarks

IMAGES_PER_CALL = 32
IMAGENET_IMAGES_PER_CALL = 256  # fewer would not draw each RandAugment operation


def run_pipeline_benchmarks(data_roots: Mapping[str, Path], rounds: int) -> Iterator[Comparison]:
    for name, data_root in data_roots.items():
        cfg = load_recipe(name, data_root)
        image_count = IMAGENET_IMAGES_PER_CALL if name == "imagenet" else IMAGES_PER_CALL
        loaders = {
            "ours": get_task(cfg).override_components(cfg, cfg.train_dataloader),
            "stock": use_stock_components(cfg).train_dataloader,
        }
        with _use_single_thread():
            workloads = {
                key: _create_workload(loader.dataset, image_count) for key, loader in loaders.items()
            }
            results = run_benchmarks(workloads, rounds, measure_memory=False)
        notes = {"images a second": image_count / results["ours"].median}
        yield Comparison("inputs", f"{name}, {image_count} images", results, notes)


def _create_workload(dataset_cfg: ConfigDict, image_count: int) -> Workload:
    dataset = DATASETS.build(dataset_cfg)

    def load_samples() -> None:
        for index in range(image_count):
            np.random.seed(index)  # both pipelines use the same scales, crops and operations
            sample = dataset[index % len(dataset)]["data_samples"]
            # A data loader worker pickles mmdet's masks, whereas tensors use shared memory.
            pickle.dumps(sample.get("gt_instances", {}).get("masks"))

    return load_samples


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit torch and OpenCV to one thread, as in a data loader worker."""
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        torch.set_num_threads(torch_threads)
        cv2.setNumThreads(opencv_threads)
