"""The training runs behind the `219a5f3_*.pth` checkpoints, and their inputs.

The inputs must never change: they come from `RandomState`, whose stream numpy guarantees, and are stored
losslessly. Paths are relative to the working directory.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

RELEASED = Path(__file__).resolve().parent
CLASSES = ("slate", "amber", "moss")  # not sorted
HEIGHT, WIDTH = 48, 64


def generate_sample(seed):
    """An RGB image with one rectangle, its label (`seed` modulo 3), and its box as x, y, width, height."""
    random, label = np.random.RandomState(seed), seed % len(CLASSES)
    image = random.randint(0, 100, (HEIGHT, WIDTH, 3)).astype(np.uint8)
    x, y, width, height = (int(value) for value in random.randint((0, 0, 20, 16), (30, 20, 34, 28)))
    image[y : y + height, x : x + width, label] += 150
    return image, label, (x, y, width, height)


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_class_directories():
    for seed in range(15):
        image, label, _ = generate_sample(seed)
        save_image(f"data/{'train' if seed < 12 else 'val'}/{CLASSES[label]}/{seed}.png", image)


def write_image_mask_pairs(image_pattern, mask_pattern):
    for seed in range(8):
        image, label, (x, y, width, height) = generate_sample(seed)
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[y : y + height, x : x + width] = label + 1
        split = "train" if seed < 6 else "val"
        save_image(image_pattern.format(split, seed), image)
        save_image(mask_pattern.format(split, seed), mask)


def write_semantic_dataset():
    write_image_mask_pairs("data/images/{}/{}.png", "data/annotations/{}/{}.png")


def write_cityscapes_dataset():
    write_image_mask_pairs(
        "data/leftImg8bit/{}/city/{}_leftImg8bit.png", "data/gtFine/{}/city/{}_gtFine_labelTrainIds.png"
    )


def write_single_coco_file():
    images, annotations = [], []
    for seed in range(10):
        image, label, (x, y, width, height) = generate_sample(seed)
        save_image(f"data/images/{seed}.png", image)
        images.append(dict(id=seed + 1, file_name=f"{seed}.png", height=HEIGHT, width=WIDTH))
        polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
        geometry = dict(bbox=[x, y, width, height], segmentation=[polygon], area=width * height)
        annotations.append(dict(id=seed + 1, image_id=seed + 1, category_id=label + 1, iscrowd=0, **geometry))
    categories = [dict(id=index + 1, name=name) for index, name in enumerate(CLASSES)]
    content = dict(images=images, annotations=annotations, categories=categories)
    Path("data/result.json").write_text(json.dumps(content))


def write_teacher():
    """Its weights are exact in float32, so its fingerprint is the same on every platform."""
    timm = pytest.importorskip("timm")
    arguments = dict(channels=(4, 4, 8, 8), layers=(1, 1, 1, 1))
    model, random = timm.create_model("resnet18", num_classes=3, **arguments), np.random.RandomState(0)
    for _, parameter in sorted(model.named_parameters()):
        parameter.data = torch.from_numpy(random.randint(-64, 65, parameter.shape) / 128).float()
    inputs = dict(input_size=(3, 64, 64), mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), num_classes=3)
    config = dict(architecture="resnet18", model_args=arguments, pretrained_cfg=model.pretrained_cfg | inputs)
    Path("teacher").mkdir()
    save_file(model.state_dict(), "teacher/model.safetensors")
    Path("teacher/config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Run:
    name: str
    config_name: str
    write_dataset: Callable[[], None]
    flags: tuple[str, ...] = ()
    midpoint_filename: str = "epoch_1.pth"

    @property
    def checkpoint(self):
        return RELEASED / f"219a5f3_{self.name}.pth"

    @property
    def config(self):
        return RELEASED / f"configs/{self.config_name}.py"

    @property
    def train_arguments(self):
        return [str(self.config), "--data-root", "data", "--pretrained", "none", *self.flags]

    def write_inputs(self):
        self.write_dataset()
        if "--teacher" in self.flags:
            write_teacher()


RUNS = {
    run.name: run
    for run in (
        Run("classification", "classification", write_class_directories, ("--classes", *CLASSES)),
        Run("instance_segmentation", "instance_segmentation", write_single_coco_file),
        Run(
            "semantic_segmentation",
            "semantic_segmentation",
            write_semantic_dataset,
            ("--classes", *CLASSES, "--ignore-index", "0"),
        ),
        Run("distillation", "distillation", write_class_directories, ("--teacher", "teacher"), "iter_2.pth"),
        Run("amp", "cityscapes", write_cityscapes_dataset, ("--amp",), "iter_2.pth"),
        Run("teacher", "classification", write_class_directories, ("--teacher", "teacher")),
    )
}
