import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine import dump, load
from PIL import Image

from mlt_mm.engine.hooks.group_by_shape import GroupByShapeHook

from ..helpers import DEMOS, get_last_checkpoint_path, run_test


@pytest.mark.parametrize("name", ["coco", "cityscapes"])
def test_predictions_do_not_depend_on_the_batch(name, data, trained):
    shutil.copytree(data[name], "cropped")
    for file in Path("cropped").glob("**/*000002*.*"):
        Image.open(file).crop((0, 0, 64, 96)).save(file)
    if name == "coco":
        content = load(file := "cropped/annotations/instances_val2017.json")
        content["images"][1]["width"] = 64
        dump(
            content | dict(annotations=[entry for entry in content["annotations"] if entry["image_id"] != 2]),
            file,
        )
    predictions = []
    for size in (1, 5):
        options = ["--out", "out.pkl", "--overwrite", "--cfg-options", f"test_dataloader.batch_size={size}"]
        run_test(DEMOS[name], get_last_checkpoint_path(trained(name)), "--data-root", "cropped", *options)
        field, key = ("pred_instances", "scores") if name == "coco" else ("pred_sem_seg", "data")
        predictions.append({sample["img_path"]: sample[field][key] for sample in load("out.pkl")})
    assert list(predictions[0]) == list(predictions[1])
    torch.testing.assert_close(*predictions, atol=1e-4, rtol=0)


def test_group_by_shape_hook_splits_batch_and_restores_order():
    calls = []

    def predict(batch):
        calls.append(batch["data_samples"])
        return batch["data_samples"]

    model = torch.nn.Module()
    model.val_step = model.test_step = predict
    GroupByShapeHook().before_run(SimpleNamespace(model=model))
    batch = dict(inputs=[torch.zeros(3, 4, width) for width in (4, 8, 4)], data_samples=["a", "b", "c"])
    assert model.val_step(batch) == model.test_step(batch) == ["a", "b", "c"]
    assert calls == [["a", "c"], ["b"]] * 2
