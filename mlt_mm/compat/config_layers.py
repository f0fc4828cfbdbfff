"""Records the entries that each file of a config defines itself.

Needed by: mmengine 0.10, which keeps only the merged result.
"""

from copy import deepcopy
from typing import Any
from unittest.mock import patch

from mmengine.config import Config

Layers = list[dict[str, Any]]


class FileLayer(dict[str, Any]):
    filename = ""


def read_with_layers(path: str) -> tuple[Config, Layers]:
    """Return the config at `path`, and each file's own entries. A base precedes the file that inherits it."""
    layers: list[Any] = []
    merge, read_file = Config._merge_a_into_b, Config._file2dict

    def record_and_merge(child_entries: dict[str, Any], base_entries: dict[str, Any]) -> dict[str, Any]:
        layers.append(FileLayer(deepcopy(child_entries)))
        with patch.object(Config, "_merge_a_into_b", staticmethod(merge)):  # it is recursive
            return merge(child_entries, base_entries)

    def read_and_name_layer(filename: str, *args: Any, **kwargs: Any) -> Any:
        result = read_file(filename, *args, **kwargs)
        layers[-1].filename = str(filename)  # the merge is its last step
        return result

    with (
        patch.object(Config, "_merge_a_into_b", staticmethod(record_and_merge)),
        patch.object(Config, "_file2dict", staticmethod(read_and_name_layer)),
    ):
        return Config.fromfile(path), layers
