"""The Task interface. Its defaults apply to a toolbox that has no subpackage here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.config import Config
from mmengine.utils import apply_to
from mmengine.visualization import Visualizer
from PIL import Image

from ..data.images import LoadImageFromFile
from ..data.readers import DATA_KEYS, REPLACED_TYPES, ReaderOverrides, find_replaceable_nodes
from ..utils.config_tree import as_list, get_type_name, list_dataset_configs, walk_dicts
from ..utils.errors import UsageError
from .error_analysis import ErrorAnalysis
from .export import ExportNetwork, PreprocessorSettings, create_unsupported_model_error
from .exported import ExportedGraph, Normalization
from .pipeline import add_flip_augmentation
from .prediction import Prediction
from .submission import SubmissionMetric
from .templates import DatasetSummary, TemplateRequest

PICKLE_SUFFIXES = (".pkl", ".pickle")


class Task:
    """The task-specific behavior of the tools. A subclass overrides only what it supports."""

    # Datasets and metrics

    # By registry name, the classes that replace the toolbox's classes of the same names.
    component_overrides: ClassVar[dict[str, tuple[type, ...]]] = {}
    has_label_maps = False  # whether targets are per-pixel labels, as for --ignore-index and `test --out DIR`

    def override_components(self, cfg: Config, section: Any) -> Any:
        """Return a copy of `section` that uses this package's validating datasets, readers and metrics.

        `section` is the config of a dataloader, dataset or evaluator. The result of `record_components` is
        derived again, so `check_data` and `exif` also apply to a dumped config.
        """
        if not self.component_overrides:
            return section
        section = deepcopy(section)
        restore_components(section, cfg.get(REPLACED_TYPES, ()))
        if not cfg.get("check_data", True):
            return section
        registries = import_module(f"{cfg.default_scope}.registry")
        for registry_name, overrides in self.component_overrides.items():
            for override in overrides:
                for node in list(find_replaceable_nodes(section, override)):
                    node_type = node["type"]
                    if isinstance(node_type, str):
                        node_type = getattr(registries, registry_name).get(node_type)
                    if node_type and issubclass(override, node_type):
                        self.replace_component(cfg, section, node, override)
        return section

    def replace_component(self, cfg: Config, section: Any, node: dict[str, Any], override: type) -> None:
        """Make `node`, a component's config within `section`, build the class `override`."""
        node["type"] = override
        if override is LoadImageFromFile:
            node.setdefault("exif", cfg.get("exif"))
            if cfg.get("pixel_range") is not None:
                node.setdefault("pixel_range", cfg.pixel_range)

    def record_components(self, cfg: Config) -> None:
        """Write the overridden components into `cfg`, so that any Runner builds the same ones.

        Call it once the model's config is complete. It is idempotent.
        """
        keys = [key for key in DATA_KEYS if cfg.get(key)]
        restore_components([cfg[key] for key in keys], cfg.pop(REPLACED_TYPES, ()))
        overridden_sections = {key: self.override_components(cfg, cfg[key]) for key in keys}
        recorded_types = (
            *self.component_overrides.get("DATASETS", ()),
            *self.component_overrides.get("METRICS", ()),
        )
        replaced_types = set()
        for key, section in overridden_sections.items():
            cfg[key] = deepcopy(cfg[key])  # val and test may share dicts
            for node, overridden_node in list(zip(walk_dicts(cfg[key]), walk_dicts(section), strict=True)):
                override = overridden_node.get("type")
                if override not in recorded_types:
                    continue
                if node["type"] not in (override, get_import_path(override)):
                    node["type"] = get_import_path(override)
                    replaced_types.add(node["type"])
                if issubclass(override, ReaderOverrides) and (readers := _get_readers(node, overridden_node)):
                    node["readers"] = readers
        if replaced_types:
            cfg[REPLACED_TYPES] = sorted(replaced_types)

    def apply_checkpoint(
        self, section: Any, read_dataset_meta: Callable[[], Mapping[str, Any]], is_resume: bool
    ) -> None:
        """Adapt `section`, with its components overridden, in place to the checkpoint that the job loads."""

    # Configs and templates

    default_data_preprocessor: str | None = None  # the type of a `data_preprocessor` that names none
    # The known keys of the model's `train_cfg` and `test_cfg`. With None, they are found in its source code.
    model_setting_keys: frozenset[str] | None = None

    def summarize_dataset(self, request: TemplateRequest) -> DatasetSummary:
        """Inspect the dataset of `request`, and return the "auto:" values for the task's template."""
        raise UsageError("This config sets data_template, but the task of its default_scope has no template.")

    def validate_model_config(self, cfg: Config, *, is_new_run: bool) -> None:
        """Raise if `cfg.model` would be trained or evaluated incorrectly."""

    # Dataset report

    count_unit = "Labels"  # the unit of `count_labels`, for the title of the class distribution
    has_image_level_labels = False  # if so, class frequencies are relative to the number of images

    def count_labels(self, data_info: Mapping[str, Any]) -> Counter[int]:
        """Count the labels in the dataset entry `data_info`, except those that a file reader counts."""
        return Counter()

    def draw_ground_truth(
        self, image: np.ndarray, sample: Any, classes: Sequence[str], scale: float
    ) -> Image.Image:
        """Draw the labels of the data sample `sample` on the RGB `image`, which was resized by `scale`."""
        return Image.fromarray(image)

    # Training

    float32_hooks: tuple[str, ...] = ()  # the hook types that --amp adds
    mixed_precision_heads: tuple[type, ...] = ()  # the heads that --amp autocasts in inference

    def adapt_model(self, model: Any) -> None:
        """Change the built `model` in place, where its toolbox is wrong or needlessly slow."""

    def check_batch_size(self, cfg: Config, micro_batch_size: int, is_sync_bn_shared: bool) -> None:
        """Raise if the model cannot train with `micro_batch_size` images on each device."""

    def adapt_to_amp(self, cfg: Config) -> None:
        """Add to `cfg` the hooks that keep precision-sensitive operations in float32."""
        hooks = as_list(cfg.get("custom_hooks"))
        missing_hooks = [{"type": name} for name in self.float32_hooks if {"type": name} not in hooks]
        if missing_hooks:
            cfg.custom_hooks = [*hooks, *missing_hooks]

    def supports_channels_last(self, model: Any) -> bool:
        """Return whether every consumer of `model.backbone` is known to accept channels-last tensors."""
        return False

    def supports_soft_labels(self, cfg: Config) -> bool:
        """Return whether --teacher can add a teacher's class probabilities to the targets of `cfg.model`."""
        return False

    def get_min_image_side(self, cfg: Config) -> int:
        """Return the smallest image side, in pixels, that `cfg.model` accepts."""
        return 0

    def adapt_to_smoke_test(self, cfg: Config) -> None:
        """Change `cfg` so that an untrained model exercises the whole evaluation."""

    # Testing

    dump_metric = "DumpResults"  # the metric type that selects what `test --out FILE.pkl` stores
    submission_metrics: ClassVar[Mapping[str, type[SubmissionMetric]]] = {}  # by dataset type, for --submit

    def check_test_set(self, cfg: Config, checkpoint: Mapping[str, Any]) -> None:
        """Raise if the test set of `cfg` contains images that `checkpoint` was trained on."""

    def get_default_tta_model(self, cfg: Config) -> dict[str, Any]:
        """Return the config of the test-time augmentation wrapper, for a `cfg` without `tta_model`."""
        raise UsageError("--tta needs `tta_model` in this config.")

    def enable_tta(self, cfg: Config) -> None:
        """Apply `tta_model` and `tta_pipeline` to `cfg`. The default augmentation is a horizontal flip."""
        tta_model = cfg.get("tta_model") or self.get_default_tta_model(cfg)
        cfg.model = {**tta_model, "module": cfg.model}
        for dataset in list_dataset_configs(cfg.test_dataloader):
            dataset["pipeline"] = cfg.get("tta_pipeline") or add_flip_augmentation(dataset["pipeline"])

    def draw(self, visualizer: Visualizer, image: np.ndarray, sample: Any, out_file: str) -> None:
        """Write the ground truth and the prediction in `sample` to `out_file`, for --show-dir.

        The config's `visualizer` draws them, so that its type and settings apply.
        """
        visualizer.add_datasample(Path(out_file).name, image, data_sample=sample, out_file=out_file)

    def encode_label_map(self, sample: Any, dataset: Any) -> bytes:
        """Return the prediction in `sample` as a PNG with the mask values of `dataset`."""
        raise NotImplementedError("A task that sets has_label_maps must implement encode_label_map.")

    def redirect_label_maps(self, cfg: Config, output_directory: Path) -> bool:
        """Make the test metric write the label maps to `output_directory` if it must. Return whether so."""
        return False

    # Training and test report

    # Called with the class names, the model and the evaluator's metrics. With None, a report has no details.
    create_error_analysis: Callable[[Sequence[str], Any, Sequence[Any]], ErrorAnalysis] | None = None

    def is_main_metric(self, name: str) -> bool:
        """Return whether a report shows the metric `name` at its top and as a curve."""
        return True

    # Prediction and export

    prediction_type: ClassVar[type[Prediction]]
    pack_transform = ""  # the type of the pipeline's last step, which does not change the pixels

    def get_class_names(self, stored_names: Sequence[str], num_classes: int) -> tuple[str, ...]:
        """Return a name for each label. A label beyond `stored_names` is named by its index."""
        return (*stored_names, *map(str, range(len(stored_names), num_classes)))

    def reduce_activation_memory(self, model: Any) -> None:
        """Rewrite `model` in place for a lower peak memory in CPU inference. Only the rounding may change."""

    def find_input_window(
        self, model: Any, point: np.ndarray, input_size: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and end of the input region that the backbone processes for `point`, as (x, y)."""
        return np.zeros(2, int), np.array(input_size)

    def build_export_network(self, model: Any, source: str) -> ExportNetwork:
        """Return the part of `model`, from the checkpoint `source`, that is exported to ONNX."""
        raise create_unsupported_model_error(model, source)

    def get_preprocessor_settings(self, preprocessor: Any) -> PreprocessorSettings | None:
        """Return the settings of the data preprocessor, or None if the ONNX metadata cannot describe it."""
        return None

    def build_exported_model(
        self, graph: ExportedGraph, normalization: Normalization, class_count: int
    ) -> tuple[Any, dict[str, Any]]:
        """Return a toolbox model whose layers are the ONNX `graph`, and its `dataset_meta`."""
        raise UsageError(f"predict cannot run the task of {graph.metadata.source}. Use the checkpoint.")

    # FLOP counting

    def run_worst_case_inference(self, model: Any, images: torch.Tensor) -> None:
        """Run every layer that inference on `images` can use, to count FLOPs on the meta device."""
        model(images, mode="tensor")


def restore_components(section: Any, replaced_types: Sequence[str]) -> None:
    """Undo `Task.record_components` in `section`, a part of a config or a whole config as a dict."""
    for node in walk_dicts(section):
        if "readers" in node and all(
            str(reader.get("type")).startswith("mlt_mm.") for reader in walk_dicts(node["readers"])
        ):
            del node["readers"]
        if node.get("type") in replaced_types:
            node["type"] = get_type_name(node)


def _get_readers(dataset: dict[str, Any], overridden_dataset: dict[str, Any]) -> list[dict[str, Any]]:
    """Return, for each reader class in `overridden_dataset`, the arguments that differ from `dataset`."""
    pipelines = (walk_dicts(node.get("pipeline")) for node in (dataset, overridden_dataset))
    readers = {}
    for step, overridden_step in zip(*pipelines, strict=True):
        if (reader_type := overridden_step.get("type")) != step.get("type"):
            changes = {key: value for key, value in overridden_step.items() if step.get(key) != value}
            readers[reader_type] = {**changes, "type": get_import_path(reader_type)}
    return list(readers.values())


def get_import_path(component_type: Any) -> str:
    """Return the dotted name by which a config refers to the class `component_type`."""
    return f"{component_type.__module__}.{component_type.__name__}"


def to_float32(nested: Any) -> Any:
    """Convert every floating-point tensor in the container `nested` to float32."""
    return apply_to(nested, lambda x: torch.is_tensor(x) and x.is_floating_point(), torch.Tensor.float)
