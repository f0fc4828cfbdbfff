"""The options of train, test and check_data. Each field is the command-line flag of the same name."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config

from ..config.overrides.parsing import flatten_options
from ..utils.choices import ARCH_NAMES, BACKENDS, EXIF_CHOICES, LAUNCHERS, SPLITS
from ..utils.conflicts import find_test_conflict, get_label_map_directory
from ..utils.errors import UsageError

IMAGE_SIZE_RANGE = (32, 16_384)  # pixels; the minimum is the stride of the backbone

StrPath: TypeAlias = str | os.PathLike[str]
ConfigSource: TypeAlias = StrPath | Config


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The options of every command that reads a config's datasets. Invalid values raise UsageError."""

    config: ConfigSource
    work_dir: StrPath | None = None
    data_root: StrPath | None = None
    classes: Sequence[str] | StrPath | None = None
    ignore_index: int | None = None
    exif: str | None = None
    cfg_options: Mapping[str, Any] | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.config, str | os.PathLike | Config):
            raise _create_value_error("config", "a config name, a path or an mmengine Config", self.config)
        for field in fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise _create_value_error(field.name, "True or False", value)
        self._validate_paths("work_dir", "data_root")
        self._validate_integer("ignore_index")
        self._validate_choice("exif", EXIF_CHOICES)
        is_name_list = isinstance(self.classes, Sequence) and all(isinstance(n, str) for n in self.classes)
        if not (is_name_list or isinstance(self.classes, os.PathLike | None)):
            raise _create_value_error("classes", "a list of class names or a path", self.classes)
        if not isinstance(self.cfg_options, Mapping | None):
            raise _create_value_error("cfg_options", "a dict of dotted keys", self.cfg_options)

    @property
    def config_name(self) -> str:
        """How error messages refer to `config`."""
        if isinstance(self.config, Config):
            return self.config.filename or "The config"
        return os.fspath(self.config)

    @property
    def class_arguments(self) -> list[str] | None:
        """`classes` as the arguments of --classes."""
        if isinstance(self.classes, str | os.PathLike):
            return [os.fspath(self.classes)]
        return None if self.classes is None else list(self.classes)

    @property
    def overrides(self) -> dict[str, Any]:
        """A copy of `cfg_options` with dotted keys only."""
        return flatten_options(self.cfg_options or {})

    def _validate_paths(self, *names: str) -> None:
        for name in names:
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise _create_value_error(name, "a str or a Path", value)

    def _validate_integer(self, name: str) -> None:
        value = getattr(self, name)
        if value is not None and type(value) is not int:
            raise _create_value_error(name, "an integer", value)

    def _validate_positive_integers(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < 1):
                raise _create_value_error(name, "a positive integer", value)

    def _validate_choice(self, name: str, choices: Collection[str]) -> None:
        value = getattr(self, name)
        if value is not None and value not in choices:
            raise _create_value_error(name, f"one of {', '.join(map(repr, choices))}", value)


@dataclass(frozen=True, kw_only=True)
class CheckDataOptions(DataOptions):
    workers: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_integer("workers")


@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    """The options of the commands that build a Runner."""

    arch: str | None = None
    backend: str | None = None
    compile: bool = False
    launcher: str | None = None
    amp: bool = False
    verbose: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_choice("arch", ARCH_NAMES)
        self._validate_choice("backend", BACKENDS)
        self._validate_choice("launcher", LAUNCHERS)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(RunOptions):
    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    image_size: int | None = None
    backbone: str | None = None
    pretrained: StrPath | None = None
    partial_load: bool = False
    unlabeled: StrPath | None = None
    distill_steps: int | None = None
    teacher: StrPath | None = None
    teacher_weights: StrPath | None = None
    resume: StrPath | bool | None = False
    accumulate: int | None = None
    auto_scale_lr: bool = False
    no_validate: bool = False
    smoke_test: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_paths("pretrained", "unlabeled", "teacher", "teacher_weights")
        if not isinstance(self.resume, bool | str | os.PathLike | None):
            raise _create_value_error("resume", "True, False or a path", self.resume)
        self._validate_positive_integers("epochs", "batch_size", "image_size", "distill_steps", "accumulate")
        if self.image_size and not IMAGE_SIZE_RANGE[0] <= self.image_size <= IMAGE_SIZE_RANGE[1]:
            raise _create_value_error(
                "image_size", "from {} to {}".format(*IMAGE_SIZE_RANGE), self.image_size
            )
        is_number = isinstance(self.lr, int | float) and not isinstance(self.lr, bool)
        if self.lr is not None and not (is_number and 0 < self.lr < math.inf):
            raise _create_value_error("lr", "a positive number", self.lr)
        if not isinstance(self.backbone, str | None):
            raise _create_value_error("backbone", "the name of a timm model", self.backbone)

    @property
    def resume_source(self) -> str | None:
        """A checkpoint path, "auto" for the work directory's last checkpoint, or None."""
        if isinstance(self.resume, bool):
            return "auto" if self.resume else None
        return convert_path(self.resume)


@dataclass(frozen=True, kw_only=True)
class TestOptions(RunOptions):
    __test__ = False  # not a test class for pytest

    checkpoint: StrPath | None = None  # if None, `config` is the checkpoint or its work directory
    split: str | None = None
    out: StrPath | None = None
    show_dir: StrPath | None = None
    tta: bool = False
    submit: StrPath | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_paths("checkpoint", "out", "show_dir", "submit")
        self._validate_choice("split", SPLITS)
        if conflict := find_test_conflict(self, self.config_name):
            raise UsageError(conflict)

    @property
    def label_map_directory(self) -> Path | None:
        return get_label_map_directory(self.out)


def convert_path(path: StrPath | None) -> str | None:
    """Convert `path` to str for a config. It may be a URL, which `Path` would corrupt."""
    return None if path is None else os.fspath(path)


def expand_path(path: StrPath) -> Path:
    return Path(path).expanduser()


def _create_value_error(name: str, expected: str, value: object) -> UsageError:
    return UsageError(f"{name} must be {expected}; got {value!r}")
