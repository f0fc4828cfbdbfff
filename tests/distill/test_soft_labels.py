"""The 300-epoch ImageNet recipe, and logit distillation for classifiers."""

import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS, init_default_scope
from mmpretrain.structures import DataSample
from torch.nn import functional as F

from mlt_mm.checkpoint.layouts import extract_weights
from mlt_mm.checkpoint.reading import read_checkpoint
from mlt_mm.distill import soft_labels
from mlt_mm.distill.soft_labels import SoftLabelHook
from mlt_mm.engine.distillation import set_teacher
from mlt_mm.trained import load_trained
from mlt_mm.utils.errors import UsageError
from mlt_mm.weights import FIRST_KEY

from ..helpers import (
    ROOT,
    TINY,
    build_training_config,
    read_last_checkpoint,
    read_logged_values,
    run_train,
    write_config,
)
from .teachers import normalize_images, save_timm_teacher

RECIPE = ROOT / "configs/imagenet/mlt_8xb128-300e_in1k.py"


load_tiny_config = functools.cache(lambda: Config.fromfile(TINY))


def build_student(train_cfg=None):
    cfg = load_tiny_config().copy()
    init_default_scope(cfg.default_scope)
    model = MODELS.build(
        {**cfg.model, "train_cfg": train_cfg, "data_preprocessor": dict(cfg.data_preprocessor)}
    )
    SoftLabelHook(dict(name="teacher"), weight=0.25).before_train(SimpleNamespace(model=model))
    return model


def preprocess_batch(model, labels, training=True):
    torch.manual_seed(1)
    bgr = torch.randint(256, (len(labels), 3, 224, 224), dtype=torch.uint8)
    samples = [DataSample().set_gt_label(label) for label in labels]
    return model.train(training).data_preprocessor({"inputs": bgr, "data_samples": samples}, training)


def apply_mixup(*batches):
    return [batch.float().lerp(batch.float().flip(0), 0.3) for batch in batches]


def test_soft_label_mixes_label_with_teacher_output_on_mixup_image():
    teacher, model = save_timm_teacher("cnn"), build_student(dict(augments=dict(type="Mixup", alpha=1.0)))
    model.data_preprocessor.batch_augments = apply_mixup
    batch = preprocess_batch(model, [0, 3])
    rgb = (batch["inputs"] * model.data_preprocessor.std + model.data_preprocessor.mean) / 255
    (labels,) = apply_mixup(F.one_hot(torch.tensor([0, 3])))
    expected = 0.75 * labels + 0.25 * teacher(normalize_images(rgb)).softmax(1)
    torch.testing.assert_close(torch.stack([sample.gt_score for sample in batch["data_samples"]]), expected)
    logits = model.eval()(batch["inputs"])
    loss = F.cross_entropy(logits, expected, label_smoothing=0.1)
    torch.testing.assert_close(model(**batch, mode="loss")["loss"], loss)
    assert preprocess_batch(model, [1], training=False)["data_samples"][0].gt_score.tolist() == [0, 1, 0, 0]


def test_soft_label_hook_rejects_teacher_with_other_classes(monkeypatch):
    save_timm_teacher("cnn", classes=5)
    with pytest.raises(UsageError, match="has 5 classes, and the model has 4"):
        build_student()

    monkeypatch.setattr(soft_labels, "AGREEMENT_CHECK_IMAGES", 2)
    save_timm_teacher("cnn")
    scores = preprocess_batch(build_student(), [0])["data_samples"][0].gt_score
    predicted_class = int((scores - 0.75 * torch.eye(4)[0]).argmax())
    preprocess_batch(build_student(), [predicted_class] * 2)
    with pytest.raises(UsageError, match=r"agrees with 0\.0% of the first 2 labels"):
        preprocess_batch(build_student(), [3 - predicted_class] * 2)


def test_long_recipe_settings(data):
    cfg = build_training_config(RECIPE, "--data-root", data["imagenet"], "--accumulate", 8)
    assert (cfg.train_dataloader.batch_size, cfg.auto_scale_lr.base_batch_size) == (1024, 1024)
    assert (cfg.train_cfg.max_epochs, cfg.optim_wrapper.optimizer.lr) == (300, 1e-3)
    assert "end" not in cfg.param_scheduler[-1]  # so the cosine spans the run


@pytest.mark.slow
def test_ema_with_teacher_is_correct_with_pretrained_accumulate_and_resume(data):
    save_timm_teacher("cnn")
    recipe = Config.fromfile(RECIPE).to_dict()
    config = write_config(
        TINY,
        model=dict(train_cfg=dict(_delete_=True, **recipe["model"]["train_cfg"])),
        custom_hooks=[{**recipe["custom_hooks"][0], "gamma": 1}],
        train_dataloader=dict(dataset=dict(indices=16)),
        train_cfg=dict(max_epochs=2),
        default_hooks=dict(checkpoint=dict(by_epoch=False, max_keep_ckpts=4)),
    )
    job = [config, "--data-root", data["imagenet"], "--accumulate", 2, "--work-dir"]
    pretrained_path = ROOT / "tests/released/format_1.pth"
    run_train(*job, "baseline", "--teacher", "teacher", "--pretrained", pretrained_path)
    assert len(read_logged_values(Path("baseline"), "accuracy/top1")) == 2

    # With gamma=1 the EMA is the mean over optimizer steps, not over micro-batches.
    steps = [
        extract_weights(read_checkpoint(f"baseline/iter_{i}.pth"), "", "raw").state for i in (1, 2, 3, 4)
    ]
    mean = {key: sum(step[key] for step in steps) / 4 for key in steps[0] if "num_batches" not in key}
    deployed = load_trained("baseline/iter_4.pth").model.state_dict()
    torch.testing.assert_close({key: deployed[key].cpu() for key in mean}, mean)
    first = extract_weights(read_checkpoint(pretrained_path), "").state[key := f"backbone.{FIRST_KEY}"]
    torch.testing.assert_close(mean[key], first, rtol=0, atol=0.01)

    job += ["resumed", "--resume", "baseline/iter_3.pth"]
    with pytest.raises(SystemExit, match="this run has no teacher"):
        run_train(*job)
    run_train(*job, "--teacher", "teacher")
    for part in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(
            read_last_checkpoint("resumed")[part], read_last_checkpoint("baseline")[part], rtol=0, atol=0
        )


@pytest.mark.parametrize(("name", "remedy"), [("resnet50", "for classifiers"), (None, "architecture")])
def test_set_teacher_rejects_ineffective_option(name, remedy):
    with pytest.raises(UsageError, match=remedy):
        set_teacher(Config(dict(default_scope="mmseg", model=dict(decode_head={}))), name, "teacher.pth")
