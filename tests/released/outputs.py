"""The values that are recorded with a released checkpoint, computed by whichever mlt_mm is imported."""

import json
from pathlib import Path

import torch
from mmengine.dataset import Compose, pseudo_collate

from mlt_mm.trained import load_trained

from .runs import generate_sample, save_image


@torch.no_grad()
def compute_outputs(checkpoint):
    """The classes, and the outputs for one image after the stored test pipeline and preprocessor."""
    trained = load_trained(checkpoint, device="cpu")
    save_image("probe.png", generate_sample(100)[0])
    steps = [step for step in trained.pipeline if "LoadAnnotations" not in step["type"]]
    with trained.scope():
        batch = pseudo_collate([Compose(steps)(dict(img_path="probe.png", img_id=0))])
    (sample,) = trained.model.test_step(batch)
    if "pred_instances" in sample:
        # Not the boxes' order: an almost untrained detector's scores are nearly tied.
        features = trained.model.extract_feat(trained.model.data_preprocessor(batch)["inputs"])[0]
        values = torch.cat([sample.pred_instances.scores, features[0, :, ::40, ::40].flatten()])
    elif "seg_logits" in sample:
        values = sample.seg_logits.data[:3, ::20, ::30]
    else:
        values = sample.pred_score
    return dict(classes=list(trained.classes), values=values.flatten().tolist())


def read_logged_steps(work_dir):
    """The learning rate and the loss of each training step."""
    (log,) = Path(work_dir).glob("*/vis_data/scalars.json")
    records = [record for record in map(json.loads, log.read_text().splitlines()) if "loss" in record]
    return {key: [record[key] for record in records] for key in ("lr", "loss")}
