from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.models import FCNHead
from mmseg.structures import SegDataSample
from PIL import Image

from mlt_mm.cli import check_data
from mlt_mm.export import MIN_TORCH_VERSION
from mlt_mm.predict import Predictor
from mlt_mm.tasks.segmentation.binary import adapt_binary_heads
from mlt_mm.utils.errors import UsageError

from ..helpers import (
    build_training_config,
    get_last_checkpoint_path,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)
from ..templates.layouts import TEMPLATES

SIGMOID_LOSS = dict(type="CrossEntropyLoss", use_sigmoid=True)
THRESHOLD = 0.4


def write_dataset(root):
    generator = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 2)):
        for index in range(count):
            x, y = generator.integers(0, 16, 2)
            mask = np.zeros((32, 32), np.uint8)
            mask[y : y + 16, x : x + 16] = 1
            image = (generator.integers(0, 60, (32, 32, 3)) + 180 * mask[..., None]).astype(np.uint8)
            mask[0] = 255
            for directory, pixels in (("images", image), ("annotations", mask)):
                (root / directory / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / directory / split / f"{index}.png")
    (root / "classes.txt").write_text("background\ntile\n")


def write_binary_config(name="job.py", test_cfg=None, **head):
    model = dict(
        backbone=dict(
            arch=dict(widths=(8, 8, 16, 16), depths=(1, 1, 1, 1)), pool_sizes=((1, 2), (1,), (1,), (1,))
        ),
        neck=dict(in_channels=[8, 8, 16, 16], out_channels=8),
        decode_head=dict(in_channels=[8] * 4, channels=8, out_channels=1, threshold=THRESHOLD, **head),
        test_cfg=test_cfg or dict(mode="whole"),
    )
    loaders = {f"{split}_dataloader": dict(num_workers=0) for split in ("train", "val", "test")}
    return write_config(
        TEMPLATES["ade20k"],
        name,
        model=model,
        train_cfg=dict(max_epochs=30, val_interval=30),
        optim_wrapper=dict(optimizer=dict(lr=0.03)),
        default_hooks=dict(checkpoint=dict(interval=30), logger=dict(interval=1)),
        randomness=dict(seed=0),
        **loaders,
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A directory with data/, job.py and the work dir of a head trained with the Dice loss."""
    root = tmp_path_factory.mktemp("binary")
    write_dataset(root / "data")
    config_path = write_binary_config(root / "job.py", loss_decode=dict(type="DiceLoss", use_sigmoid=True))
    run_train(config_path, "--data-root", root / "data", "--work-dir", root / "work", "--pretrained", "none")
    return root


@pytest.mark.slow
def test_dice_loss_trains_label_1(run_directory):
    assert (
        read_logged_values(run_directory / "work", "mIoU")[-1] > 50
    )  # a constant prediction scores at most 38


@pytest.mark.parametrize(
    ("flags", "test_cfg"),
    [(["--amp"], None), (["--tta"], None), ([], dict(mode="slide", crop_size=(24, 24), stride=(8, 8)))],
    ids=["amp", "tta", "slide"],
)
@pytest.mark.slow
def test_threshold_applies_in_test_and_predict(flags, test_cfg, run_directory):
    config_path, checkpoint = (
        write_binary_config(test_cfg=test_cfg),
        get_last_checkpoint_path(run_directory / "work"),
    )
    outputs = ["--work-dir", "test", "--out", "maps", "--show-dir", "shown"]
    run_test(config_path, checkpoint, "--data-root", run_directory / "data", *outputs, *flags)
    assert read_test_metrics(Path("test"))["mIoU"] > 50
    assert Path("shown/0.png").exists()

    config = build_training_config(
        write_binary_config(test_cfg=test_cfg, loss_decode=SIGMOID_LOSS),
        "--data-root",
        run_directory / "data",
        "--pretrained",
        "none",
    )
    predictor = Predictor(checkpoint, config, "cpu", amp="--amp" in flags)
    result, model = predictor(run_directory / "data/images/val/0.png"), predictor.trained.model
    image = torch.from_numpy(result.image[..., ::-1].copy()).permute(2, 0, 1)
    with torch.no_grad():
        inputs = model.data_preprocessor(dict(inputs=[image]))["inputs"]
        probabilities, mirrored = (
            model.predict(tensor)[0].seg_logits.data[0] for tensor in (inputs, inputs.flip(3))
        )
    np.testing.assert_array_equal(result.labels, probabilities > THRESHOLD)
    probabilities = (probabilities + mirrored.flip(1)) / 2 if "--tta" in flags else probabilities
    np.testing.assert_array_equal(Image.open("maps/0.png"), probabilities > THRESHOLD)
    assert [entry["name"] for entry in result.to_json()["classes"]] == ["background", "tile"]


@pytest.mark.skipif(torch.__version__ < MIN_TORCH_VERSION, reason="too old to export")
@pytest.mark.slow
def test_exported_file_matches_predict(run_directory, monkeypatch):
    pytest.importorskip("onnxruntime")
    from mlt_mm.export import checks, writing

    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[:2])
    checkpoint = get_last_checkpoint_path(run_directory / "work")
    writing.export_onnx(str(checkpoint), Path("model.onnx"))
    Image.open(run_directory / "data/images/val/0.png").save("photo.jpg", "PNG")
    exported = Predictor("model.onnx")
    assert exported.trained.model.decode_head.threshold == THRESHOLD
    expected = Predictor(checkpoint, device="cpu")("photo.jpg").labels
    np.testing.assert_array_equal(exported("photo.jpg").labels, expected)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (dict(loss_decode=dict(type="TverskyLoss", _delete_=True)), "softmax in TverskyLoss"),
        (dict(loss_decode=dict(use_sigmoid=True, class_weight=[1, 3])), "Give one number"),
        (dict(loss_decode=SIGMOID_LOSS, sampler=dict(type="OHEMPixelSampler", thresh=0.7)), "thresh=None"),
        (dict(loss_decode=SIGMOID_LOSS, num_classes=3), "num_classes=3"),
    ],
)
def test_train_rejects_untrainable_head(head, message):
    write_dataset(Path("data"))
    with pytest.raises(UsageError, match=message):
        build_training_config(write_binary_config(**head), "--data-root", "data", "--pretrained", "none")


def test_check_data_rejects_softmax_loss():
    write_dataset(Path("data"))
    with pytest.raises(SystemExit, match=r"loss_decode\.use_sigmoid=True"):
        check_data.main([str(write_binary_config()), "--data-root", "data", "--workers", "0"])


def compute_losses(loss, logits, labels):
    head = FCNHead(in_channels=1, channels=1, num_classes=2, out_channels=1, threshold=0.5, loss_decode=loss)
    adapt_binary_heads(head)
    samples = [SegDataSample(gt_sem_seg=PixelData(data=tensor)) for tensor in labels]
    return head.loss_by_feat(logits, samples)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "DiceLoss", "FocalLoss"])
def test_loss_is_zero_for_a_perfect_prediction_and_skips_ignored_pixels(name):
    labels = torch.tensor([[[[0, 1, 1], [0, 255, 255]]]])
    logits = torch.where(labels > 0, 20.0, -20.0)
    loss = dict(type=f"mmseg.{name}", use_sigmoid=True, loss_name="loss")
    losses = compute_losses(loss, logits, labels)
    assert losses["loss"] < 1e-3 and losses["acc_seg"] == 100
    assert compute_losses(loss, -logits, labels)["loss"] > 0.9


def test_cross_entropy_of_a_fully_ignored_batch_is_zero():
    logits, labels = torch.randn(2, 1, 3, 3, requires_grad=True), torch.randint(2, (2, 1, 3, 3))
    loss = dict(type="mmseg.CrossEntropyLoss", use_sigmoid=True)
    expected = F.binary_cross_entropy_with_logits(logits, labels.float())
    torch.testing.assert_close(compute_losses(loss, logits, labels)["loss_ce"], expected)
    compute_losses(loss, logits, torch.full_like(labels, 255))["loss_ce"].backward()
    assert not logits.grad.any()
