import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mlt_mm.predict import Predictor

from ..export.examples import list_code_blocks, read_deploy_section
from ..helpers import TOOLS, create_exif, get_last_checkpoint_path, run_program
from ..predict.common import TINY_CLASSIFIER, generate_noise_image, read_result_json, run_predict


def save_image(path, seed=0, mode="RGB", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generate_noise_image(40, 56, seed)).convert(mode).save(path, **options)


def list_output_files(directory="predictions"):
    return sorted(str(file.relative_to(directory)) for file in Path(directory).rglob("*.*"))


def test_predict_isolates_corrupt_images(capsys):
    valid_images = {
        "a/x.jpg": {},
        "a/x.png": dict(mode="LA"),
        "a/deep/x.JPG": dict(mode="CMYK"),
        "a/[b] é\udcff %s.jpeg": dict(exif=create_exif(6)),
        "b/x.jpg": dict(mode="L"),
        "no extension": dict(format="PNG"),
    }
    for seed, (name, options) in enumerate(valid_images.items()):
        save_image(name, seed, **options)
    corrupt_images = {
        "a/cut.jpg": Path("a/x.jpg").read_bytes()[:-300],
        "a/empty.png": b"",
        "b/text.jpg": b"<html>",
    }
    for name, content in {**corrupt_images, "a/._x.jpg": b"\0", "a/notes.txt": b"none"}.items():
        Path(name).write_bytes(content)

    with pytest.raises(SystemExit, match=r"^3$"):
        run_predict(TINY_CLASSIFIER, "a", "b", "no extension", "b/../a/x.png")

    out, err = capsys.readouterr()
    assert "Results for 6 of 9 images are in predictions" in out
    assert "100%" in err
    for name in corrupt_images:
        assert f"error: {read_result_json(f'predictions/{name}')['error']}" in err
        assert f"error: {name} " in err
    assert len(list_output_files()) == 2 * len(valid_images) + len(corrupt_images)
    predictor = Predictor(TINY_CLASSIFIER)
    for name in valid_images:
        actual, expected = read_result_json(f"predictions/{name}"), predictor(name)
        assert Path(actual["image"]).samefile(name)
        assert actual["width"] == (40 if "é" in name else 56)
        assert actual["top"][0]["score"] == pytest.approx(expected.scores.max(), abs=1e-3)
        assert Image.open(Path("predictions", name).with_name(actual["overlay"])).size == expected.draw().size


def test_overwrite_preserves_inputs_and_removes_stale_outputs():
    save_image("photos/a.jpg")
    save_image("photos/b.jpg")
    original = Path("photos/a.jpg").read_bytes()
    arguments = [TINY_CLASSIFIER, "photos", "--out", "photos"]
    with pytest.raises(SystemExit, match=r"photos is not empty.*--overwrite"):
        run_predict(*arguments)
    run_predict(*arguments, "--overwrite", "--attention", 5, 5)
    assert len(list_output_files("photos")) == 8
    with pytest.raises(SystemExit, match=r"a\.jpg\.overlay\.jpg is an input"):
        run_predict(*arguments[:2], "photos/a.jpg.overlay.jpg", *arguments[2:], "--overwrite")

    Path("photos/b.jpg").write_text("damaged since")
    with pytest.raises(SystemExit, match=r"^3$"):
        run_predict(*arguments, "--overwrite", "--no-overlays")
    assert list_output_files("photos") == ["a.jpg", "a.jpg.json", "b.jpg", "b.jpg.json"]
    assert set(read_result_json("photos/b.jpg")) == {"image", "error"}
    assert Path("photos/a.jpg").read_bytes() == original


def test_write_error_fails_one_image(capsys):
    for name in ("a" * 250 + ".jpg", "b.jpg"):
        save_image(f"photos/{name}")
    with pytest.raises(SystemExit, match=r"^3$"):
        run_predict(TINY_CLASSIFIER, "photos")
    assert "File name too long" in capsys.readouterr().err
    assert list_output_files() == ["b.jpg.json", "b.jpg.overlay.jpg"]


def test_progress_is_one_line_without_terminal(capsys):
    for seed in range(3):
        save_image(f"photos/{seed}.jpg", seed)
    run_predict(TINY_CLASSIFIER, "photos")
    path_line, progress_line = capsys.readouterr().err.splitlines()
    assert path_line.startswith("MLT backend: torch")
    assert "100%" in progress_line


def test_interrupted_run_keeps_finished_results(monkeypatch):
    for seed in range(6):
        save_image(f"photos/{seed}.jpg", seed)
    forward = Predictor._forward

    def raise_at_fifth_image(self, batch, point):
        if batch[0].source.endswith("4.jpg"):
            raise KeyboardInterrupt
        return forward(self, batch, point)

    monkeypatch.setattr(Predictor, "_forward", raise_at_fifth_image)
    with pytest.raises(KeyboardInterrupt):
        run_predict(TINY_CLASSIFIER, "photos", "--batch-size", 1)
    assert [read_result_json(f"predictions/{seed}.jpg")["image"] for seed in range(3)] == [
        f"photos/{seed}.jpg" for seed in range(3)
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent"], "no image or directory at absent"),
        (["empty"], "no images in empty"),
        (["a.jpg", "--out", "a.jpg"], "a.jpg cannot be written to"),
        (["a.jpg", "--batch-size", 0], "at least 1"),
    ],
)
def test_predict_rejects_invalid_arguments(args, message):
    save_image("a.jpg")
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=message):
        run_predict(TINY_CLASSIFIER, *args)


@pytest.mark.slow
def test_script_needs_only_checkpoint_toolbox():
    save_image("a.jpg")
    program = "import runpy, sys; sys.modules.update(mmdet=None, mmseg=None, pycocotools=None);"
    program += f"sys.path[0] = {str(TOOLS)!r};"
    program += f"runpy.run_path({str(TOOLS / 'predict.py')!r}, run_name='__main__')"
    run_program(sys.executable, "-c", program, TINY_CLASSIFIER, "a.jpg")
    assert sum(entry["score"] for entry in read_result_json("predictions/a.jpg")["top"]) == pytest.approx(1)


def test_documented_examples_run(data, trained):
    for file, name in dict(classifier="imagenet", detector="coco", segmentor="cityscapes").items():
        Path(f"{file}.pth").symlink_to(get_last_checkpoint_path(trained(name)))
    Path("photos").mkdir()
    shutil.copy(min((data["coco"] / "val2017").iterdir()), "photos/street.jpg")
    Path("photos/broken.jpg").touch()
    section = read_deploy_section("Prediction")
    blocks = {language: list_code_blocks("Prediction", language) for language in ("bash", "python")}

    variables = {}
    exec("".join(blocks["python"]), variables)
    Path("photos/broken.jpg").unlink()
    for line in "".join(blocks["bash"]).splitlines():
        run_predict(*shlex.split(line.removeprefix("python tools/predict.py"), comments=True))

    detection_record = read_result_json("predictions/street.jpg")
    assert (
        [detection["box"] for detection in detection_record["detections"]]
        == variables["detections"].boxes.tolist()
        != []
    )
    attention_record = read_result_json("attention/street.jpg")
    np.testing.assert_array_equal(
        Image.open(f"attention/{attention_record['label_map']}"), variables["label_map"]
    )
    assert sum(
        np.sum(level["weights"]) for level in attention_record["attention"]["stages"][0]
    ) == pytest.approx(1, abs=1e-5)
    keys = {
        *detection_record,
        *attention_record,
        *detection_record["detections"][0],
        *attention_record["classes"][0],
        *attention_record["attention"],
    }
    assert [key for key in keys if f"`{key}`" not in section] == []
