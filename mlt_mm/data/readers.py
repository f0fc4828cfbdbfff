"""The base class of the image and mask readers, and the dataset mixin that selects them in a config."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from ..utils.config_tree import DATALOADER_KEYS, as_list, get_type_name, walk_dicts

REPLACED_TYPES = (
    "replaced_types"  # config key: the types that `Task.record_components` put in place of stock ones
)
DATA_KEYS = (*DATALOADER_KEYS, "val_evaluator", "test_evaluator")


class FileReader(BaseTransform):
    """A transform that reads one file of a sample, and raises UsageError if that file is invalid.

    Dataset validation runs these steps of a pipeline, and no others. A reader of labels overrides the methods
    below to add the checks of its task.
    """

    def count_labels(self, sample: dict[str, Any]) -> Counter[int]:
        """Count the labels that this reader added to `sample`."""
        return Counter()

    def find_label_problems(self, dataset: Any, label_counts: Counter[int], image_count: int) -> list[str]:
        """Return the problems that the `label_counts` of `image_count` images show, and no single file."""
        return []

    def describe_missing_targets(self, dataset: Any, samples: list[dict[str, Any]]) -> str | None:
        """Return an error message if this reader finds no target in any of the `samples` of `dataset`."""
        return None


class ReaderOverrides:
    """A dataset mixin that merges each entry of `readers` into the pipeline steps of the same class name.

    The pipeline itself keeps the stock names, which the toolboxes' inferencers search for. List this mixin
    before the stock dataset.
    """

    def __init__(self, *args: Any, readers: Sequence[Mapping[str, Any]] = (), **kwargs: Any) -> None:
        if readers and "pipeline" in kwargs:
            kwargs["pipeline"] = deepcopy(kwargs["pipeline"])
            for reader in {get_type_name(reader): reader for reader in readers}.values():
                override = (
                    TRANSFORMS.get(reader["type"]) if isinstance(reader["type"], str) else reader["type"]
                )
                for step in find_replaceable_nodes({"pipeline": kwargs["pipeline"]}, override):
                    step.update(reader)
        super().__init__(*args, **kwargs)


def find_replaceable_nodes(section: Any, override: type) -> Iterator[dict[str, Any]]:
    """Yield the configs in `section` that have the class name of `override`, and that it may replace.

    A transform that reads no file replaces only top-level pipeline steps. Inside a wrapper such as
    `Albumentations`, the same name can refer to another library's class.
    """
    nodes: Iterable[Any] = walk_dicts(section)
    if issubclass(override, BaseTransform) and not issubclass(override, FileReader):
        nodes = (step for node in nodes for step in as_list(node.get("pipeline")) if isinstance(step, dict))
    return (node for node in nodes if get_type_name(node) == override.__name__)


def list_readers(dataset: Any) -> list[FileReader]:
    """Return the `FileReader` steps in the pipeline of a leaf `dataset`."""
    steps = getattr(getattr(dataset, "pipeline", None), "transforms", [])
    return [step for step in steps if isinstance(step, FileReader)]
