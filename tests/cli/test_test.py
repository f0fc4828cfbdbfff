"""The test command."""

from pathlib import Path

import mmengine
import numpy as np
import pytest
import torch
from PIL import Image

from ..helpers import (
    DEMOS,
    RECIPES,
    ROOT,
    TINY,
    get_last_checkpoint_path,
    read_logged_values,
    read_test_metrics,
    run_test,
    write_config,
)

MAIN_METRIC = dict(imagenet="accuracy/top1", coco="coco/segm_mAP_50", ade20k="mIoU", cityscapes="mIoU")
TINY_CHECKPOINT = ROOT / "tests/released/format_1.pth"


def read_predictions(name, path):
    """Return the scores or label maps that `--out path` saved for the dataset `name`, as one flat tensor."""

    def get_values(sample):
        if name == "coco":
            return sample["pred_instances"]["scores"]
        return sample["pred_score"] if name == "imagenet" else sample["pred_sem_seg"]["data"]

    return torch.cat([get_values(sample).flatten() for sample in mmengine.load(path)])


@pytest.fixture
def evaluate(data, trained):
    def evaluate_trained_model(name, *flags, work_dir="test"):
        checkpoint = get_last_checkpoint_path(trained(name))
        run_test(DEMOS[name], checkpoint, "--data-root", data[name], "--work-dir", work_dir, *flags)
        return read_test_metrics(Path(work_dir))

    return evaluate_trained_model


@pytest.mark.slow
@pytest.mark.parametrize("name", DEMOS)
def test_metrics_equal_last_validation_and_outputs_are_complete(name, evaluate, trained):
    result = evaluate(name, "--out", "new/predictions.pkl", "--show-dir", "visualizations")
    assert MAIN_METRIC[name] in result
    assert result == {metric: read_logged_values(trained(name), metric)[-1] for metric in result}

    stems = sorted(Path(sample["img_path"]).stem for sample in mmengine.load("new/predictions.pkl"))
    assert len(stems) == 5
    visualizations = list(Path("visualizations").rglob("*.png"))
    assert sorted(file.stem for file in visualizations) == stems
    assert all(np.asarray(Image.open(file)).std() > 10 for file in visualizations)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--tta"]])
def test_saved_label_maps_reproduce_accuracy(flags, evaluate, data):
    # Under label_map, ids follow the demo config's classes; ADE20K's start at 1.
    accuracy = evaluate("ade20k", "--out", "maps", *flags)["aAcc"]
    to_dataset_ids = np.array([0, 3, 7, 13, 21, 44, 137])
    matches = [
        to_dataset_ids[np.asarray(Image.open(Path("maps", file.name)))] == np.asarray(Image.open(file))
        for file in (data["ade20k"] / "annotations/validation").iterdir()
    ]
    assert 100 * np.mean(matches) == pytest.approx(accuracy, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", DEMOS)
def test_tta_changes_predictions_and_preserves_accuracy(name, evaluate):
    plain = evaluate(name, "--out", "plain.pkl", work_dir="plain")
    augmented = evaluate(name, "--tta", "--out", "tta.pkl", "--show-dir", "visualizations", work_dir="tta")
    assert augmented[MAIN_METRIC[name]] > 0.7 * plain[MAIN_METRIC[name]]
    assert not torch.equal(read_predictions(name, "plain.pkl"), read_predictions(name, "tta.pkl"))


def test_tta_changes_classifier_scores(data):
    job = [TINY, TINY_CHECKPOINT, "--data-root", data["imagenet"]]
    run_test(*job, "--work-dir", "plain", "--out", "plain.pkl")
    run_test(*job, "--work-dir", "tta", "--out", "tta.pkl", "--tta", "--show-dir", "visualizations")
    assert not torch.equal(read_predictions("imagenet", "plain.pkl"), read_predictions("imagenet", "tta.pkl"))
    assert len(list(Path("visualizations").rglob("*.png"))) == 5


@pytest.mark.parametrize("flags", [[], ["--tta"]])
def test_checkpoint_of_another_model_is_rejected(flags, data):
    backbone = mmengine.Config.fromfile(TINY).model.backbone.to_dict()  # so that only the other parts differ
    config = write_config(
        DEMOS["coco"], model=dict(backbone={key: backbone[key] for key in ("arch", "pool_sizes")})
    )
    with pytest.raises(SystemExit, match=r"(?s)do not match this model.*missing, such as neck\."):
        run_test(config, TINY_CHECKPOINT, "--data-root", data["coco"], *flags)


def test_corrupt_checkpoint_error_names_file(data):
    Path("page.pth").write_text("<html>Not found</html>")
    with pytest.raises(SystemExit, match=r"page\.pth cannot be read as a checkpoint"):
        run_test(TINY, "page.pth", "--data-root", data["imagenet"])


def test_missing_checkpoint_is_reported_before_missing_data():
    with pytest.raises(SystemExit, match=r"no checkpoint file at typo\.pth"):
        run_test(RECIPES["coco"], "typo.pth")


def test_classifier_rejects_non_pickle_output(data):
    with pytest.raises(SystemExit, match=r"--out takes a \.pkl file"):
        run_test(TINY, TINY_CHECKPOINT, "--data-root", data["imagenet"], "--out", "predictions.json")


def test_conflicting_output_flags_print_usage(capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        run_test(TINY, TINY_CHECKPOINT, "--out", "maps", "--show-dir", "maps")
    assert "need different directories" in capsys.readouterr().err
