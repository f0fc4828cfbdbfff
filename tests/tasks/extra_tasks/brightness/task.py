"""The toy task, with the model and transform that a toolbox would normally provide."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS, TRANSFORMS
from mmengine.structures import BaseDataElement
from PIL import Image

from mlt_mm import MLT
from mlt_mm.tasks.base import Task
from mlt_mm.tasks.export import ExportNetwork, PreprocessorSettings
from mlt_mm.tasks.prediction import MIN_SCORE, Prediction
from mlt_mm.tasks.submission import SubmissionMetric
from mlt_mm.tasks.templates import DatasetSummary


@MODELS.register_module(force=True)
class BrightnessRegressor(BaseModel):
    def __init__(self, backbone):
        super().__init__(data_preprocessor=dict(type="ImgDataPreprocessor"))
        self.backbone = MLT(**backbone)

    def forward(self, inputs, data_samples=None, mode="tensor"):
        return self.backbone(inputs)[-1].mean((2, 3))[:, :1]


@TRANSFORMS.register_module(force=True)
class PackBrightnessInputs:
    def __call__(self, results):
        return dict(inputs=torch.from_numpy(results["img"]).permute(2, 0, 1), data_samples=BaseDataElement())


@dataclass(eq=False, kw_only=True)
class Brightness(Prediction):
    task = "brightness"

    value: float

    @staticmethod
    def infer(trained, batch):
        return [dict(value=row.item()) for row in trained.model(torch.stack(batch["inputs"]).float())]

    def to_json(self):
        return super().to_json() | dict(value=self.value)

    def draw(self, min_score=MIN_SCORE):
        return Image.fromarray(self.image)


class BrightnessNetwork(ExportNetwork):
    task = "brightness"

    def forward(self, images):
        return (self.model(images),)

    def get_output_axes(self, output_count):
        return {"value": {0: "batch"}}


class BrightnessSubmission(SubmissionMetric):
    archive_names = ("brightness.zip",)

    @staticmethod
    def select_test_split(dataset):
        dataset["ann_file"] = "test.json"
        return {}


class BrightnessTask(Task):
    prediction_type = Brightness
    pack_transform = "PackBrightnessInputs"
    submission_metrics: ClassVar = {"BaseDataset": BrightnessSubmission}

    def summarize_dataset(self, request):
        return DatasetSummary(["brightness"], 10, {"crop": 64}, {}, "Crops of 64×64.")

    def build_export_network(self, model, source):
        return BrightnessNetwork(model)

    def get_preprocessor_settings(self, preprocessor):
        return PreprocessorSettings(is_rgb=False, pad_size_divisor=None, pad_value=0)


TASK = BrightnessTask()
