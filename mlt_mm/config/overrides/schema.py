"""The keys that are read in each dict of a config."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mmengine.hooks import CheckpointHook
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, LogProcessor, TestLoop, ValLoop
from torch.utils.data import DataLoader

from ...utils.config_tree import DATALOADER_KEYS, as_list, walk_dicts
from .introspection import KeySet, find_config_reads, find_string_literals, get_constructor_keys
from .key_paths import KeyPath, get_value

# Each top-level key that is read, and the registries of the types in it. All others are a file's variables.
_REGISTRIES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("model", "tta_model", "data_preprocessor"), ("MODELS", "TASK_UTILS", "WEIGHT_INITIALIZERS")
    ),
    **dict.fromkeys((*DATALOADER_KEYS, "tta_pipeline"), ("DATASETS", "TRANSFORMS", "DATA_SAMPLERS")),
    **dict.fromkeys(("train_cfg", "val_cfg", "test_cfg"), ("LOOPS",)),
    **dict.fromkeys(("val_evaluator", "test_evaluator"), ("METRICS",)),
    **dict.fromkeys(("default_hooks", "custom_hooks"), ("HOOKS",)),
    "optim_wrapper": ("OPTIMIZERS", "OPTIM_WRAPPERS"),
    "param_scheduler": ("PARAM_SCHEDULERS",),
    "visualizer": ("VISUALIZERS", "VISBACKENDS"),
    "log_processor": ("LOG_PROCESSORS",),
}
_RUNNER_KEYS = (
    *("activation_checkpointing", "auto_scale_lr", "compile", "custom_imports", "default_scope", "env_cfg"),
    *("efficient_conv_bn_eval", "experiment_name", "find_unused_parameters", "launcher", "load_from"),
    *("log_level", "model_wrapper_cfg", "randomness", "resume", "runner_type", "sync_bn", "work_dir"),
)
_MLT_KEYS = (
    *("accumulate", "allow_duplicate_images", "check_data", "exif", "iscrowd", "labels_by_name"),
    *("pixel_range", "total_batch"),
)
FIXED_KEYS: dict[KeyPath, tuple[str, ...]] = {
    ("auto_scale_lr",): ("enable", "base_batch_size"),
    ("custom_imports",): ("imports", "allow_failed_imports"),
    ("data_template",): ("name", "epochs", "steps"),
    ("env_cfg",): ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
    ("env_cfg", "mp_cfg"): ("mp_start_method", "opencv_num_threads"),
    ("env_cfg", "dist_cfg"): ("backend", "port", "timeout", "init_method", "init_backend", "group_name"),
    ("optim_wrapper", "clip_grad"): (
        *("type", "max_norm", "norm_type", "error_if_nonfinite", "foreach", "clip_value"),
    ),
    ("randomness",): ("seed", "deterministic", "diff_rank_seed"),
    ("total_batch",): ("size", "gpus"),
}
# By the name of an enclosing entry, the keys that a builder removes before it calls the constructor.
_BUILDER_KEYS = {
    "default_hooks": ("priority",),
    "custom_hooks": ("priority",),
    "param_scheduler": ("convert_to_iter_based", "epoch_length"),
    "norm_cfg": ("requires_grad",),
    "init_cfg": ("override",),
    "dcn": ("fallback_on_stride", "deformable_groups"),
    "policies": ("magnitude_key",),
    "upsample_cfg": ("scale_factor",),
}
# The head that reads each section of a two-stage detector's `train_cfg` and `test_cfg`.
_SECTION_READERS = {"rpn": "rpn_head", "rpn_proposal": "rpn_head", "rcnn": "roi_head"}
_DEFAULT_TYPES: dict[str, type] = {
    **dict.fromkeys(DATALOADER_KEYS, DataLoader),
    "val_cfg": ValLoop,
    "test_cfg": TestLoop,
    "log_processor": LogProcessor,
}


@dataclass(frozen=True)
class TaskSchema:
    """What a task knows about its toolbox's keys, and introspection cannot find."""

    # By registry name, the subclasses that are built instead of the stock classes of the same names.
    replacement_types: Mapping[str, Sequence[type]]
    default_data_preprocessor: str | None  # the type of a `data_preprocessor` that names none
    model_setting_keys: frozenset[str] | None  # of a model's `train_cfg` and `test_cfg`, if they are known


@dataclass(frozen=True)
class ConfigSchema:
    """The valid keys of each dict in `config`, derived from the classes that the dicts configure."""

    config: dict[str, Any]
    task: TaskSchema

    def get_valid_keys(self, path: KeyPath) -> KeySet:
        """Return the keys that are read in the dict at `path`."""
        if not path:
            return KeySet(self._get_top_level_keys())
        if path in FIXED_KEYS:
            return KeySet(frozenset(FIXED_KEYS[path]))
        node, parent = get_value(self.config, path), get_value(self.config, path[:-1])
        is_model_setting = path[0] == "model" and path[-1] in ("train_cfg", "test_cfg", *_SECTION_READERS)
        if is_model_setting and "type" not in node:
            return self._get_model_setting_keys(path)
        if path[-1] == "paramwise_cfg":
            name = parent.get("constructor", "DefaultOptimWrapperConstructor")
            return _get_keys_read_by(self._resolve_types(name, ("OPTIM_WRAPPER_CONSTRUCTORS",)))
        if path[-1] == "filter_cfg":
            return _get_keys_read_by(self._resolve_types(parent.get("type"), ("DATASETS",)))
        if path[-2:-1] == ("custom_keys",):  # any other key is passed to the optimizer's parameter group
            return KeySet(frozenset(("lr_mult", "decay_mult")), is_complete=False)
        if path[-1] == "metainfo":
            return KeySet(frozenset(("classes", "palette")), is_complete=False)
        return self._get_component_keys(node, path)

    def _get_top_level_keys(self) -> frozenset[str]:
        keys = {*_REGISTRIES, *_RUNNER_KEYS, *_MLT_KEYS, *({"data_template"} & self.config.keys())}
        # A user-defined hook or runner may read any key of `runner.cfg`.
        imports = as_list((self.config.get("custom_imports") or {}).get("imports"))
        prefixes = tuple(f"{name}." for name in imports if not name.startswith("mlt_mm"))
        modules = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith(prefixes)]
        return find_config_reads(modules) | keys

    def _get_component_keys(self, node: dict[str, Any], path: KeyPath) -> KeySet:
        names = {"type", "_scope_", *(key for entry in path for key in _BUILDER_KEYS.get(entry, ()))}
        types = self._resolve_types(node.get("type"), _REGISTRIES.get(path[0], ()), node.get("_scope_"))
        if path[0] == "optim_wrapper" and "optimizer" in node:
            names |= {"constructor", "paramwise_cfg"}
            types.append(AmpOptimWrapper)  # --amp may select it
        elif "type" not in node:
            if path == ("train_cfg",):
                names.add("by_epoch")
                types = [EpochBasedTrainLoop if node.get("by_epoch") else IterBasedTrainLoop]
            elif len(path) == 1 and path[0] in _DEFAULT_TYPES:
                types = [_DEFAULT_TYPES[path[0]]]
            elif path[-1] == "data_preprocessor" and self.task.default_data_preprocessor:
                types = self._resolve_types(self.task.default_data_preprocessor, ("MODELS",))
        key_sets = [get_constructor_keys(component_type) for component_type in types]
        is_complete = bool(types) and all(keys.is_complete for keys in key_sets)
        if types == [CheckpointHook]:  # it passes other keys to `save_checkpoint`, which fails an epoch later
            names, is_complete = names | {"meta"}, True
        return KeySet(frozenset(names.union(*(keys.names for keys in key_sets))), is_complete)

    def _get_model_setting_keys(self, path: KeyPath) -> KeySet:
        """Search the modules' source, because a model's `train_cfg` and `test_cfg` have no signature."""
        if self.task.model_setting_keys is not None:
            return KeySet(self.task.model_setting_keys, is_complete=False)
        model = self.config["model"]
        readers = model.get(_SECTION_READERS.get(path[-1]), model)
        if readers is model and "roi_head" in model and "rpn_head" in model and len(path) == 2:
            readers = {"type": model["type"]}  # each head receives only its own section
        names = {node["type"] for node in walk_dicts(readers) if "type" in node}
        types = [reader_type for name in names for reader_type in self._resolve_types(name, ("MODELS",))]
        keys = _get_keys_read_by(types, find_config_reads)
        if path[-2:] == ("train_cfg", "rcnn"):  # mmdet.structures.mask reads these
            return keys._replace(names=keys.names | {"mask_size", "soft_mask_target"})
        return keys

    def _resolve_types(
        self, name: Any, registry_names: Iterable[str], scope: str | None = None
    ) -> list[type]:
        """Return the classes that `type=name` may build, including the replacements of stock classes."""
        if not isinstance(name, str):
            return [name] if isinstance(name, type) else []
        scope = scope or self.config.get("default_scope") or "mmengine"
        registries = import_module(f"{scope if find_spec(scope) else 'mmengine'}.registry")
        types = []
        for registry_name in registry_names:
            registry = getattr(registries, registry_name, None)
            if registry is not None and isinstance(stock_type := registry.get(name), type):
                replacements = self.task.replacement_types.get(registry_name, ())
                types += [stock_type, *(cls for cls in replacements if cls.__name__ == stock_type.__name__)]
        return types


def _get_keys_read_by(
    types: Iterable[type], find_keys: Callable[[Iterable[Any]], frozenset[str]] = find_string_literals
) -> KeySet:
    modules = [inspect.getmodule(base) for component_type in types for base in component_type.__mro__]
    return KeySet(find_keys(modules), is_complete=bool(modules))
