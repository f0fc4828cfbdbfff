"""Multi-label classifiers in check_data, train and test."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine import Config, dump, load
from mmengine.registry import MODELS, init_default_scope
from mmpretrain.structures import DataSample
from mmpretrain.visualization import UniversalVisualizer
from PIL import Image

from mlt_mm.cli import check_data
from mlt_mm.data.labels import get_class_labels
from mlt_mm.data.multi_label import MultiLabelDataset
from mlt_mm.data.validation.labels import check_num_classes
from mlt_mm.data.validation.non_empty import check_has_targets
from mlt_mm.data.validation.samples import check_random_samples
from mlt_mm.distill.soft_labels import SoftLabelHook
from mlt_mm.tasks.classification.task import TASK
from mlt_mm.utils.errors import UsageError

from ..distill.teachers import normalize_images, save_timm_teacher
from ..helpers import TINY, run_test, run_train, write_config

CLASSES = ["tag0", "tag1", "tag2", "tag3"]
LABELS = [[0, 1, 2], [], [1], [0, 2]]


def write_annotations(name, samples):
    dump(dict(metainfo=dict(classes=CLASSES), data_list=samples), name)


@pytest.fixture
def config(data):
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    dataset = dict(_delete_=True, type="MultiLabelDataset", pipeline=pipeline)
    for split, count in dict(train=8, val=4).items():
        paths = sorted(data["imagenet"].glob(f"{split}/*/*"))[:count]
        samples = [dict(img_path=str(path), gt_label=LABELS[i % 4]) for i, path in enumerate(paths)]
        write_annotations(f"{split}.json", samples)
    val_loader = dict(dataset=dict(ann_file="val.json", **dataset))
    evaluator = dict(_delete_=True, type="MultiLabelMetric")
    return write_config(
        TINY,
        model=dict(head=dict(_delete_=True, type="MultiLabelLinearClsHead", num_classes=4, in_channels=16)),
        train_dataloader=dict(dataset=dict(ann_file="train.json", **dataset)),
        val_dataloader=val_loader,
        test_dataloader=val_loader,
        val_evaluator=evaluator,
        test_evaluator=evaluator,
    )


def test_check_data_counts_each_label_of_each_image(config, capsys):
    check_data.main([str(config), "--work-dir", "run", "--workers", "0"])
    output = capsys.readouterr().out
    assert re.findall(r"^tag\d +(\d+) +(\S+)", output, re.M) == [("4", "50.0%")] * 3 + [("0", "0.0%")]
    assert "Training has no example of 'tag3'." in output


def test_labels_are_read_from_any_container():
    samples = [dict(gt_label=value) for value in ([0, 2], (0, 2), np.array([0, 2]), torch.tensor([0, 2]))]
    assert [get_class_labels(entry) for entry in [*samples, dict(gt_score=[1, 0, 0.9])]] == [[0, 2]] * 5
    assert Counter(get_class_labels(dict(gt_label=np.int64(3)))) == {3: 1}


@pytest.mark.parametrize("labels", [[0, 4], [-1], [0, 1, 1, 0], ["tag1"], [0.5], None])
def test_dataset_rejects_invalid_labels(labels):
    write_annotations(
        "a.json", [dict(img_path="0.jpg", gt_label=[3]), dict(img_path="1.jpg", gt_label=labels)]
    )
    with pytest.raises(UsageError, match=r"^a\.json: 1\.jpg has gt_label=.* from 0 to 3"):
        MultiLabelDataset(ann_file="a.json")


def build_dataset(targets, **kwargs):
    write_annotations("a.json", [dict(img_path=f"{i}.jpg", **entry) for i, entry in enumerate(targets)])
    return MultiLabelDataset(ann_file="a.json", **kwargs)


@pytest.mark.parametrize("scores", [[1, 0, 1], [0, 2, 3, 1], [1, 0, "1", 0], [float("nan")] * 4, 1, None])
def test_dataset_rejects_invalid_scores(scores):
    with pytest.raises(UsageError, match=r"^a\.json: 1\.jpg has gt_score=.* each of the 4 classes"):
        build_dataset([dict(gt_score=[1, 0, 0.5, -1]), dict(gt_score=scores)])


def test_score_length_must_equal_num_classes():
    dataset = build_dataset([dict(gt_score=[1, 0, 0, 0])])
    check_num_classes(Config(dict(model=dict(num_classes=4))), dataset)
    with pytest.raises(UsageError, match="gt_score of length 4, and the model's num_classes is 7"):
        check_num_classes(Config(dict(model=dict(num_classes=7))), dataset)


@pytest.mark.parametrize(
    "targets",
    [[dict(gt_labels=[1])], [{}, dict(gt_label=[1])], [dict(gt_score=[1, 0, 0, 0]), dict(gt_label=[1])]],
)
def test_dataset_rejects_missing_target_key(targets):
    with pytest.raises(UsageError, match=r"a\.json: 0\.jpg has no gt_label; its keys are 'img_path'"):
        build_dataset(targets)


@pytest.mark.parametrize(
    ("negative", "positive"),
    [(dict(gt_label=[]), dict(gt_label=[0])), (dict(gt_score=[0] * 4), dict(gt_score=[0.3, 0, 0, 0]))],
)
def test_dataset_needs_a_positive_label(negative, positive):
    check_has_targets(build_dataset([negative, positive]))
    for targets in ([negative, negative], [{}, {}]):
        dataset = build_dataset(targets)
        with pytest.raises(UsageError, match=r"^a\.json has 2 images and no positive label"):
            check_random_samples(dataset, is_training_set=False, seed=0)
        check_random_samples(dataset, is_training_set=False, seed=0, is_scored=False)


def test_config_may_rename_the_classes_but_not_reorder_them():
    assert list(build_dataset([dict(gt_label=[0])], classes=list("abcd")).CLASSES) == list("abcd")
    with pytest.raises(UsageError, match=r"The config has the classes 'tag3'.* a\.json 'tag0'"):
        build_dataset([dict(gt_label=[0])], classes=CLASSES[::-1])


def test_multi_label_distillation_and_test_outputs(config):
    save_timm_teacher("cnn")
    run_train(config, "--work-dir", "run", "--smoke-test", "--teacher", "teacher")
    run_test(config, "run/smoke-test/epoch_1.pth", "--tta", "--out", "out.pkl", "--show-dir", "shown")
    predictions = load("out.pkl")
    assert [entry["gt_label"].tolist() for entry in predictions] == LABELS
    assert all(
        entry["pred_label"].tolist() == (entry["pred_score"] >= 0.5).nonzero()[:, 0].tolist()
        for entry in predictions
    )
    assert len(list(Path("shown").rglob("*.png"))) == 4

    dump(dict(load("val.json"), metainfo=dict(classes=CLASSES[::-1])), "val.json")
    with pytest.raises(SystemExit, match=r"epoch_1\.pth has the classes 'tag0'.* the dataset 'tag3'"):
        run_test(config, "run/smoke-test/epoch_1.pth")


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (dict(type="MultiLabelClsHead"), [1, 2]),
        (dict(type="MultiLabelClsHead", thr=0.65), [2]),
        (dict(type="MultiLabelClsHead", topk=3), [2, 1, 0]),
        (dict(type="ClsHead"), [2]),
    ],
)
def test_tta_derives_labels_from_the_averaged_scores(head, expected):
    init_default_scope("mmpretrain")
    module = dict(type="ImageClassifier", backbone=torch.nn.Identity(), head=head)
    model = MODELS.build(dict(TASK.get_default_tta_model(Config()), module=module))
    scores = ([0.8, 0.3, 0.4, 0.0], [0.0, 0.9, 1.0, 0.0])
    (merged,) = model.merge_preds(
        [[DataSample().set_pred_score(entry).set_pred_label([0]) for entry in scores]]
    )
    assert merged.pred_label.tolist() == expected


def test_long_caption_fits_in_the_visualization():
    sample = DataSample().set_gt_label(range(20)).set_pred_label(range(20)).set_pred_score(torch.ones(20))
    TASK.draw(UniversalVisualizer(), np.full((64, 64, 3), 128, np.uint8), sample, "shown.png")
    has_caption = (np.array(Image.open("shown.png")) != 128).any(axis=(1, 2))
    assert has_caption.sum() > 400
    assert not has_caption[-3:].any()


def test_teacher_contributes_a_sigmoid_for_each_class(config):
    teacher, cfg = save_timm_teacher("cnn"), Config.fromfile(config)
    init_default_scope("mmpretrain")
    model = MODELS.build({**cfg.model, "data_preprocessor": dict(to_rgb=True)}).train()
    SoftLabelHook(dict(name="teacher"), weight=0.25).before_train(SimpleNamespace(model=model))
    images = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    samples = [DataSample().set_gt_label(labels) for labels in LABELS[:2]]
    model.data_preprocessor(dict(inputs=images, data_samples=samples), True)
    targets = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 0]])
    expected = 0.75 * targets + 0.25 * teacher(normalize_images(images.flip(1) / 255)).sigmoid()
    torch.testing.assert_close(torch.stack([sample.gt_score for sample in samples]), expected)
