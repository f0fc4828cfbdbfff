"""mmseg's confusion_matrix.py, under the run command."""

import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

from mlt_mm.apis import saved_label_maps

from ..helpers import run_test
from ..released.runs import save_image
from .conftest import write_released_config

pytestmark = pytest.mark.every_stack

NAMES = ("first/b", "second/a")  # the file names alone sort in the other order


@pytest.fixture
def plot_matrix(run_script, monkeypatch):
    """A function that runs the script on job.py and out/, and returns its pixel counts and its axes."""
    monkeypatch.setattr("mlt_mm.compat.confusion_script._MAX_FIGURE_PIXELS", 400)
    compute_matrix, results = saved_label_maps.compute_saved_confusion_matrix, []

    def record_matrix(*args):
        results.append(compute_matrix(*args))
        return results[-1]

    def run_confusion_script():
        run_script("mmseg", "confusion_matrix", "job.py", "out", "plot")
        return results[-1][0], pyplot.gcf().axes[0]

    monkeypatch.setattr(saved_label_maps, "compute_saved_confusion_matrix", record_matrix)
    yield run_confusion_script
    pyplot.close("all")


def write_job(class_count, reduce_zero_label=False, is_flat=False):
    """Write a dataset, its config and random predictions. Return the expected matrix."""
    generator, expected = np.random.default_rng(0), np.zeros((class_count, class_count), np.int64)
    for name in NAMES:
        labels, predicted = generator.integers(0, class_count, (2, 24, 32), np.uint8)
        np.add.at(expected, (labels[1:], predicted[1:]), 1)
        mask = labels + reduce_zero_label
        mask[0] = 0 if reduce_zero_label else 255
        save_image(f"images/{name}.jpg", np.zeros((24, 32, 3), np.uint8))
        save_image(f"masks/{name}.png", mask)
        save_image(f"out/{Path(name).name if is_flat else name}.png", predicted + reduce_zero_label)
    dataset = dict(
        type="BaseSegDataset",
        data_prefix=dict(img_path="images", seg_map_path="masks"),
        metainfo=dict(classes=[f"class{label}" for label in range(class_count)]),
        reduce_zero_label=reduce_zero_label,
        pipeline=[dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs")],
    )
    Path("job.py").write_text(f"test_dataloader = dict(dataset={dataset})")
    return expected


@pytest.mark.parametrize(
    ("class_count", "reduce_zero_label", "is_flat"), [(17, False, True), (3, True, False)]
)
def test_plot_shows_pixel_counts(class_count, reduce_zero_label, is_flat, plot_matrix):
    expected = write_job(class_count, reduce_zero_label, is_flat)
    matrix, axes = plot_matrix()
    np.testing.assert_array_equal(matrix, expected)
    percentages = 100 * expected / expected.sum(1, keepdims=True)
    np.testing.assert_allclose(axes.images[0].get_array(), percentages)
    assert axes.get_xticklabels()[-1].get_text() == f"class{class_count - 1}"
    with Image.open("plot/confusion_matrix.png") as image:
        assert image.width == pytest.approx(400, abs=1)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (None, "does not exist"),
        (np.full((24, 32), 26, np.uint8), "contains 26, which is not the mask value of any of the 3 classes"),
        (np.zeros((8, 8), np.uint8), "is 8×8, but its mask is 32×24"),
    ],
)
def test_invalid_label_map_is_rejected(pixels, message, plot_matrix):
    write_job(3)
    Path("out/second/a.png").unlink()
    if pixels is not None:
        save_image("out/second/a.png", pixels)
    with pytest.raises(SystemExit, match=f"out/second/a.png {message}.*--out DIR"):
        plot_matrix()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["semantic_segmentation", "amp"])
def test_matrix_of_saved_label_maps_equals_report(name, plot_matrix):
    checkpoint = write_released_config(name)
    run_test("job.py", checkpoint, "--work-dir", "test", "--out", "out")
    (report,) = Path("test").rglob("report.json")
    entries = json.loads(report.read_text())["evaluation"]["confusion_matrix"]["entries"]
    matrix, _ = plot_matrix()
    assert [[*index, matrix[index]] for index in zip(*matrix.nonzero(), strict=True)] == sorted(entries)
