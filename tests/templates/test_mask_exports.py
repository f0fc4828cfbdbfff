"""The segmentation template reads each export format, and gives the labels that were exported."""

from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image

from mlt_mm.apis.templates import resolve_template
from mlt_mm.data.importers.class_list import read_mask_classes
from mlt_mm.data.mask_files import MaskFile, decode_colors
from mlt_mm.data.masks import encode_mask
from mlt_mm.data.readers import list_readers
from mlt_mm.tasks import get_task
from mlt_mm.tasks.segmentation.template import summarize_dataset
from mlt_mm.tasks.templates import TemplateRequest
from mlt_mm.utils.errors import UsageError

from .layouts import TEMPLATES

CLASSES = ("background", "stop sign", "tile")
COLORS = np.array([(0, 0, 0), (128, 128, 128), (250, 50, 83)], np.uint8)
LABEL_MAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nstop sign:128,128,128::\ntile:250,50,83::"
SPLITS = dict(train=(0, 1, 2, 3), val=(4, 5), test=(6,))


def generate_labels(seed):
    """Return a mask with the background and one other class."""
    labels = np.zeros((32, 48), np.uint8)
    labels[3 + seed : 17 + seed, 5:27] = 1 + seed % 2
    return labels


def save_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content.replace("\n", "\r\n"), "utf-8-sig")
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)


def write_pairs(image_pattern, mask_pattern, encode=lambda labels: labels, root="own"):
    for split, seeds in SPLITS.items():
        for seed in seeds:
            fields = dict(split=split, name=f"é {seed}")
            image = np.random.default_rng(seed).integers(0, 255, (32, 48, 3), np.uint8)
            save_file(Path(root, image_pattern.format(**fields)), image)
            save_file(Path(root, mask_pattern.format(**fields)), encode(generate_labels(seed)))


def write_voc(encode, root="own"):
    write_pairs("JPEGImages/{name}.jpg", "SegmentationClass/{name}.png", encode, root)
    for split, seeds in SPLITS.items():
        save_file(f"{root}/ImageSets/Segmentation/{split}.txt", "".join(f"é {seed}\n" for seed in seeds))


def create_palette_mask(indices, colors):
    mask = Image.fromarray(indices)
    mask.putpalette(np.asarray(colors, np.uint8).tobytes())
    return mask


def build_datasets(classes=None, ignore_index=None, meta=None, **entries):
    """Return the template's train and val datasets for ./own, or only val for the checkpoint `meta`."""
    cfg = Config.fromfile(TEMPLATES["ade20k"])
    splits = ["val"] if meta else ["train", "val"]
    cfg.merge_from_dict({f"{name}_dataloader.dataset.data_root": "own" for name in ("train", "val", "test")})
    cfg.merge_from_dict(entries)
    init_default_scope(cfg.default_scope)
    checkpoint = dict(checkpoint="a.pth", checkpoint_meta=dict(dataset_meta=meta)) if meta else {}
    resolve_template(cfg, splits, classes, ignore_index, **checkpoint)
    sections = (get_task(cfg).override_components(cfg, cfg[f"{split}_dataloader"]) for split in splits)
    return [DATASETS.build(section.dataset) for section in sections]


def read_labels(dataset):
    """Return each image's labels by its seed."""
    labels = {}
    for sample in map(dataset.get_data_info, range(len(dataset))):
        for reader in list_readers(dataset):
            reader(sample)
        labels[int(Path(sample["img_path"]).name[2])] = sample["gt_seg_map"]
    return labels


def assert_labels_equal(datasets, convert=lambda labels: labels):
    for dataset, split in zip(datasets[::-1], ("val", "train"), strict=False):
        expected = {seed: convert(generate_labels(seed)) for seed in SPLITS[split]}
        np.testing.assert_equal(read_labels(dataset), expected)


def to_binary(labels):
    return (labels > 0).astype(np.uint8)


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{split}/{name}_jpg.rf.0a1b.jpg", "{split}/{name}_jpg.rf.0a1b_mask.png"),
        ("{split}/{name}.JPG", "{split}/{name}.PNG"),
        ("{split}/{name}.png", "{split}/masks/{name}.png"),
        ("{split}/images/{name}.png", "{split}/labels/{name}_L.png"),
        ("{split}/{name}.png", "{split}annot/{name}.png"),
        ("{split}_images/{name}.jpg", "{split}_masks/{name}_mask.png"),
        ("images/{split}/{name}.png", "images/{split}/{name}-Mask.png"),
        ("Images/{split}/{name}.jpg", "Masks/{split}/{name}_mask.tif"),
    ],
)
def test_layouts_give_exported_labels_and_test_split(image_pattern, mask_pattern):
    write_pairs(image_pattern, mask_pattern)
    save_file("own/_classes.csv", "Pixel Value, Class\n0, background\n1, stop sign\n2, tile")
    datasets = build_datasets()
    assert datasets[0].metainfo["classes"] == CLASSES
    assert_labels_equal(datasets)
    summary = summarize_dataset(TemplateRequest(Path("own"), ["val"], CLASSES, None, eval_split="test"))
    assert summary.image_count == 1 and "test" in summary.values["val_folders"]["seg_map_path"]


def test_roboflow_splits_with_different_class_order_are_rejected():
    write_pairs("{split}/{name}.jpg", "{split}/{name}_mask.png")
    save_file("own/train/_classes.csv", "Pixel Value, Class\n0, background\n1, stop sign\n2, tile")
    save_file("own/val/_classes.csv", "Pixel Value, Class\n0, background\n1, tile")
    with pytest.raises(UsageError, match=r"own/val/_classes\.csv .* one label would mean two classes"):
        build_datasets()


def test_voc_devkit_uses_lists_palette_indices_and_voc_classes():
    def add_border(labels):
        return np.pad(labels[1:], ((1, 0), (0, 0)), constant_values=255)

    colors = [(0, 0, 0), (128, 0, 0), (0, 128, 0), *[(224, 224, 192)] * 253]
    root = "own/VOCdevkit/VOC2012"
    write_voc(lambda labels: create_palette_mask(add_border(labels), colors), root)
    save_file(f"{root}/JPEGImages/boxes only.jpg", COLORS[None])
    save_file(f"{root}/ImageSets/Segmentation/trainval.txt", "é 0\né 4")
    datasets = build_datasets()
    assert datasets[0].metainfo["classes"][:3] == ("background", "aeroplane", "bicycle")
    assert_labels_equal(datasets, add_border)
    Path(root, "SegmentationClass/é 4.png").unlink()
    with pytest.raises(UsageError, match=r"é 4\.jpg has no mask"):
        build_datasets()


@pytest.mark.parametrize(
    "encode",
    [
        lambda labels: COLORS[labels],
        lambda labels: create_palette_mask(2 - labels, COLORS[::-1]),
        lambda labels: labels,
    ],
    ids=["RGB", "reordered palette", "grayscale indices"],
)
def test_cvat_export_gives_exported_labels_and_skips_unannotated_frames(encode):
    write_voc(encode)
    save_file("own/labelmap.txt", LABEL_MAP)
    save_file("own/JPEGImages/empty.png", COLORS[None])
    save_file("own/ImageSets/Segmentation/val.txt", "é 4\né 5\nempty")
    assert_labels_equal(build_datasets())


def test_color_masks_match_checkpoint_by_name_and_encode_predictions_in_color():
    write_voc(lambda labels: COLORS[labels])
    save_file("own/labelmap.txt", LABEL_MAP)
    train, _ = build_datasets(check_data=False)
    assert train[0]["data_samples"].gt_sem_seg.data.unique().tolist() == [0, 1]
    saved = Image.open(BytesIO(encode_mask(generate_labels(1), train)))
    np.testing.assert_array_equal(saved.convert("RGB"), COLORS[generate_labels(1)])
    assert train.metainfo["palette"] == COLORS.tolist()

    Path("own/labelmap.txt").unlink()
    assert_labels_equal(build_datasets(meta=train.metainfo))
    write_voc(lambda labels: COLORS[::-1][labels])
    save_file("own/labelmap.txt", "tile:0,0,0::\nbackground:250,50,83::\nstop sign:128,128,128::")
    assert_labels_equal(build_datasets(meta=train.metainfo))


def test_color_masks_accept_class_file_and_ignore_index_and_reject_unknown_color():
    write_pairs("images/{split}/{name}.jpg", "masks/{split}/{name}.png", lambda labels: COLORS[labels])
    save_file("colors.txt", LABEL_MAP)
    datasets = build_datasets(["colors.txt"], ignore_index=0)
    assert datasets[0].metainfo["classes"] == CLASSES[1:]
    assert_labels_equal(datasets, lambda labels: labels - np.uint8(1))
    save_file("own/masks/val/é 4.png", (COLORS + 1)[generate_labels(4)])
    with pytest.raises(UsageError, match=r"é 4\.png has 1,?536 pixels whose color .* \(1, 1, 1\)"):
        read_labels(datasets[1])


@pytest.mark.parametrize(
    "text",
    [
        LABEL_MAP,
        "name, b, g, r\nbackground, 0, 0, 0\nstop sign, 128, 128, 128\ntile, 83, 50, 250",
        "0 0 0\tbackground\n128 128 128\tstop sign\n250 50 83\ttile",
        "0 background 0 0 0 0\n1 stop sign 128 128 128 255\n2 tile 250 50 83 255",
        "background,#000000\nstop sign,#808080\ntile,#FA3253",
        'id,name,color\n0,background,"(0, 0, 0)"\n1,stop sign,128 128 128\n2,tile,#fa3253',
    ],
)
def test_class_list_formats_give_same_colors(text):
    save_file("list.txt", text)
    expected = dict(zip(map(tuple, COLORS.tolist()), CLASSES, strict=True))
    assert read_mask_classes("list.txt", None).names_by_color == expected


def test_class_list_omits_shared_color_and_ignores_voc_border():
    save_file("list.txt", "a:0,0,0::\nb:1,2,3::\nc:1,2,3::\nignored:224,224,192::")
    assert read_mask_classes("list.txt", None)[1:] == (list("abc"), {(0, 0, 0): "a", (224, 224, 192): None})


@settings(max_examples=30)
@given(st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=2, max_size=9, unique=True))
def test_decode_colors_inverts_any_palette_and_rejects_other_colors(colors):
    mask = MaskFile("a.png", np.array([colors], np.uint8), None, False)
    table = [(*color, label) for label, color in enumerate(colors)]
    assert decode_colors(mask, table).tolist() == [list(range(len(colors)))]
    with pytest.raises(UsageError, match="has 1 pixel whose color"):
        decode_colors(mask, table[1:])


@pytest.mark.parametrize(("extension", "is_antialiased"), [("png", False), ("png", True), ("jpg", False)])
def test_binary_masks_give_two_classes_and_encode_predictions_as_255(extension, is_antialiased):
    def encode(labels):
        mask = to_binary(labels) * 255
        return np.maximum(mask, np.roll(mask, 1, 0) // 3) if is_antialiased else mask

    write_pairs("{split}/{name}.jpg", f"{{split}}/{{name}}_mask.{extension}", encode)
    datasets = build_datasets()
    assert datasets[0].metainfo["classes"] == ("background", "foreground")
    assert_labels_equal(datasets, to_binary)
    assert np.array(Image.open(BytesIO(encode_mask(np.array([[0, 1]]), datasets[1])))).tolist() == [[0, 255]]


@pytest.mark.parametrize("has_grayscale_masks", [False, True])
def test_1_bit_and_black_and_white_palette_masks_are_read_by_color(has_grayscale_masks):
    def encode(labels):
        foreground = to_binary(labels)
        if labels.max() == 2:
            return create_palette_mask(1 - foreground, [(255, 255, 255), (0, 0, 0)])
        return foreground * 255 if has_grayscale_masks and labels[3].any() else foreground > 0

    write_pairs("{split}/{name}.jpg", "{split}/{name}_mask.png", encode)
    assert_labels_equal(build_datasets(), to_binary)
    save_file("own/labelmap.txt", "paper:255,255,255::\nink:0,0,0::")
    assert_labels_equal(build_datasets(), lambda labels: 1 - to_binary(labels))


def test_white_first_palette_mask_follows_label_map():
    colors = [(255, 255, 255), (0, 0, 0)]
    write_voc(lambda labels: create_palette_mask(to_binary(labels), colors))
    save_file("own/labelmap.txt", "paper:255,255,255::\nink:0,0,0::")
    assert_labels_equal(build_datasets(), to_binary)


def test_palette_mask_without_colors_is_read_by_index():
    patterns = "{split}/{name}.jpg", "{split}/{name}_mask.png"
    write_pairs(*patterns, lambda labels: create_palette_mask(to_binary(labels), [(0, 0, 0)] * 2))
    assert_labels_equal(build_datasets(["a", "b"]), to_binary)


def test_mask_in_alpha_channel_is_rejected():
    def encode(labels):
        return np.dstack([*[np.zeros_like(labels)] * 3, to_binary(labels) * 255])

    write_pairs("{split}/{name}.jpg", "{split}/{name}_mask.png", encode)
    with pytest.raises(UsageError, match="only its alpha channel varies"):
        read_labels(build_datasets(["a", "b"])[0])


def test_binary_decision_is_stored_and_contradicting_masks_are_rejected():
    patterns = "{split}/{name}.jpg", "{split}/{name}_mask.png"
    write_pairs(*patterns, lambda labels: to_binary(labels) * 255)
    save_file("own/classes.txt", "0,road\n255,crack")
    train, val = build_datasets()
    assert train.metainfo["classes"] == ("road", "crack")
    for value in (1, 128):
        save_file("own/val/é 4_mask.png", to_binary(generate_labels(4)) * value)
        with pytest.raises(UsageError, match=rf"é 4_mask\.png contains {value}, but .* read as 0 and 255"):
            read_labels(val)

    # Uniform masks cannot show their encoding.
    write_pairs(*patterns, lambda labels: np.full_like(labels, 255))
    assert_labels_equal(build_datasets(meta=train.metainfo), np.ones_like)


def test_255_stays_ignored_beside_value_1_and_mixed_masks_are_ambiguous():
    patterns = "{split}/{name}.jpg", "{split}/{name}_mask.png"
    write_pairs(*patterns, lambda labels: np.uint8([0, 1, 255])[labels])
    with pytest.raises(UsageError, match=r"has the values 0 and 255, and .* has 0 and 1"):
        build_datasets(["a", "b"])
    assert_labels_equal(build_datasets(["a", "b"], 255), lambda labels: np.uint8([0, 1, 255])[labels])
    save_file(
        "own/train/é 0_mask.png",
        np.maximum(generate_labels(0), 255 * (generate_labels(9) > 0)).astype(np.uint8),
    )
    train, val = build_datasets(["a", "b"])
    assert np.unique(read_labels(val)[5]).tolist() == [0, 255]
    write_pairs(*patterns, lambda labels: to_binary(labels) * 255)
    with pytest.raises(UsageError, match="trained with 255 as the ignore index"):
        build_datasets(meta=train.metainfo)


def test_0_and_255_mask_outside_the_sample_of_0_and_1_masks_is_rejected():
    write_pairs("{split}/{name}.jpg", "{split}/{name}_mask.png", to_binary)
    train, val = build_datasets(["a", "b"])
    assert_labels_equal([train, val], to_binary)
    save_file("own/val/é 4_mask.png", to_binary(generate_labels(4)) * 255)
    with pytest.raises(UsageError, match=r"é 4_mask\.png has the value 255 and never 1.*--ignore-index 255"):
        read_labels(build_datasets(["a", "b"])[1])
    with pytest.raises(UsageError, match=r"é 4_mask\.png has the values 0 and 255"):
        build_datasets(meta=train.metainfo)
    for datasets in (build_datasets(["a", "b"], 255), build_datasets(ignore_index=255, meta=train.metainfo)):
        assert np.unique(read_labels(datasets[-1])[4]).tolist() == [0, 255]

    # The training masks had no ignore index, so a test set of 0/255 masks is not ambiguous.
    save_file("own/val/é 5_mask.png", to_binary(generate_labels(5)) * 255)
    assert_labels_equal(build_datasets(meta=train.metainfo), to_binary)


def test_missing_test_split_is_an_error_that_names_the_splits():
    write_voc(lambda labels: labels)
    Path("own/ImageSets/Segmentation/test.txt").unlink()
    with pytest.raises(UsageError, match="own has no test split; the splits found are: 'train', 'val'"):
        summarize_dataset(TemplateRequest(Path("own"), ["val"], CLASSES, None, eval_split="test"))


def test_image_size_sets_long_side_and_crop():
    write_voc(lambda labels: labels)
    summary = summarize_dataset(TemplateRequest(Path("own"), ["train"], CLASSES, None, image_size=96))
    assert (summary.values["scale"], summary.values["crop"]) == ((96, 96), (64, 96))
    assert summary.template_meta["size"] == (32, 48)
