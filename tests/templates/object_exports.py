"""Writing the same objects in each format and layout that the detection templates read."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("cat", "no", "écolier")  # sorted. In YAML 1.1, `no` is a boolean.
HEIGHT, WIDTH = 40, 64
_COLORS = np.array([(0, 0, 0), (128, 128, 128), (250, 50, 83), (0, 128, 0)], np.uint8)


def create_objects(split):
    """Map each image's stem to its objects, each (label, x, y, width, height). The last image has none."""
    offset = ("train", "val", "test").index(split)
    objects = {
        f"{split} é{index}": [
            (index % 3, 2 * index + offset, 0, 20, 10),
            ((index + 1) % 3, 44, 20 + index, 20, 12),
        ]
        for index in range(3)
    }
    return objects | {f"{split} empty": []}


def write_file(path, text):
    Path("own", path).parent.mkdir(parents=True, exist_ok=True)
    Path("own", path).write_text(text, "utf-8")


def write_image(path, pixels=None, **options):
    """Write `pixels`, or else noise that depends on the file's stem."""
    if pixels is None:
        pixels = np.random.default_rng(list(Path(path).stem.encode())).integers(
            0, 255, (HEIGHT, WIDTH, 3), np.uint8
        )
    Path("own", path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(Path("own", path), **options)


def draw_objects(objects, values, dtype=np.uint8):
    mask = np.zeros((HEIGHT, WIDTH), dtype)
    for (_, x, y, width, height), value in zip(objects, values, strict=False):
        mask[y : y + height, x : x + width] = value
    return mask


def format_yolo(objects, as_polygons):
    rows = [
        [
            label,
            *np.divide(
                _list_corners(x, y, w, h) if as_polygons else [x + w / 2, y + h / 2, w, h],
                [WIDTH, HEIGHT] * (4 if as_polygons else 2),
            ),
        ]
        for label, x, y, w, h in objects
    ]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def format_xml(objects, size=(WIDTH, HEIGHT), extra=""):
    elements = (
        f"<object><name>{CLASSES[label]}</name>{extra}<bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>\n"
        for label, x, y, width, height in objects
    )
    header = f"<filename>old.jpg</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{header}\n{''.join(elements)}</annotation>"


def _list_corners(x, y, width, height):
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def _write_ultralytics(samples):
    for split, stem, objects in samples:
        write_image(f"images/{split}/{stem}.JPG")
        if objects:
            text = format_yolo(objects, True).replace("\n", "\r\n")
            write_file(f"labels/{split}/{stem}.TXT", f"\ufeff{text}")
    entries = "".join(f"{split}: images/{split}\n" for split in {sample[0] for sample in samples})
    names = "".join(f"  {index}: {CLASSES[index]}\n" for index in (2, 0, 1))
    write_file("own.yaml", f"\ufeffpath: ../datasets/own\n{entries}names:\n{names}")
    write_file("__MACOSX/._own.yaml", "names: x")


def _write_roboflow_yolo(samples):
    entries = set()
    for split, stem, objects in samples:
        directory = split.replace("val", "valid")
        write_image(f"{directory}/images/{stem}.jpg")
        write_file(f"{directory}/labels/{stem}.txt", format_yolo(objects, False))
        entries.add(f"{split}: ../{directory}/images\n")
    write_file("data.yaml", f"{''.join(entries)}nc: 3\nnames: {list(CLASSES)}\nroboflow:\n  version: 1\n")


def _write_cvat_yolo(samples):
    lines = {}
    for split, stem, objects in samples:
        subset = split.replace("val", "validation").title()
        write_image(f"images/{subset}/{stem}.png")
        write_file(f"labels/{subset}/{stem}.txt", format_yolo(objects, True))
        lines.setdefault(subset, []).append(f"data/images/{subset}/{stem}.png")
    for subset, paths in lines.items():
        write_file(f"{subset}.txt", "\n".join(paths))
    entries = "".join(f"{subset}: {subset}.txt\n" for subset in lines)
    write_file("data.yaml", f"{entries}names: {dict(enumerate(CLASSES))}\npath: .\n")


def _write_darknet(samples):
    lines = {}
    for split, stem, objects in samples:
        subset = split.replace("val", "valid")
        write_image(f"obj_{subset}_data/{stem}.jpg")
        write_file(f"obj_{subset}_data/{stem}.txt", format_yolo(objects, False))
        lines.setdefault(subset, []).append(f"data/obj_{subset}_data/{stem}.jpg")
    for subset, paths in lines.items():
        write_file(f"{subset}.txt", "\n".join(paths))
    entries = "".join(f"{subset} = data/{subset}.txt\n" for subset in lines)
    write_file("obj.data", f"classes = 3\n{entries}names = data/obj.names\nbackup = backup/\n")
    write_file("obj.names", "\n".join(CLASSES))


def _write_label_studio_yolo(samples):
    for split, stem, objects in samples:
        write_image(f"{split}/images/{stem}.jpg")
        write_file(f"{split}/labels/{stem}.txt", format_yolo(objects, True))
        write_file(f"{split}/classes.txt", "\n".join(CLASSES))
        categories = [dict(id=id, name=name) for id, name in enumerate(CLASSES)]
        write_file(f"{split}/notes.json", json.dumps(dict(categories=categories)))


def _write_labelimg_yolo(samples):
    for split, stem, objects in samples:
        names = CLASSES if split == "train" else CLASSES[::-1]  # each session has its own order
        relabeled_objects = [(names.index(CLASSES[label]), *box) for label, *box in objects]
        write_image(f"{split}/{stem}.jpg")
        write_file(f"{split}/{stem}.txt", format_yolo(relabeled_objects, False))
        write_file(f"{split}/classes.txt", "\n".join(names))
    write_image("train/not labeled yet.jpg")


def _write_image_sets(samples, directory):
    for name in {sample[0] for sample in samples}:
        write_file(
            f"{directory}/{name}.txt", "".join(f"{stem}\n" for split, stem, _ in samples if split == name)
        )


def _write_devkit(samples):
    base = "VOCdevkit/VOC2012"
    for _, stem, objects in samples:
        write_image(f"{base}/JPEGImages/{stem}.jpg")
        write_file(f"{base}/Annotations/{stem}.xml", format_xml(objects))
        mask = draw_objects(objects, [1, 2])
        mask[-1] = 255
        write_image(f"{base}/SegmentationObject/{stem}.png", mask)
        write_image(f"{base}/SegmentationClass/{stem}.png", draw_objects(objects, [7, 8]))
    for task in ("Main", "Segmentation"):
        _write_image_sets(samples, f"{base}/ImageSets/{task}")
    write_file(f"{base}/ImageSets/Main/cat_train.txt", "x -1")
    write_file(f"{base}/ImageSets/Main/trainval.txt", "x")


def _write_flat_voc(samples):
    for split, stem, objects in samples:
        write_image(f"{split}/{stem}.jpg")
        write_file(f"{split}/{stem}.XML", format_xml(objects, size=(0, 0)))
    write_image("train/not labeled yet.jpg")


def _write_cvat_masks(samples):
    for _, stem, objects in samples:
        write_image(f"JPEGImages/{stem}.jpg")
        if objects:
            write_image(f"SegmentationObject/{stem}.png", _COLORS[draw_objects(objects, [1, 2])])
            labels = [label + 1 for label, *_ in objects]
            write_image(f"SegmentationClass/{stem}.png", _COLORS[draw_objects(objects, labels)])
    _write_image_sets(samples, "ImageSets/Segmentation")
    pairs = zip(["background", *CLASSES], _COLORS, strict=True)
    lines = (f"{name}:{red},{green},{blue}::\n" for name, (red, green, blue) in pairs)
    write_file("labelmap.txt", f"# label:color_rgb:parts:actions\n{''.join(lines)}")


def _write_instance_ids(samples):
    for split, stem, objects in samples:
        write_image(f"images/{split}/{stem}.png")
        mask = draw_objects(objects, [1000 * (label + 1) for label, *_ in objects], np.uint16)
        mask[-1] = 7
        write_image(f"instances/{split}/{stem}_instanceIds.png", mask)
    write_file("classes.txt", "\n".join(["background", *CLASSES]))


def _write_fiftyone(samples):
    contents = {}
    for image_id, (split, stem, objects) in enumerate(samples):
        directory = split.replace("val", "validation")
        write_image(f"{directory}/data/{stem}.jpg")
        content = contents.setdefault(directory, dict(images=[], annotations=[]))
        content["images"].append(dict(id=image_id, file_name=f"{stem}.jpg", height=HEIGHT, width=WIDTH))
        content["annotations"] += [
            dict(image_id=image_id, category_id=label, bbox=box, segmentation=[_list_corners(*box)])
            for label, *box in objects
        ]
    categories = [dict(id=id, name=name, supercategory=None) for id, name in enumerate(CLASSES)]
    for directory, content in contents.items():
        write_file(f"{directory}/labels.json", json.dumps(content | dict(categories=categories)))
    write_file("info.json", "{}")


WRITERS = {
    "Ultralytics": _write_ultralytics,
    "Roboflow YOLO": _write_roboflow_yolo,
    "CVAT YOLO": _write_cvat_yolo,
    "Darknet": _write_darknet,
    "Label Studio YOLO": _write_label_studio_yolo,
    "LabelImg YOLO": _write_labelimg_yolo,
    "VOC devkit": _write_devkit,
    "flat VOC": _write_flat_voc,
    "CVAT masks": _write_cvat_masks,
    "instance ids": _write_instance_ids,
    "FiftyOne": _write_fiftyone,
}
BOX_ONLY_LAYOUTS = ("Roboflow YOLO", "Darknet", "LabelImg YOLO", "flat VOC")


def write_export(layout, splits=("train", "val", "test")):
    WRITERS[layout]([(split, *item) for split in splits for item in create_objects(split).items()])
    return Path("own")
