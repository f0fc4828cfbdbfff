"""Recovering a `LaunchRecord` from the log text of a launch that has no `launch.json`.

Releases up to 0.3.0 and the toolboxes' own tools write none. Every pattern matches a line of mmengine.
"""

import re
from typing import Any

from ..checkpoint.pretrained_sources import list_backbone_configs, list_pretrained_sources
from ..engine.hooks.launch_record import LaunchRecord


def parse_legacy_log(log_text: str, cfg: dict[str, Any]) -> LaunchRecord:
    """Parse the `log_text` of a launch with the config `cfg`. `world_size` is 0 if the text lacks it."""

    def find_integers(pattern: str) -> list[int]:
        return [int(digits) for digits in re.findall(pattern, log_text, re.MULTILINE)]

    batch_counts = {}
    # An iteration-based loop logs `Iter(train) [i/max_iters]`, which is not the length of its data loader.
    for split, unit in {"train": "Epoch", "val": "(?:Epoch|Iter)", "test": "(?:Epoch|Iter)"}.items():
        if counts := find_integers(rf" - {unit}\({split}\) +(?:\[\d+\])?\[ *\d+/(\d+)\]"):
            batch_counts[split] = counts[0]
    return LaunchRecord(
        is_training=" - Checkpoints will be saved to " in log_text,
        seed=next(iter(find_integers(r"^    seed: (\d+)$")), None),
        world_size=next(iter(find_integers(r"^    GPU number: (\d+)$")), 0),
        start_iteration=next(iter(find_integers(r" - resumed epoch: \d+, iter: (\d+)$")), 0),
        checkpoint_epoch=max(find_integers(r" - Saving checkpoint at (\d+) epochs$"), default=0),
        checkpoint_iteration=max(find_integers(r" - Saving checkpoint at (\d+) iterations$"), default=0),
        loaded_checkpoint=cfg.get("load_from"),
        pretrained_weights=list_pretrained_sources(list_backbone_configs(cfg.get("model") or {})),
        batch_counts=batch_counts,
    )
