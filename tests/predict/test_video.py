import json
import shutil
import struct
import weakref
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from mlt_mm.predict import Failure, Predictor, predictor, video
from mlt_mm.utils.errors import UsageError

from .common import RELEASED_CHECKPOINTS, TINY_CLASSIFIER, generate_noise_image, run_predict

SEGMENTOR = RELEASED_CHECKPOINTS["semantic_segmentation"]


def write_video(path, frame_count=6, size=(64, 48), frame_rate=12.5):
    codec = "mp4v" if path.lower().endswith(".mp4") else "MJPG"
    writer = cv2.VideoWriter(path, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), frame_rate, size)
    for index in range(frame_count):
        writer.write(cv2.resize(generate_noise_image(3, 4, index), size))
    writer.release()
    return Path(path)


def read_video(path):
    capture = cv2.VideoCapture(path)
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return np.array(frames), capture.get(cv2.CAP_PROP_FPS)


def read_records(name):
    return [json.loads(line) for line in Path(f"predictions/{name}.jsonl").read_text().splitlines()]


def list_outputs(directory="predictions"):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.slow
@pytest.mark.every_stack
@pytest.mark.parametrize("tile_size", [None, 32])
def test_video_matches_prediction_of_its_frames(tile_size, capsys):
    write_video("clip.mp4", 3, frame_rate=30000 / 1001)
    run_predict(SEGMENTOR, "clip.mp4", *(["--tile-size", tile_size] if tile_size else []))

    assert "Results for 1 of 1 video are in predictions" in capsys.readouterr().out
    assert list_outputs() == ["clip.mp4.jsonl", "clip.mp4.overlay.mp4"]
    overlays, frame_rate = read_video("predictions/clip.mp4.overlay.mp4")
    assert frame_rate == pytest.approx(29.97, abs=1e-3)
    segmentor = Predictor(SEGMENTOR, tile_size=tile_size)
    frames = zip(read_video("clip.mp4")[0], overlays, read_records("clip.mp4"), strict=True)
    for index, (frame, overlay, record) in enumerate(frames):
        expected = segmentor(frame, channels="bgr")
        assert (record["image"], record["frame"]) == ("clip.mp4", index)
        assert record["timestamp"] == pytest.approx(index / 29.97, abs=1e-4)
        labels = sum(coco_masks.decode(entry.pop("mask")) * entry["label"] for entry in record["classes"])
        np.testing.assert_array_equal(labels, expected.labels)
        assert record["classes"] == expected.to_json()["classes"]
        drawn = np.asarray(expected.draw())[..., ::-1].astype(int)
        assert np.abs(overlay - drawn).mean() < np.abs(frame - drawn).mean() / 2
    assert index == 2


@pytest.mark.every_stack
def test_rotation_metadata_is_applied():
    content = write_video("stored.mp4").read_bytes()
    start = content.index(b"tkhd") + 44
    clockwise = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    Path("phone.mp4").write_bytes(content[:start] + clockwise + content[start + 20 :])
    first = next(Predictor(TINY_CLASSIFIER).predict("phone.mp4"))
    np.testing.assert_array_equal(first.image, np.rot90(read_video("stored.mp4")[0][0], -1)[..., ::-1])
    run_predict(TINY_CLASSIFIER, "phone.mp4")
    assert read_video("predictions/phone.mp4.overlay.mp4")[0].shape == (6, 64, 48, 3)


def test_odd_sides_are_padded_and_high_frame_rate_is_preserved():
    # OpenCV cannot write odd sides, so this changes the sizes in the JPEG and AVI headers.
    content = write_video("even.avi", frame_rate=119.881).read_bytes()
    for layout, even, odd in ((">HH", (48, 64), (47, 63)), ("<II", (64, 48), (63, 47))):
        content = content.replace(struct.pack(layout, *even), struct.pack(layout, *odd))
    Path("odd.avi").write_bytes(content)
    run_predict(TINY_CLASSIFIER, "odd.avi")
    assert {(record["width"], record["height"]) for record in read_records("odd.avi")} == {(63, 47)}
    overlays, frame_rate = read_video("predictions/odd.avi.overlay.mp4")
    assert (overlays.shape, frame_rate) == ((6, 48, 64, 3), pytest.approx(119.88, abs=0.01))


@pytest.mark.slow
def test_damaged_videos_fail_alone_and_keep_decoded_frames(capsys):
    for extension in ("avi", "mkv", "mp4"):
        content = write_video(f"intact.{extension}", 30).read_bytes()
        Path(f"cut.{extension}").write_bytes(content[: len(content) * 2 // 3])
    Path("empty.mp4").touch()
    Path("playlist.mp4").write_text("ffconcat version 1.0\nfile intact.mp4\n")
    with pytest.raises(SystemExit, match=r"^3$"):
        run_predict(TINY_CLASSIFIER, *sorted(Path().glob("*.*")))

    out, err = capsys.readouterr()
    assert "Results for 3 of 8 videos" in out
    for name in ("cut.avi", "cut.mkv"):
        *frames, failure = read_records(name)
        assert 10 < len(frames) == len(read_video(f"predictions/{name}.overlay.mp4")[0]) < 30
        assert f"{name} is truncated by" in failure["error"]
        assert f"error: {failure['error']}" in err
    for name, cause in {
        "cut.mp4": "truncated",
        "empty.mp4": "not an MP4",
        "playlist.mp4": "not an MP4",
    }.items():
        (failure,) = read_records(name)
        assert failure["error"].startswith(f"{name} is {cause}")
        assert not Path(f"predictions/{name}.overlay.mp4").exists()


def test_corrupt_and_missing_frames_are_reported():
    content = write_video("clip.avi", 30).read_bytes()
    start, end = len(content) // 2, len(content) * 3 // 4
    Path("corrupt.avi").write_bytes(content[:start] + bytes(end - start) + content[end:])
    with pytest.raises(UsageError, match=r"corrupt\.avi is corrupt: decoding stopped after \d+ frames"):
        list(video.read_frames("corrupt.avi"))

    start = content.index(b"strh") + 40  # the stream's length
    Path("short.avi").write_bytes(content[:start] + struct.pack("<I", 60) + content[start + 4 :])
    with pytest.warns(UserWarning, match="30 decodable frames, but its header implies 60"):
        list(video.read_frames("short.avi"))


def test_videos_among_images_and_output_policy(capsys):
    Path("media").mkdir()
    Image.fromarray(generate_noise_image(8, 8)).save("media/a.png")
    original = write_video("media/b.MP4").read_bytes()
    shutil.copy("media/b.MP4", "media/c.mp4")
    arguments = [TINY_CLASSIFIER, "media", "media/b.MP4", "--out", "media", "--overwrite"]
    inputs, records = ["a.png", "b.MP4", "c.mp4"], ["a.png.json", "b.MP4.jsonl"]

    run_predict(*arguments)
    assert list_outputs("media") == sorted([*inputs, *records, "a.png.overlay.jpg", "b.MP4.overlay.mp4"])
    with pytest.raises(SystemExit, match=r"b\.MP4\.overlay\.mp4 is an input"):
        run_predict(TINY_CLASSIFIER, "media/b.MP4.overlay.mp4", *arguments[1:])
    capsys.readouterr()
    run_predict(*arguments, "--no-overlays")
    assert capsys.readouterr().out.splitlines() == [
        "Results for 1 of 1 image and 1 of 1 video are in media",
        "Skipped 1 video in the input directories. Pass each video as a file, such as media/c.mp4.",
    ]
    assert list_outputs("media") == sorted([*inputs, *records])
    assert Path("media/b.MP4").read_bytes() == original

    Path("media/a.png").unlink()
    with pytest.raises(SystemExit, match=r"no images in media.*such as media/b\.MP4"):
        run_predict(TINY_CLASSIFIER, "media")


def test_names_are_not_interpreted_by_ffmpeg():
    name = "concat:a %d [b] é\udcff.mp4"
    write_video("clip.mp4").rename(name)
    run_predict(TINY_CLASSIFIER, name)
    assert [record["frame"] for record in read_records(name)] == list(range(6))
    classifier = Predictor(TINY_CLASSIFIER)
    (failure,) = classifier.predict(f"file:{write_video('clip.mp4')}")
    assert isinstance(failure, Failure)
    assert "only local files" in failure.message
    with pytest.raises(UsageError, match="is a video"):
        classifier("clip.mp4")


@pytest.mark.slow
def test_video_is_streamed_and_interruption_leaves_no_output(monkeypatch):
    write_video("clip.mp4", 80)
    frames, live_counts = [], []

    def read_until_interrupted(path):
        for frame in video.read_frames(path):
            frames.append(weakref.ref(frame.pixels))
            live_counts.append(sum(pixels() is not None for pixels in frames))
            if frame.position.index == 70:
                assert [name.endswith("partial") for name in list_outputs()] == [True, True]
                raise KeyboardInterrupt
            yield frame

    monkeypatch.setattr(predictor, "read_frames", read_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_predict(TINY_CLASSIFIER, "clip.mp4", "--batch-size", 4)
    assert max(live_counts) < 20
    assert list_outputs() == []


def test_incomplete_output_is_an_error(monkeypatch, capsys):
    write_video("clip.mp4")
    monkeypatch.setattr(cv2, "copyMakeBorder", lambda pixels, *_: pixels[:2])  # OpenCV drops such a frame
    with pytest.raises(SystemExit, match=r"^3$"):
        run_predict(TINY_CLASSIFIER, "clip.mp4")
    assert "clip.mp4 cannot be written: the output is incomplete" in capsys.readouterr().err
    assert list_outputs() == []
