"""The detection templates read YOLO, Pascal VOC, instance-id masks and FiftyOne's COCO as exported."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from mmengine.registry import DATASETS, init_default_scope
from pycocotools import mask as rle

from mlt_mm.apis.check_data import check_dataset
from mlt_mm.data.coco import CocoDataset
from mlt_mm.data.images import LoadImageFromFile
from mlt_mm.data.importers.coco_file import align_categories, read_coco
from mlt_mm.data.importers.job_cache import enable_job_cache
from mlt_mm.data.validation.problems import collect_problems
from mlt_mm.tasks.detection.template import summarize_dataset
from mlt_mm.tasks.templates import TemplateRequest
from mlt_mm.utils.errors import UsageError

from ..helpers import (
    ROOT,
    SMALL,
    create_exif,
    read_logged_values,
    read_test_metrics,
    run_test,
    run_train,
    write_config,
)
from .layouts import THINGS
from .object_exports import (
    BOX_ONLY_LAYOUTS,
    CLASSES,
    HEIGHT,
    WIDTH,
    WRITERS,
    create_objects,
    draw_objects,
    format_xml,
    write_export,
    write_file,
    write_image,
)

BOXES, MASKS = "object_detection", "instance_segmentation"


def summarize_export(name=BOXES, splits=("train", "val"), classes=None, root="own", **options):
    return summarize_dataset(TemplateRequest(Path(root), splits, classes, None, name=name, **options))


def build_dataset(summary, split, with_mask=False, exif=None, **options):
    values = summary.values
    init_default_scope("mmdet")
    return DATASETS.build(
        dict(
            type=CocoDataset,
            data_root="own",
            metainfo=dict(classes=summary.classes, template=summary.template_meta),
            ann_file=values[f"{split}_file"],
            ann_source=values[f"{split}_source"],
            data_prefix=values[f"{split}_images"],
            part=values[f"{split}_part"],
            finds_images=True,
            test_mode=split == "val",
            pipeline=[LoadImageFromFile(exif=exif), dict(type="LoadAnnotations", with_mask=with_mask)],
            **options,
        )
    )


def load_objects(summary, split, with_mask=False):
    """Map each image's stem to its sorted objects, in the form of `create_objects`."""
    dataset, objects = build_dataset(summary, split, with_mask), {}
    for sample in (dataset[index] for index in range(len(dataset))):
        boxes = sample["gt_bboxes"].numpy().round(3)
        rows = [
            (label, x1, y1, x2 - x1, y2 - y1)
            for label, (x1, y1, x2, y2) in zip(sample["gt_bboxes_labels"], boxes, strict=True)
        ]
        for row, mask in zip(rows, sample.get("gt_masks", ()), strict=with_mask):
            np.testing.assert_array_equal(mask, draw_objects([tuple(map(int, row))], [1]))
        objects[Path(sample["img_path"]).stem] = sorted(rows)
    return objects


def list_expected_objects(split):
    return {stem: sorted(objects) for stem, objects in create_objects(split).items()}


def read_yolo_labels(text, settings="names: [cat, dog]"):
    write_image("images/a.jpg")
    write_file("labels/a.txt", text)
    write_file("data.yaml", f"train: images\n{settings}")
    return read_coco("own/data.yaml", source=dict(format="yolo", subset="train"))


def read_xml(text):
    write_image("a.jpg")
    write_file("a.xml", text)
    return read_coco("own", source=dict(format="voc", subset=""))


def read_instance_mask(mask, **options):
    write_image("a.jpg")
    write_image("a_masks.png", mask)
    return read_coco("own", source=dict(format="instance_ids", subset="", **options))


@pytest.mark.parametrize(
    ("layout", "name"),
    [(layout, BOXES) for layout in WRITERS]
    + [(layout, MASKS) for layout in WRITERS if layout not in BOX_ONLY_LAYOUTS],
)
def test_layout_gives_same_objects_in_each_split(layout, name):
    root = write_export(layout)
    files = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    summary = summarize_export(name)
    assert (tuple(summary.classes), summary.image_count) == (CLASSES, 4)
    for split in ("train", "val"):
        assert load_objects(summary, split, name == MASKS) == list_expected_objects(split)
    summary = summarize_export(name, ["val"], CLASSES, eval_split="test", template_meta=summary.template_meta)
    assert load_objects(summary, "val", name == MASKS) == list_expected_objects("test")
    assert files == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("layout", WRITERS)
def test_export_without_val_is_held_out_and_test_split_stays_whole(layout):
    write_export(layout, ["train", "test"])
    summary = summarize_export()
    train, val = (load_objects(summary, split) for split in ("train", "val"))
    assert (train | val, len(train) + len(val)) == (list_expected_objects("train"), 4)
    assert any(train.values()) and any(val.values())
    summary = summarize_export(
        BOXES, ["val"], CLASSES, eval_split="test", template_meta=summary.template_meta
    )
    assert load_objects(summary, "val") == list_expected_objects("test")


@pytest.mark.parametrize("layout", WRITERS)
def test_missing_test_split_error_names_existing_splits(layout):
    write_export(layout, ["train", "val"])
    with pytest.raises(
        UsageError, match=r"(?i)one test split, and own has none; its splits are (?=.*train).*val"
    ):
        summarize_export(BOXES, ["val"], eval_split="test")


@pytest.mark.parametrize("layout", BOX_ONLY_LAYOUTS)
def test_instance_template_names_box_template_for_boxes(layout):
    write_export(layout)
    with pytest.raises(UsageError, match=r"has boxes and no masks\. Train the object_detection template"):
        build_dataset(summarize_export(MASKS), "train", with_mask=True)


def test_summary_counts_images_without_objects_and_applies_image_size():
    write_export("flat VOC")
    summary = summarize_export(image_size=96)
    assert "1 background image, without objects. Skipped 1 image without a label file" in summary.description
    assert (summary.values["scale"], summary.template_meta["size"]) == ((96, 96), (HEIGHT, WIDTH))


def test_summary_names_validation_classes_that_training_lacks():
    write_export("flat VOC")
    write_file("val/val empty.XML", format_xml([(0, 4, 4, 8, 8)]).replace("cat", "dog"))
    summary = summarize_export()
    assert "Not scored, as the model has no such class: 'dog'." in summary.description
    assert load_objects(summary, "val") == list_expected_objects("val")


def test_coco_json_takes_precedence_over_other_formats():
    write_export("FiftyOne", ["train", "val"])
    Path("own/train/labels.json").rename("own/train/converted.json")
    Path("own/validation/labels.json").rename("own/validation/converted.json")
    write_export("Ultralytics")
    write_file("train_run/report.json", "{}")
    assert summarize_export().values["train_file"] == "train/converted.json"


def test_roboflow_paths_prefer_directories_inside_export():
    write_export("Roboflow YOLO")
    shutil.copytree("own/test", "train")
    assert load_objects(summarize_export(), "train") == list_expected_objects("train")


def test_roboflow_subsets_without_directory_are_absent():
    write_export("Roboflow YOLO")
    shutil.rmtree("own/valid")
    shutil.rmtree("own/test")
    assert summarize_export().template_meta["holds_out"]


def test_yolo_val_entry_equal_to_train_is_held_out():
    write_export("Ultralytics")
    write_file("own.yaml", f"train: images/train\nval: images/train\nnames: {list(CLASSES)}")
    summary = summarize_export()
    assert load_objects(summary, "train").keys().isdisjoint(load_objects(summary, "val"))


def test_data_root_can_be_one_of_several_yaml_files():
    write_export("Ultralytics")
    write_file("fold.yaml", f"train: images/val\nval: images/test\nnames: {list(CLASSES)}")
    with pytest.raises(UsageError, match="Pass one of these files as --data-root"):
        summarize_export()
    report = check_dataset(BOXES, data_root="own/fold.yaml", workers=1)
    assert (report.problems, report.image_counts) == ([], {"train": 4, "val": 4})
    with pytest.raises(UsageError, match="Pass the export's directory"):
        summarize_export(root="own/labels/val/val é0.TXT")


def test_yolo_class_list_has_one_name_per_line():
    write_export("Label Studio YOLO", ["train"])
    write_file("train/classes.txt", "10 euro\n20 euro\n5 euro\n")
    assert summarize_export(root="own/train").classes == ["10 euro", "20 euro", "5 euro"]
    Path("own/train/classes.txt").unlink()
    with pytest.raises(UsageError, match=r"train/labels has YOLO label files.*add a classes\.txt"):
        summarize_export()
    shutil.rmtree("own/train/images")
    with pytest.raises(UsageError, match="has label files and no image"):
        summarize_export(root="own/train")


@pytest.mark.parametrize("layout", ["flat VOC", "LabelImg YOLO"])
@pytest.mark.parametrize("suffix", ["2017", "_set", "_images"])
def test_split_directories_with_suffix_stay_separate(layout, suffix):
    write_export(layout)
    for split in ("train", "val", "test"):
        Path("own", split).rename(f"own/{split}{suffix}")
    summary = summarize_export()
    for split in ("train", "val"):
        assert load_objects(summary, split) == list_expected_objects(split)


def test_missing_data_root_is_reported():
    with pytest.raises(UsageError, match="own does not exist"):
        summarize_export()


def test_export_with_only_test_split_names_split_option():
    write_export("Roboflow YOLO", ["test"])
    with pytest.raises(UsageError, match="Pass --split test"):
        summarize_export(splits=["val"])


def test_unsplit_export_scores_every_image_that_is_new_to_checkpoint():
    def write_images(stems, **options):
        for stem in stems:
            write_image(f"{stem}.jpg", **options)
            write_file(f"{stem}.txt", "0 .5 .5 .2 .2")
        write_file("classes.txt", "cat")

    def list_scored_stems(digests):
        test_summary = summarize_export(splits=["val"], template_meta=summary.template_meta)
        dataset = build_dataset(test_summary, "val", training_digests=digests)
        return {Path(dataset.get_data_info(index)["img_path"]).stem for index in range(len(dataset))}

    old_stems, new_stems = ({f"{prefix}{index}" for index in range(15)} for prefix in ("old", "new"))
    write_images(old_stems)
    summary = summarize_export()
    digests = build_dataset(summary, "train").metainfo["training_digests"]
    held_out_stems = set(load_objects(summary, "val"))
    assert list_scored_stems(digests) == list_scored_stems("") == held_out_stems
    write_images(old_stems | new_stems, quality=50)
    assert list_scored_stems(digests) == held_out_stems | new_stems
    shutil.rmtree("own")
    write_images(new_stems | {f"{min(old_stems - held_out_stems)}_flip"})
    assert list_scored_stems(digests) == new_stems


def test_yolo_entry_combines_directories_and_list_files():
    write_export("Roboflow YOLO")
    Path("own/valid").rename("outside")
    write_file("lists/one.txt", "C:\\datasets\\own\\test\\images\\test é0.jpg\n../test/images/test é0.jpg")
    write_file(
        "data.yaml", "train: /content/own/train/images\nval: [../outside/images, lists/one.txt]\ntest:\nnc: 3"
    )
    summary = summarize_export()
    assert summary.classes == ["class_0", "class_1", "class_2"]
    assert load_objects(summary, "train") == list_expected_objects("train")
    assert set(load_objects(summary, "val")) == {*create_objects("val"), "test é0"}


def test_yolo_accepts_mixed_and_repeated_rows():
    content = read_yolo_labels("1.0 .5 .5 .25 .5\n\n1 0.5 0.5 0.25 0.5\n0\t0 0 .5 0 0 .5")
    assert [(item["category_id"], item["bbox"], item["area"]) for item in content["annotations"]] == [
        (2, [24, 10, 16, 20], 320),
        (1, [0, 0, 32, 20], 320),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cat .5 .5 .2 .2", "where numbers separated by spaces are expected"),
        ("0 nan .5 .2 .2", "where numbers separated by spaces are expected"),
        ("0 .5 .5 .2", "has 4 values"),
        ("0 .5 .5 .2 .2 .9", "A confidence or a track id"),
        ("0 .5 .5 .2 .2 .4 .4 2", r"A pose label \(keypoints\) is not supported"),
        ("0 .5 .5 .2 .2 .4 .4 2 .6 .6 2", r"Pose labels \(keypoints\) are not supported"),
        ("2 .5 .5 .2 .2", "has the class 2, but .* 0 to 1"),
        ("0 30 20 10 10", "coordinates from 10 to 30"),
        ("0 .5 .5 -.005 .2", "coordinates from -0.005"),
    ],
)
def test_invalid_yolo_row_error_names_file_and_line(line, message):
    with pytest.raises(UsageError, match=f"labels/a.txt, line 3, .*{message}"):
        read_yolo_labels(f"0 .5 .5 .2 .2\n\n{line}")


@pytest.mark.parametrize(
    ("yaml_text", "message"),
    [
        ("names: [cat]\nkpt_shape: [2, 2]", "describes pose labels"),
        ("names: {1: cat, 2: dog}", "from 0, without a gap"),
        ("names: [cat]\nnc: 2", "has nc=2 and 1 names"),
        ("names: [cat", "is not valid YAML .*line 2"),
    ],
)
def test_invalid_data_yaml_is_rejected(yaml_text, message):
    with pytest.raises(UsageError, match=f"data.yaml.*{message}"):
        read_yolo_labels("0 .5 .5 .2 .2", yaml_text)


def test_missing_yolo_directory_does_not_match_all_images():
    write_export("Ultralytics")
    write_file("own.yaml", "train: train/images\nnames: [a, b, c]")
    with pytest.raises(UsageError, match="has train: train/images, which does not exist"):
        summarize_export()


def test_oriented_boxes_are_rejected_but_quadrilaterals_are_not():
    rotated, irregular = "0 .5 .1 .9 .5 .5 .9 .1 .5", "0 .5 .1 .9 .5 .6 .7 .1 .5"
    with pytest.raises(UsageError, match=r"oriented boxes \(OBB\).*a.txt, line 2, is a rotated"):
        read_yolo_labels(f"0 .1 .1 .3 .1 .3 .3 .1 .3\n{rotated}")
    assert len(read_yolo_labels(irregular)["annotations"]) == 1
    assert len(read_yolo_labels(rotated, "names: [cat]\ntask: segment")["annotations"]) == 1


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_yolo_coordinates_refer_to_exif_rotated_image(extension):
    write_export("Roboflow YOLO")
    write_image(f"train/images/a.{extension}", exif=create_exif(6))
    write_file("train/labels/a.txt", "0 .5 .25 1 .5")
    sample = build_dataset(summarize_export(), "train")[0]
    assert sample["img"].shape[:2] == (WIDTH, HEIGHT)
    assert sample["gt_bboxes"].tensor.tolist() == [[0, 0, HEIGHT, WIDTH / 2]]
    with pytest.raises(UsageError, match="Pass --exif apply"):
        build_dataset(summarize_export(), "train", exif="ignore")


def test_voc_reads_difficult_flag_and_skips_parts():
    part = "<part><name>head</name><bndbox><xmin>9</xmin></bndbox></part><difficult> 1 </difficult>"
    (item,) = read_xml(format_xml([(0, -1, 4, WIDTH + 2, 6)], extra=part))["annotations"]
    assert (item["bbox"], item["iscrowd"]) == ([0, 4, WIDTH, 6], 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<xmin>5<", "<xmin>x<", "line 2: the object has 'x' in its <xmin>"),
        ("<xmin>5<", "<xmin>50<", "line 2: .* maximum is below their minimum"),
        ("<width>64<", "<width>2<", "line 2: the object has the box .* not in 2×40"),
        ("bndbox", "polygon", "line 2: the object has no <bndbox>"),
        ("annotation", "annotations", "has the root element <annotations>"),
        ("</annotation>", "", "cannot be read as XML .*line 3"),
        ("<annotation>", '<!DOCTYPE annotation [<!ENTITY a "cat">]><annotation>', "declares the entity a"),
    ],
)
def test_invalid_xml_error_names_file_and_line(old, new, message):
    with pytest.raises(UsageError, match=f"own/a.xml.*{message}"):
        read_xml(format_xml([(0, 4, 4, 8, 8)]).replace(old, new))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("JPEGImages/train é0.jpg", "train é0.xml has no image of the same name"),
        ("Annotations/train é1.xml", "train.txt, line 2, lists 'train é1', which has no XML file"),
    ],
)
def test_missing_devkit_file_is_reported(file, message):
    (write_export("VOC devkit") / "VOCdevkit/VOC2012" / file).unlink()
    with pytest.raises(UsageError, match=message):
        summarize_export()


def test_devkit_mask_must_follow_xml_order():
    write_export("VOC devkit")
    write_file(
        "VOCdevkit/VOC2012/Annotations/train é0.xml", format_xml(create_objects("train")["train é0"][::-1])
    )
    with pytest.raises(UsageError, match=r"train é0.png, value 1, is outside the box of .*xml, line 2"):
        summarize_export(MASKS)


def test_voc_splits_may_use_different_classes_but_not_different_case():
    content = read_xml(format_xml([(0, 4, 4, 8, 8), (1, 4, 4, 8, 8)]))
    assert [category["id"] for category in align_categories(["dog", "no"], content, "own")["categories"]] == [
        3,
        2,
    ]
    with pytest.raises(UsageError, match="no category named 'Cat', and has 'cat'"):
        align_categories(["Cat", "no"], content, "own")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    arrays(
        np.uint16,
        array_shapes(min_dims=2, max_dims=2, min_side=2),
        elements=st.sampled_from([0, 1, 2, 300]),
        fill=st.nothing(),
    )
)
def test_instance_masks_round_trip(mask):
    annotations = read_instance_mask(mask)["annotations"]
    for value, item in zip(np.unique(mask[mask > 0]), annotations, strict=True):
        assert (
            item["segmentation"]["counts"].encode() == rle.encode(np.asfortranarray(mask == value))["counts"]
        )
        assert item["area"] == np.count_nonzero(mask == value)


@pytest.mark.parametrize(
    ("value", "class_list", "message"),
    [
        (255, None, "is a binary mask"),
        (26001, None, "may be 1000 × class index"),
        (2001, "background\ncat", "the class list has 2 names"),
        (1, "background\ncat", "no mask of .* encodes a class"),
    ],
)
def test_ambiguous_instance_mask_is_rejected(value, class_list, message):
    if class_list:
        write_file("classes.txt", class_list)
    with pytest.raises(UsageError, match=message):
        read_instance_mask(draw_objects([(0, 4, 4, 8, 8)], [value], np.uint16))


@pytest.mark.parametrize(("classes", "class_list"), [(None, None), (["cell"], None), (None, "cell")])
def test_single_class_masks_resolve_equally_on_resume(classes, class_list):
    for stem, objects in create_objects("train").items():
        write_image(f"PNGImages/{stem}.png")
        write_image(f"PedMasks/{stem}_mask.png", draw_objects(objects, [1, 2]))
    if class_list:
        write_file("classes.txt", class_list)
    summary = summarize_export(MASKS, classes=classes)
    assert summary.classes == ["cell" if classes or class_list else "object"]
    resumed = summarize_export(MASKS, classes=summary.classes, template_meta=summary.template_meta)
    assert resumed.values == summary.values


def test_job_cache_returns_copies_and_ends_with_job():
    with enable_job_cache(), collect_problems() as problems:
        read_yolo_labels("0 .5 .5 .5 .5\nx")["annotations"].clear()
        assert len(read_yolo_labels("")["annotations"]) == 1
    assert len(problems) == 2 and problems[0] == problems[1]
    with enable_job_cache():
        assert read_yolo_labels("")["annotations"] == []


@pytest.mark.slow
def test_check_data_lists_problems_of_both_splits():
    write_export("Roboflow YOLO")
    write_file("train/labels/train é0.txt", "7 .5 .5 .2 .2")
    write_file("valid/images/val é1.jpg", "not an image")
    report = check_dataset(ROOT / f"configs/custom/{BOXES}.py", data_root="own", workers=0)
    assert [problem.split("/own/")[1][:40] for problem in report.problems] == [
        "train/labels/train é0.txt, line 1, has t",
        "valid/images/val é1.jpg cannot be decode",
    ]


@pytest.mark.slow
def test_box_template_learns_from_yolo_and_scores_test_split(data):
    for split, source_split in dict(train="train", val="val", test="val").items():
        content = read_coco(str(data["coco"] / f"annotations/instances_{source_split}2017.json"))
        names = {category["id"]: category["name"] for category in content["categories"]}
        shutil.copytree(data["coco"] / f"{source_split}2017", f"own/images/{split}")
        for image in content["images"]:
            scale = [image["width"], image["height"]] * 2
            rows = [
                [THINGS.index(names[item["category_id"]]), *np.divide([x + w / 2, y + h / 2, w, h], scale)]
                for item in content["annotations"]
                for x, y, w, h in [item["bbox"]]
                if item["image_id"] == image["id"]
            ]
            text = "\n".join(" ".join(map(str, row)) for row in rows)
            write_file(f"labels/{split}/{Path(image['file_name']).stem}.txt", text)
    write_file("data.yaml", f"train: images/train\nval: images/val\ntest: images/test\nnames: {list(THINGS)}")
    model = dict(
        backbone=SMALL,
        neck=dict(in_channels=list(SMALL["arch"]["widths"]), out_channels=32),
        bbox_head=dict(
            in_channels=32, feat_channels=32, stacked_convs=1, norm_cfg=dict(type="GN", num_groups=4)
        ),
    )
    loaders = {f"{split}_dataloader": dict(num_workers=0) for split in ("train", "val", "test")}
    config = write_config(
        ROOT / f"configs/custom/{BOXES}.py", model=model, randomness=dict(seed=0), **loaders
    )
    options = ["--epochs", 8, "--lr", 0.005, "--image-size", 128, "--cfg-options", "train_cfg.val_interval=8"]
    run_train(config, "--data-root", "own", "--work-dir", "run", "--pretrained", "none", *options)
    (score,) = read_logged_values(Path("run"), "coco/bbox_mAP_50")
    assert score > 0.05

    shutil.rmtree("own/images/val")
    run_test("run", "--data-root", "own", "--split", "test", "--work-dir", "test")
    assert read_test_metrics(Path("test"))["coco/bbox_mAP_50"] == score
