"""Finds the input images and videos of a prediction run, and writes the result files for each."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..data.files import IMAGE_EXTENSIONS, list_files
from ..tasks.prediction import Failure, Prediction
from ..utils.atomic import replace_atomically
from ..utils.errors import UsageError
from ..utils.output_policy import check_directory_is_writable, check_outputs
from .video import VideoEncoder, read_video_properties
from .video_files import VIDEO_EXTENSIONS, is_video

# Appended to an image's full file name. No suffix ends with another, so two images never share an output.
_JSON_SUFFIX = ".json"
_OVERLAY_SUFFIX = ".overlay.jpg"
_LABELS_SUFFIX = ".labels.png"
_ATTENTION_SUFFIX = ".attention.jpg"
_SUFFIXES = (_JSON_SUFFIX, _OVERLAY_SUFFIX, _LABELS_SUFFIX, _ATTENTION_SUFFIX)
_JSON_LINES_SUFFIX = ".jsonl"
_VIDEO_OVERLAY_SUFFIX = ".overlay.mp4"
_VIDEO_SUFFIXES = (_JSON_LINES_SUFFIX, _VIDEO_OVERLAY_SUFFIX)
_MAX_JPEG_SIDE = 65_500
_OUTPUT_ENDINGS = (
    *(extension + suffix for extension in IMAGE_EXTENSIONS for suffix in _SUFFIXES),
    *(extension + _VIDEO_OVERLAY_SUFFIX for extension in VIDEO_EXTENSIONS),
)


@dataclass(frozen=True)
class InputFiles:
    """Each file's path by its name, which is relative to the common directory of the inputs."""

    images: dict[str, str]
    videos: dict[str, str]
    skipped_videos: list[str]  # in the input directories; one video can take longer than all their images


def find_input_files(inputs: Sequence[Path]) -> InputFiles:
    directories, files, directory_videos = [], [], []
    for path in inputs:
        if path.is_dir():
            directory = path.resolve()
            names = list_files(path, (*IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS))
            names = [name for name in names if not name.lower().endswith(_OUTPUT_ENDINGS)]
            video_names = [name for name in names if name.lower().endswith(VIDEO_EXTENSIONS)]
            if len(names) == len(video_names):
                advice = f"Pass a file directly if its extension is not one of {' '.join(IMAGE_EXTENSIONS)}."
                advice = f"Pass each video as a file, such as {path / names[0]}." if names else advice
                raise UsageError(f"There are no images in {path} or its subdirectories. {advice}")
            files += [
                (directory / name, path / name) for name in names if name.lower().endswith(IMAGE_EXTENSIONS)
            ]
            directory_videos += [(directory / name, path / name) for name in video_names]
        elif path.is_file():
            directory = path.parent.resolve()
            files.append((directory / path.name, path))
        else:
            kind = "video file" if is_video(path) else "image or directory"
            raise UsageError(f"There is no {kind} at {path}. Check the path.")
        directories.append(directory)
    root = os.path.commonpath(directories)
    paths = {str(resolved_path.relative_to(root)): str(path) for resolved_path, path in files}
    videos = {name: path for name, path in paths.items() if is_video(path)}
    return InputFiles(
        {name: path for name, path in paths.items() if name not in videos},
        videos,
        [
            str(path)
            for resolved_path, path in dict(directory_videos).items()
            if str(resolved_path.relative_to(root)) not in videos
        ],
    )


@dataclass(frozen=True)
class ResultWriter:
    output_directory: Path
    overwrite: bool
    has_overlays: bool
    min_score: float

    def check_output_paths(self, files: InputFiles, other_inputs: Iterable[str]) -> None:
        """Raise if the outputs for `files` would overwrite protected files."""
        check_directory_is_writable(self.output_directory)
        if not self.overwrite and any(self.output_directory.glob("*")):
            raise UsageError(
                f"{self.output_directory} is not empty. Give another --out, or pass --overwrite."
            )
        outputs = (
            self.output_directory / f"{name}{suffix}"
            for names, suffixes in ((files.images, _SUFFIXES), (files.videos, _VIDEO_SUFFIXES))
            for name in names
            for suffix in suffixes
        )
        inputs = [*files.images.values(), *files.videos.values(), *other_inputs]
        check_outputs(outputs if self.overwrite else (), inputs, self.overwrite)

    def write(self, name: str, result: Prediction | Failure) -> Failure | None:
        """Write the files for `result`, and return any failure. The JSON is last, so it marks completion."""
        stem = self.output_directory / name
        try:
            for suffix in _SUFFIXES if self.overwrite else ():  # remove the stale outputs of an earlier run
                Path(f"{stem}{suffix}").unlink(missing_ok=True)
            record = result.to_json()
            for key, suffix, image in self._render_images(result):
                if suffix != _LABELS_SUFFIX:
                    image.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
                with _create_atomically(Path(f"{stem}{suffix}")) as temporary:
                    image.save(temporary, "PNG" if suffix == _LABELS_SUFFIX else "JPEG", quality=90)
                record[key] = stem.name + suffix
            with _create_atomically(Path(f"{stem}{_JSON_SUFFIX}")) as temporary:
                temporary.write_text(f"{json.dumps(record, allow_nan=False)}\n")
        except Exception as error:  # one image's error must not stop the others
            if isinstance(result, Prediction):
                return Failure(result.source, error)
        return result if isinstance(result, Failure) else None

    def write_video(self, name: str, source: str, results: Iterable[Prediction | Failure]) -> Failure | None:
        """Write the frames in `results` up to the first failure, and return any failure.

        The JSON Lines file appears last, so it marks completion. A failure is its last line.
        """
        records_path, overlay_path = (self.output_directory / f"{name}{suffix}" for suffix in _VIDEO_SUFFIXES)
        failure, encoder = None, None
        try:
            for path in (records_path, overlay_path) if self.overwrite else ():
                path.unlink(missing_ok=True)
            with (
                _create_atomically(records_path) as temporary,
                temporary.open("w") as file,
                ExitStack() as stack,
            ):
                for result in results:
                    file.write(f"{json.dumps(result.to_json(), allow_nan=False)}\n")
                    if isinstance(result, Failure):
                        failure = result
                        break
                    if self.has_overlays:
                        encoder = encoder or stack.enter_context(_create_video(overlay_path, source))
                        encoder.write(result.draw(self.min_score))
        except Exception as error:  # one video's error must not stop the other inputs
            return Failure(source, error)
        return failure

    def _render_images(self, result: Prediction | Failure) -> list[tuple[str, str, Image.Image]]:
        """Return the JSON key, the file suffix and the content of each image file for `result`."""
        if isinstance(result, Failure):
            return []
        images = []
        if (label_map := result.label_map()) is not None:
            images.append(("label_map", _LABELS_SUFFIX, label_map))
        if self.has_overlays:
            images.append(("overlay", _OVERLAY_SUFFIX, result.draw(self.min_score)))
        if result.attention:
            images.append(("attention_picture", _ATTENTION_SUFFIX, result.attention.draw()))
        return images


@contextmanager
def _create_video(target: Path, source: str) -> Iterator[VideoEncoder]:
    """Yield an encoder for `target`, with the size and the frame rate of the video `source`."""
    properties = read_video_properties(source)
    with (
        _create_atomically(target) as temporary,
        closing(VideoEncoder(temporary, properties, source)) as encoder,
    ):
        yield encoder
        encoder.finish()


@contextmanager
def _create_atomically(target: Path) -> Iterator[Path]:
    with replace_atomically(target, fsync=False) as temporary:
        yield temporary
        # On a case-insensitive file system A.jpg and a.jpg share an output. Only the first may create it.
        target.touch(exist_ok=False)
