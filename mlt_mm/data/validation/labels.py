"""Checks that a label means the same class to the model, its checkpoint and each dataset."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from ...utils.config_tree import walk_dicts
from ...utils.errors import UsageError
from ..label_order import LABELS_BY_NAME_KEY, find_label_order, has_stock_numbering, read_plain_config
from ..labels import get_metainfo, list_leaf_datasets
from .problems import format_list, report_problems


def check_num_classes(cfg: Config, dataset: Any) -> None:
    """Report labels or score vectors in `dataset` that do not match the `num_classes` of `cfg.model`."""
    head_sizes = [node["num_classes"] for node in walk_dicts(cfg.get("model")) if "num_classes" in node]
    num_classes = max((size for size in head_sizes if isinstance(size, int)), default=None)
    if num_classes is None:
        return
    for leaf in list_leaf_datasets(dataset):
        if getattr(leaf, "min_num_classes", 0) > num_classes:
            report_problems(
                [
                    f"The dataset has labels up to {leaf.min_num_classes - 1}, and the model's num_classes "
                    f"is {num_classes}. Set num_classes to the number of the dataset's classes, and list "
                    "them in its metainfo."
                ]
            )
        elif hasattr(leaf, "score_lengths") and (lengths := leaf.score_lengths - {num_classes}):
            report_problems(
                [
                    f"{leaf.ann_file} has a gt_score of length {min(lengths)}, and the model's num_classes "
                    f"is {num_classes}. Both must equal the number of the dataset's classes."
                ]
            )


def check_same_labels(
    first: Mapping[str, Any],
    second: Mapping[str, Any],
    names: tuple[str, str],
    remedy: str = "Give every dataset the first list, as metainfo=dict(classes=...).",
) -> None:
    """Report a class whose label differs between the metainfos `first` and `second`, called `names`."""
    first_classes, second_classes = (list(meta.get("classes") or ()) for meta in (first, second))
    second_names = set(second_classes)
    if any(
        name in second_names and second_classes[label : label + 1] != [name]
        for label, name in enumerate(first_classes)
    ):
        report_problems(
            [
                f"{names[0]} has the classes {format_list(first_classes)}, and {names[1]} "
                f"{format_list(second_classes)}, so one label would mean two classes. {remedy}"
            ]
        )


def check_checkpoint_labels(cfg: Config, meta: Mapping[str, Any], dataset: Any, source: str) -> None:
    """Check that `dataset` numbers its classes like the checkpoint `source`, whose metadata is `meta`.

    Stock datasets number the classes in the data's order, regardless of their order in the config.
    """
    dataset_meta = meta.get("dataset_meta") or {}
    stock_orders = [leaf.stock_order for leaf in list_leaf_datasets(dataset) if hasattr(leaf, "stock_order")]
    if dataset_meta.get(LABELS_BY_NAME_KEY) or cfg.get(LABELS_BY_NAME_KEY):
        if cfg.get("check_data", True):
            check_same_labels(dataset_meta, get_metainfo(dataset), (source, "the dataset"))
    elif stock_orders:
        raise UsageError(
            f"{source} was trained with labels in the order of its training data, and this data's order, "
            f"{format_list(stock_orders[0])}, is not that of the config's classes. List the classes in the "
            "training data's order. If they already are in that order, pass --cfg-options "
            f"{LABELS_BY_NAME_KEY}=True."
        )
    elif get_metainfo(dataset).get(LABELS_BY_NAME_KEY) and has_stock_numbering(
        dataset_meta, config := read_plain_config(meta)
    ):
        # The training data may have a different order from `dataset`.
        label_order = {"classes": find_label_order(list(dataset_meta["classes"]), config)}
        check_same_labels(
            label_order, get_metainfo(dataset), (f"The training data of {source}", "the dataset")
        )
    elif cfg.get("check_data", True):
        check_same_labels(dataset_meta, get_metainfo(dataset), (source, "the dataset"))
