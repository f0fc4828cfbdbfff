"""The commands' output policy: inputs are never replaced, and other files only with --overwrite."""

import errno
import json
import os
import shutil
from pathlib import Path

import mmengine
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlt_mm.cli import demo, export, predict
from mlt_mm.data.label_values import to_mask_values
from mlt_mm.engine.hooks.result_files import _get_unique_names

from ..helpers import (
    DEMOS,
    ON_CPU,
    TINY,
    TOOLS,
    create_exif,
    get_last_checkpoint_path,
    read_last_checkpoint,
    run_program,
    run_test,
    run_train,
    write_config,
)

CLASSIFIER = Path(__file__).parents[1] / "released/format_1.pth"


def read_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def list_names(directory):
    return sorted(str(file.relative_to(directory)) for file in read_files(directory))


@pytest.fixture(scope="module")
def segmentor(data, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("segmentor")
    job = ["--data-root", data["ade20k"], "--work-dir", work_dir, "--pretrained", "none", "--smoke-test"]
    run_train(DEMOS["ade20k"], *job)
    return get_last_checkpoint_path(work_dir / "smoke-test")


@pytest.fixture
def video_frames(data):
    """Write an ADE20K dataset whose two validation directories repeat file names. Return the mask names."""
    shutil.copytree(data["ade20k"], "data")
    for directory in ("images", "annotations"):
        for index, file in enumerate(sorted(Path("data", directory, "validation").iterdir())):
            os.renames(file, file.parent / f"video{index % 2}" / f"frame{index // 2}{file.suffix}")
    return list_names("data/annotations/validation")


@pytest.fixture
def evaluate(segmentor, video_frames):
    return lambda *flags: run_test(DEMOS["ade20k"], segmentor, "--data-root", "data", *flags)


@pytest.mark.parametrize(
    "flags",
    [
        ["--out", "data/annotations/validation"],
        ["--out", "data/annotations/training"],
        ["--show-dir", "data/images/validation/new"],
        ["--out", "directory_link"],
        ["--show-dir", "symbolic_links"],
        ["--out", "hard_links"],
    ],
)
def test_outputs_never_change_dataset(flags, evaluate):
    masks = Path("data/annotations/validation").absolute()
    Path("directory_link").symlink_to(masks)
    shutil.copytree(masks, "symbolic_links", copy_function=os.symlink)
    shutil.copytree(masks, "hard_links", copy_function=os.link)
    expected = read_files("data")
    with pytest.raises(SystemExit, match="inputs are never overwritten"):
        evaluate(*flags, "--overwrite")
    assert read_files("data") == expected


def test_evaluator_output_dir_follows_policy(data, segmentor, evaluate):
    with pytest.raises(SystemExit, match=r"video0/frame0\.jpg and .*video1/frame0\.jpg in one file"):
        evaluate("--cfg-options", "test_evaluator.output_dir=maps")
    shutil.copytree(data["ade20k"], "flat")
    job = ["--data-root", "flat", "--overwrite", "--cfg-options"]
    with pytest.raises(SystemExit, match="inputs are never overwritten"):
        run_test(DEMOS["ade20k"], segmentor, *job, "test_evaluator.output_dir=flat/annotations/validation")
    with pytest.raises(SystemExit, match="inputs are never overwritten"):
        option = "val_evaluator.output_dir=flat/annotations/validation"
        run_train(DEMOS["ade20k"], "--pretrained", "none", *job, option)


def test_image_outputs_keep_directories_and_need_overwrite(evaluate, video_frames):
    evaluate("--out", "maps", "--show-dir", "visualizations")
    assert list_names("maps") == list_names("visualizations") == video_frames
    expected = read_files("maps")

    Path("notes.txt").write_text("notes")
    Path("maps", video_frames[0]).unlink()
    Path("maps", video_frames[0]).symlink_to(Path("notes.txt").absolute())
    with pytest.raises(SystemExit, match=r"frame0\.png already exists.*--overwrite"):
        evaluate("--out", "maps")
    evaluate("--out", "maps", "--overwrite")
    assert read_files("maps") == expected
    assert Path("notes.txt").read_text() == "notes"


@pytest.mark.slow
def test_distributed_ranks_all_write_image_outputs(segmentor, video_frames, evaluate):
    evaluate("--out", "single/maps", "--show-dir", "single/visualizations")
    job = ["--data-root", "data", "--out", "distributed/maps", "--show-dir", "distributed/visualizations"]
    run_program(TOOLS / "dist_test.sh", DEMOS["ade20k"], segmentor, 2, *job, **ON_CPU)
    assert list_names("distributed") == list_names("single")
    for name in list_names("single"):
        expected, actual = (np.asarray(Image.open(Path(run, name))) for run in ("single", "distributed"))
        assert np.mean(actual == expected) > 0.99


def test_visualization_has_orientation_of_labels(evaluate):
    """The mask has the stored size, so the EXIF orientation does not apply."""
    name = "validation/video0/frame0"
    for file, options in (f"images/{name}.jpg", dict(exif=create_exif(6))), (f"annotations/{name}.png", {}):
        Image.open(Path("data", file)).crop((0, 0, 64, 40)).save(Path("data", file), **options)
    evaluate("--show-dir", "visualizations")
    assert Image.open("visualizations/video0/frame0.png").size == (2 * 64, 40)


@given(st.sets(st.from_regex(r"[aA](\.jpg|\.png|\.1){0,2}\.(jpg|png|JPG)", fullmatch=True), min_size=1))
def test_output_names_are_unique(names):
    outputs = _get_unique_names([Path(name) for name in sorted(names)])
    assert len({output.lower() for output in outputs}) == len(names)


@pytest.mark.parametrize(("ignore_index", "expected"), [(255, [0, 1, 2]), (0, [1, 2, 3]), (1, [0, 2, 3])])
def test_saved_values_skip_ignore_index(ignore_index, expected):
    assert to_mask_values(np.arange(3), ignore_index).tolist() == expected


def test_pickle_needs_overwrite_and_never_replaces_checkpoint(data):
    shutil.copy(CLASSIFIER, "model.pkl")
    job = [TINY, "model.pkl", "--data-root", data["imagenet"], "--out"]
    with pytest.raises(SystemExit, match=r"model\.pkl is an input"):
        run_test(*job, "model.pkl", "--overwrite")
    Path("old.pkl").write_text("old")
    with pytest.raises(SystemExit, match=r"old\.pkl already exists"):
        run_test(*job, "old.pkl")
    run_test(*job, "old.pkl", "--overwrite")
    assert len(mmengine.load("old.pkl")) == 5
    assert Path("model.pkl").read_bytes() == CLASSIFIER.read_bytes()


def test_export_needs_overwrite_and_never_replaces_checkpoint():
    pytest.importorskip("onnxruntime")
    shutil.copy(CLASSIFIER, "model.pth")
    Path("link.onnx").symlink_to("model.pth")
    Path("old.onnx").write_text("old")
    with pytest.raises(SystemExit, match=r"link\.onnx is an input"):
        export.main(["model.pth", "link.onnx", "--overwrite"])
    with pytest.raises(SystemExit, match=r"old\.onnx already exists"):
        export.main(["model.pth", "old.onnx"])


def test_full_disk_leaves_no_truncated_json(monkeypatch):
    def write_half(path, text):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Image.new("RGB", (40, 40)).save("image.jpg")
    job = [str(CLASSIFIER), "image.jpg", "--no-overlays", "--out", "out"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^3$"):
        patch.setattr(Path, "write_text", write_half)
        predict.main(job)
    assert list_names("out") == []
    predict.main(job)
    assert json.loads(Path("out/image.jpg.json").read_text())["width"] == 40


def test_demo_rejects_directory_with_other_files():
    Path("data/coco").mkdir(parents=True)
    with pytest.raises(SystemExit, match="files that the demo did not write"):
        demo.main(["--work-dir", "."])


def test_resume_from_earlier_checkpoint_needs_overwrite(data):
    job = [
        TINY,
        "--data-root",
        data["imagenet"],
        "--cfg-options",
        "default_hooks.checkpoint.max_keep_ckpts=-1",
    ]
    run_train(*job, "--work-dir", "run")
    expected = read_files("run")
    with pytest.raises(SystemExit, match=r"epoch_1\.pth is not the last checkpoint.*--overwrite"):
        run_train(*job, "--work-dir", "run", "--resume", "run/epoch_1.pth")
    assert read_files("run") == expected
    run_train(*job, "--work-dir", "run", "--resume", "run/epoch_1.pth", "--overwrite")
    assert Path("run/epoch_3.pth").read_bytes() != expected[Path("run/epoch_3.pth")]
    run_train(*job, "--work-dir", "run", "--resume", "run/epoch_3.pth")


def test_overwrite_deletes_previous_run_but_no_other_file(data):
    job = [TINY, "--data-root", data["imagenet"], "--work-dir", "run"]
    run_train(*job)
    shutil.copy("run/epoch_3.pth", "run/best_model.pth")
    with pytest.raises(SystemExit, match=r"epoch_3\.pth is an input"):
        run_train(*job, "--overwrite", "--pretrained", "run/epoch_3.pth")
    run_train(*job, "--overwrite", "--smoke-test")
    with pytest.raises(TypeError):  # in the first iteration
        run_train(*job, "--overwrite", "--cfg-options", "optim_wrapper.clip_grad.clip_value=1")
    assert read_last_checkpoint("run")["meta"]["epoch"] == 3
    run_train(*job, "--overwrite", "--cfg-options", "train_cfg.max_epochs=1")
    assert sorted(file.name for file in Path("run").glob("*.pth")) == ["best_model.pth", "epoch_1.pth"]


def test_config_copy_never_replaces_user_file(data):
    job = ["--data-root", data["imagenet"], "--work-dir", "exp"]
    Path("exp").mkdir()
    expected = write_config(TINY, "exp/c.py", train_cfg=dict(max_epochs=1)).read_text()
    with pytest.raises(SystemExit, match=r"exp/c\.py already exists"):
        run_train(write_config(TINY, "c.py"), *job)
    run_train(write_config(Path("exp/c.py").absolute(), "c.py"), *job, "--overwrite")
    run_train(write_config(TINY, "c.py", train_cfg=dict(max_epochs=1)), *job, "--resume")
    assert Path("exp/c.py").read_text() == expected


def test_config_copy_of_resumed_run_starts_new_run(data):
    job = [TINY, "--data-root", data["imagenet"], "--work-dir", "run", "--resume"]
    for flags in ([CLASSIFIER], []):
        run_train(*job, *flags)
        copy = mmengine.Config.fromfile("run/tiny.py")
        assert (copy.resume, copy.load_from) == (False, None)


def test_smoke_test_keeps_evaluator_outputs_in_its_directory(data):
    job = ["--data-root", data["ade20k"], "--work-dir", "run", "--pretrained", "none", "--smoke-test"]
    run_train(DEMOS["ade20k"], *job, "--cfg-options", "val_evaluator.output_dir=maps")
    assert (Path("maps").exists(), len(list_names("run/smoke-test/output_dir"))) == (False, 4)


def test_predict_never_writes_into_training_data(data, segmentor):
    directory = data["ade20k"] / "images/training/new"
    with pytest.raises(SystemExit, match="inputs are never overwritten or extended"):
        predict.main([str(segmentor), str(data["ade20k"] / "images/validation"), "--out", str(directory)])
    assert not directory.exists()


def test_config_copy_of_failed_run_needs_no_overwrite(data):
    job = ["--data-root", data["imagenet"], "--work-dir", "exp"]
    with pytest.raises(ValueError, match="planted"):
        run_train(write_config(TINY, custom_hooks=[dict(type="Fault", kind="raise", step=1)]), *job)
    assert "Fault" in Path("exp/job.py").read_text()
    run_train(write_config(TINY, train_cfg=dict(max_epochs=1)), *job)
    assert "Fault" not in Path("exp/job.py").read_text()
