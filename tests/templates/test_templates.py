"""The config templates for custom datasets: layouts, class names, schedules and training."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from mmengine import load
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image

from mlt_mm.apis.publish import publish
from mlt_mm.tasks import get_task
from mlt_mm.utils.errors import UsageError

from ..helpers import (
    DEMOS,
    build_training_config,
    get_last_checkpoint_path,
    read_last_checkpoint,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)
from .layouts import (
    EXPORTS,
    STUFF,
    TEMPLATES,
    THINGS,
    write_class_directories,
    write_coco_export,
    write_image_mask_pairs,
)


def resolve_template_config(name, root, *options):
    return build_training_config(TEMPLATES[name], "--data-root", root, "--pretrained", "none", *options)


def load_samples(cfg, split):
    init_default_scope(cfg.default_scope)
    dataset = DATASETS.build(get_task(cfg).override_components(cfg, cfg[f"{split}_dataloader"].dataset))
    return [dataset[index]["data_samples"] for index in range(len(dataset))]


def write_narrow_template(name):
    """Write the template `name` with the demo's small model, and return its path."""
    model = Config.fromfile(DEMOS[name.replace("ade20k", "cityscapes")]).model.to_dict()
    for head in (model.get("head"), model.get("decode_head"), *model.get("roi_head", {}).values()):
        if isinstance(head, dict):
            head.pop("num_classes", None)
    model.pop("data_preprocessor", None)
    loader = dict(num_workers=0)
    return write_config(
        TEMPLATES[name], model=model, train_dataloader=loader, val_dataloader=loader, test_dataloader=loader
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "min_score", "epochs"),
    [
        ("imagenet", "accuracy/top1", 50, 120),
        ("coco", "coco/bbox_mAP_50", 0.02, 6),
        ("ade20k", "aAcc", 70, 12),
    ],
)
def test_template_trains_and_checkpoint_evaluates_without_train_split(name, metric, min_score, epochs, data):
    flags = ["--classes", *STUFF, "--ignore-index", 6] if name == "ade20k" else []
    root = dict(
        imagenet=write_class_directories,
        coco=lambda roots: write_coco_export(roots, "Roboflow"),
        ade20k=lambda roots: write_image_mask_pairs(roots, ignore_index=6),
    )[name](data)
    arguments = [write_narrow_template(name), "--data-root", root, "--work-dir"]
    options = [
        f"train_cfg.max_epochs={epochs}",
        f"train_cfg.val_interval={epochs}",
        "optim_wrapper.optimizer.lr=0.002",
    ]
    run_train(
        *arguments, "run", "--pretrained", "none", *flags, "--cfg-options", *options, "randomness.seed=0"
    )
    (score,) = read_logged_values(Path("run"), metric)
    assert score > min_score
    assert read_last_checkpoint("run")["meta"]["dataset_meta"]["classes"] == dict(
        coco=THINGS, ade20k=STUFF
    ).get(name, ("n04285008", "n06794110", "n06874185", "n09835506"))

    for directory in list(root.glob("**/train")):
        shutil.rmtree(directory)
    published = publish(str(get_last_checkpoint_path(Path("run"))), Path("weights"))
    for number, (config, weights) in enumerate(
        [
            (arguments[0], get_last_checkpoint_path(Path("run"))),
            (arguments[0], published.weights),
            (published.config, published.weights),
        ]
    ):
        run_test(config, weights, *arguments[1:], f"test{number}")
        assert read_test_metrics(Path(f"test{number}"))[metric] == score
    with pytest.raises(SystemExit, match="was trained with --classes"):
        run_test(arguments[0], published.weights, *arguments[1:], "other", "--classes", "a", "b")


@pytest.mark.parametrize("tool", EXPORTS)
def test_coco_export_layouts_give_same_objects(tool, data):
    def read_object_names(split):
        content = load(data["coco"] / f"annotations/instances_{split}2017.json")
        names = {category["id"]: category["name"] for category in content["categories"]}
        return {
            image["file_name"]: [
                names[annotation["category_id"]]
                for annotation in content["annotations"]
                if annotation["image_id"] == image["id"]
            ]
            for image in content["images"]
        }

    cfg = resolve_template_config("coco", write_coco_export(data, tool))
    train, val = (
        {
            Path(sample.img_path).name: [THINGS[label] for label in sample.gt_instances.labels]
            for sample in load_samples(cfg, split)
        }
        for split in ("train", "val")
    )
    assert cfg.model.roi_head.bbox_head.num_classes == cfg.model.roi_head.mask_head.num_classes == 4
    if len(EXPORTS[tool]) == 2:
        assert (train, val) == (read_object_names("train"), read_object_names("val"))
    else:
        assert (train | val, len(train) + len(val)) == (read_object_names("train"), 32)
        assert cfg.val_evaluator.part == "val"


def test_class_directories_match_by_name_and_skip_system_files(data):
    root = write_class_directories(data)
    for split in ("train", "val"):
        (root / split / "n09835506").rename(root / split / "écolier")
        for system_path in (".ipynb_checkpoints", "n06794110/.ipynb_checkpoints", "__MACOSX"):
            shutil.copytree(root / split / "écolier", root / split / system_path)
        for system_path in (".DS_Store", "n06794110/._a.jpg", "n06794110/Thumbs.db"):
            (root / split / system_path).write_text("x")
    shutil.rmtree(root / "val/n04285008")
    Image.new("RGB", (9, 9)).save(root / "val/écolier/a.WEBP")
    cfg = resolve_template_config("imagenet", root)
    classes = cfg.val_dataloader.dataset.metainfo.classes
    assert (classes, cfg.model.head.num_classes) == (("n04285008", "n06794110", "n06874185", "écolier"), 4)
    assert len(load_samples(cfg, "train")) == 32
    actual = [
        (Path(sample.img_path).parent.name, classes[sample.gt_label]) for sample in load_samples(cfg, "val")
    ]
    assert actual == [(name, name) for name in ("n06794110", "n06874185", "écolier", "écolier")]


@pytest.mark.parametrize(("first", "ignore_index"), [(0, None), (0, 255), (0, 6), (1, 0)])
def test_ignore_index_maps_to_255_and_labels_start_at_0(first, ignore_index, data):
    root = write_image_mask_pairs(data, first, ignore_index)
    Path("names.txt").write_text("\r\n".join([*STUFF, ""]), "utf-8-sig")
    cfg = resolve_template_config(
        "ade20k",
        root,
        "--classes",
        "names.txt",
        *([] if ignore_index is None else ["--ignore-index", ignore_index]),
    )
    assert cfg.val_dataloader.dataset.metainfo.classes == STUFF
    for sample in load_samples(cfg, "val"):
        expected = np.array(Image.open(sample.seg_map_path)) - first
        expected[0] = expected[0] if ignore_index is None else 255
        np.testing.assert_array_equal(sample.gt_sem_seg.data[0], expected)


def test_pairing_accepts_mixed_extensions_and_skips_system_files(data):
    root = write_image_mask_pairs(data)
    (root / "classes.txt").write_text("\n".join(STUFF))
    first, second, *_ = sorted((root / "images/val").iterdir())
    first.rename(first.with_suffix(".JPEG"))
    Image.open(second).save(second.with_suffix(".png"))
    second.rename(second.with_name(f"._{second.name}"))
    shutil.copytree(root / "images/train", root / "images/val/.ipynb_checkpoints")
    actual = load_samples(resolve_template_config("ade20k", root), "val")
    assert [Path(sample.img_path).suffix for sample in actual] == [".JPEG", ".png", ".jpg", ".jpg", ".jpg"]
    assert all(Path(sample.img_path).stem == Path(sample.seg_map_path).stem for sample in actual)


@pytest.mark.parametrize("arguments", [["a,", "b c,", "d"], ["a", ",", "b c", ",", "d"], ["a, b c,d,"]])
def test_classes_option_strips_commas(arguments, data):
    cfg = resolve_template_config("ade20k", data["ade20k"], "--classes", *arguments)
    assert cfg.val_dataloader.dataset.metainfo.classes == ("a", "b c", "d")


def test_classes_option_accepts_list_longer_than_max_path(data):
    names = tuple(f"class {number}" for number in range(60))
    cfg = resolve_template_config("ade20k", data["ade20k"], "--classes", ",".join(names))
    assert cfg.val_dataloader.dataset.metainfo.classes == names


@pytest.mark.parametrize(("text", "message"), [("a\nb\na\n", "names 'a' twice"), (" \n", "names no class")])
def test_classes_file_in_data_root_is_validated(text, message, data):
    (write_image_mask_pairs(data) / "classes.txt").write_text(text)
    with pytest.raises(UsageError, match=f"own/classes.txt {message}"):
        resolve_template_config("ade20k", "own")


def test_annotation_file_accepts_uppercase_extension(data):
    (write_coco_export(data, "Label Studio") / "result.json").rename("own/result.JSON")
    assert resolve_template_config("coco", "own").val_dataloader.dataset.metainfo.classes == THINGS


def test_ade20k_layout_implies_class_names(data):
    shutil.copytree(data["ade20k"], "own")
    Path("own/objectInfo150.txt").touch()
    cfg = resolve_template_config("ade20k", "own")
    assert cfg.model.decode_head.num_classes == 150
    assert (
        cfg.val_dataloader.dataset.metainfo.classes[load_samples(cfg, "val")[0].gt_sem_seg.data[0, 0, 0]]
        == "sky"
    )


def test_schedule_follows_data_and_keeps_explicit_values(data):
    def resolve_schedule(*options):
        cfg = resolve_template_config("imagenet", "own", "--cfg-options", "randomness.seed=0", *options)
        return cfg.train_cfg.max_epochs, cfg.train_cfg.val_interval, cfg.param_scheduler[0].end

    write_class_directories(data)
    assert resolve_template_config("imagenet", "own").train_dataloader.dataset.pipeline[1].scale == 64
    assert resolve_schedule() == (500, 25, 50)  # one step per epoch
    assert resolve_schedule("total_batch.size=1") == (30, 2, 96)
    assert resolve_schedule("total_batch.size=1", "data_template.steps=[1,100]") == (4, 1, 12)
    assert resolve_schedule("train_cfg.max_epochs=40") == (40, 2, 4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("imagenet", ["--classes", "cat,dog"], "no images of 'cat', 'dog'; its directories are 'n04285008'"),
        ("imagenet", ["--ignore-index", 0], "is for semantic segmentation"),
        ("coco", ["--classes", "car", "cat"], "no category named 'cat'; it has 'person', 'car'"),
        ("ade20k", [], "Masks do not name their classes"),
        ("ade20k", ["--classes", "a", "a"], "names 'a' twice"),
        ("ade20k", ["--classes", "crack"], "including the background"),
        ("ade20k", ["--classes", "names.txt"], "names.txt cannot be read"),
    ],
)
def test_template_rejects_invalid_classes(name, options, message, data):
    root = write_coco_export(data, "COCO") if name == "coco" else data[name]
    with pytest.raises(UsageError, match=message):
        resolve_template_config(name, root, *options)


@pytest.mark.parametrize(
    ("name", "layout"), dict(imagenet="train/CLASS/", coco="Roboflow", ade20k="images/train/NAME").items()
)
def test_missing_or_empty_directory_error_shows_layout(name, layout):
    for directory in ("train", "val", "images/train", "images/val", "annotations/train", "annotations/val"):
        Path("empty", directory).mkdir(parents=True)
    for root in ("nowhere", "empty"):
        with pytest.raises(UsageError, match=f"(?s){root}.*{layout}"):
            resolve_template_config(name, root)


def test_classes_option_requires_template(data):
    with pytest.raises(UsageError, match="are for the templates"):
        build_training_config(DEMOS["imagenet"], "--data-root", data["imagenet"], "--classes", "a", "b")
