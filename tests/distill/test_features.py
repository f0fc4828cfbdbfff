import shutil
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS, init_default_scope
from PIL import Image
from torch.nn import functional as F

from mlt_mm import MLT
from mlt_mm.cli import check_data, publish
from mlt_mm.distill import features
from mlt_mm.distill.features import Projection
from mlt_mm.distill.teacher import FeatureLevel
from mlt_mm.engine.optim import amp

from ..helpers import ROOT, SMALL, read_last_checkpoint, read_logged_values, run_test, run_train
from .teachers import normalize_images, save_timm_teacher, write_narrow_distiller


def build_distiller(to_rgb=True):
    cfg = Config.fromfile(ROOT / "configs/distill/distill_mlt_8xb64-100k.py")
    cfg.merge_from_dict({"model.backbone": SMALL, "model.teacher.name": "teacher"})
    init_default_scope(cfg.default_scope)
    return MODELS.build({**cfg.model, "data_preprocessor": {**cfg.data_preprocessor, "to_rgb": to_rgb}})


def compute_losses(model, bgr):
    return model(**model.data_preprocessor({"inputs": bgr}, True), mode="loss")


@pytest.mark.parametrize("to_rgb", [True, False])
def test_feature_target_uses_teacher_normalization(to_rgb):
    teacher, bgr = save_timm_teacher("cnn"), torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    model = build_distiller(to_rgb).train()
    for parameter in model.projections.parameters():
        parameter.data.zero_()
    target = teacher.forward_features(normalize_images(bgr.flip(1) / 255))
    target = (target - target.mean(1, True)) / (target.var(1, False, True) + 1e-5).sqrt()
    expected = F.smooth_l1_loss(torch.zeros_like(target), target)
    torch.testing.assert_close(compute_losses(model, bgr)["loss_stride32"], expected)


@pytest.mark.parametrize("family", ["cnn", "vit", "swin"])
def test_stage_losses_train_student_and_not_teacher(family):
    save_timm_teacher(family)
    model = build_distiller().train()
    losses = compute_losses(model, torch.randint(256, (2, 3, 70, 112), dtype=torch.uint8))
    for stage, loss in zip(model.backbone.stages, losses.values(), strict=True):
        gradients = torch.autograd.grad(loss, list(stage.blocks[-1].parameters()), retain_graph=True)
        assert sum(gradient.norm() for gradient in gradients) > 1e-4
    sum(losses.values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert {key.split(".")[0] for key in model.state_dict()} == {"backbone", "projections"}
    assert not any(part.training for part in model.teacher.module.modules())
    assert not any(parameter.requires_grad for parameter in model.teacher.module.parameters())


@pytest.mark.parametrize(("stride", "expected_positions"), [(4, [(0, 1)]), (32, [(2, 8), (3, 8)])])
def test_projection_maps_position_to_covered_teacher_positions(stride, expected_positions):
    """144 pixels are 9 positions of the teacher's feature map, and 4.5 of the last stage's."""
    projection = Projection(1, stride, FeatureLevel(0, 1, 16))
    torch.nn.init.zeros_(projection.linear.bias)
    x = torch.zeros(1, 1, 64 // stride, -(-144 // stride))
    x[0, 0, 1, 4] = 1
    assert list(map(tuple, projection(x, (64, 144))[0, 0].nonzero().tolist())) == expected_positions


@pytest.mark.slow
def test_distillation_learns_resumes_with_same_teacher_and_publishes_backbone(data):
    save_timm_teacher("vit")
    job = [write_narrow_distiller(), "--data-root", data["imagenet"], "--accumulate", 2, "--work-dir"]
    run_train(*job, "baseline")
    losses = read_logged_values(Path("baseline"), "loss")
    assert losses[-1] < 0.7 * losses[0]

    job += ["resumed", "--resume", "baseline/iter_4.pth", "--teacher"]
    save_timm_teacher("vit", "other")
    for flags in ([], ["--smoke-test"]):
        with pytest.raises(SystemExit, match="this run has the teacher other"):
            run_train(*job, "other", *flags)
    run_train(*job, shutil.move("teacher", "moved"))
    state = read_last_checkpoint("baseline")["state_dict"]
    torch.testing.assert_close(read_last_checkpoint("resumed")["state_dict"], state, rtol=0, atol=0)

    with pytest.raises(SystemExit, match="To evaluate a distilled backbone, fine-tune it"):
        run_test(job[0], "baseline/iter_8.pth")
    publish.main(["baseline/iter_8.pth", "weights", "--backbone"])
    for file in ("baseline/iter_8.pth", *Path().glob("weights-*.safetensors")):
        backbone = MLT(**SMALL, init_cfg=dict(type="Pretrained", checkpoint=str(file)))
        backbone.init_weights()
        assert all(value.equal(state[f"backbone.{key}"]) for key, value in backbone.state_dict().items())


def test_distillation_runs_student_and_teacher_in_bfloat16_with_amp(data, monkeypatch):
    dtypes, compute_loss = set(), features.compute_feature_loss

    def record_dtypes(prediction, target):
        dtypes.add((prediction.dtype, target.dtype))
        return compute_loss(prediction, target)

    monkeypatch.setattr(amp, "has_bfloat16", lambda *_: True)  # or --amp trains in float32 on most CPUs
    monkeypatch.setattr(features, "compute_feature_loss", record_dtypes)
    save_timm_teacher("cnn")
    job = ["--data-root", data["imagenet"], "--work-dir", ".", "--amp", "--smoke-test"]
    run_train(write_narrow_distiller(), *job)
    assert dtypes == {(torch.bfloat16, torch.bfloat16)}
    assert [0 < loss < 4 for loss in read_logged_values(Path("smoke-test"), "loss")] == [True] * 3


def test_check_data_scans_directory_tree_and_reports_invalid_files(capsys):
    job = [str(write_narrow_distiller()), "--data-root", "images", "--workers", "0"]
    for directory in ("images/a/b", "images/__MACOSX"):
        Path(directory).mkdir(parents=True)
    for non_image_name in ("notes.txt", "._grey.PNG", "__MACOSX/photo.jpg"):
        Path("images", non_image_name).write_text("no image")
    with pytest.raises(SystemExit):
        check_data.main(job)
    assert "images has no image" in capsys.readouterr().out

    Image.new("L", (9, 9)).save("images/grey.PNG")
    Image.new("CMYK", (9, 9)).save("images/a/b/print.jpg")
    Path("images/a/empty.jpg").touch()
    with pytest.raises(SystemExit, match="1 problem"):
        check_data.main(job)
    output = capsys.readouterr()
    assert "images/a/empty.jpg is empty" in output.out
    assert "train: 3 images" in output.err
