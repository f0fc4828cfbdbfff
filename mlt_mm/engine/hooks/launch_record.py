"""A JSON record of each training or test launch, which `mlt-mm tables` reads to validate a run."""

import json
from collections.abc import Sized
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from ...checkpoint.pretrained_sources import list_backbone_configs, list_pretrained_sources
from ...utils.atomic import write_atomically

# Relative to the launch's log directory, next to mmengine's `config.py` and `scalars.json`.
LAUNCH_RECORD_PATH = "vis_data/launch.json"


@dataclass
class LaunchRecord:
    """The contents of `launch.json`. The dicts are keyed by split: "train", "val" or "test"."""

    is_training: bool
    seed: int | None
    world_size: int
    start_iteration: int = 0  # the number of iterations that were complete before this launch
    checkpoint_epoch: int = 0  # the number of complete epochs in the last checkpoint that this launch saved
    checkpoint_iteration: int = 0  # the number of complete iterations in that checkpoint
    loaded_checkpoint: str | None = None  # the file that was resumed, fine-tuned or tested
    pretrained_weights: list[str] = field(default_factory=list)
    dataset_sizes: dict[str, int] = field(default_factory=dict)
    batch_counts: dict[str, int] = field(default_factory=dict)  # the length of one rank's data loader


class LaunchRecordHook(Hook):
    """Writes a `LaunchRecord` before the first iteration, and updates it at each checkpoint.

    Rank 0 replaces the file atomically, so a killed job leaves a complete record.
    """

    _record: LaunchRecord | None = None

    @master_only
    def before_train(self, runner: Runner) -> None:
        dataloaders = {"train": runner.train_dataloader}
        if runner.val_loop is not None:
            dataloaders["val"] = runner.val_dataloader
        self._record = _create_record(runner, dataloaders, start_iteration=runner.iter)
        _write_record(runner, self._record)

    @master_only
    def before_test(self, runner: Runner) -> None:
        # A test after training on the same runner keeps the training record. The public `train_loop` and
        # `iter` properties would build the loop, and with it the training set.
        if not isinstance(runner._train_loop, BaseLoop):
            _write_record(runner, _create_record(runner, {"test": runner.test_dataloader}))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._record is not None:
            self._record.checkpoint_epoch = checkpoint["meta"]["epoch"]
            self._record.checkpoint_iteration = checkpoint["meta"]["iter"]
            _write_record(runner, self._record)


def _create_record(
    runner: Runner, dataloaders: dict[str, DataLoader[Any]], start_iteration: int = 0
) -> LaunchRecord:
    record = LaunchRecord(
        is_training="train" in dataloaders,
        seed=int(runner.seed),
        world_size=runner.world_size,
        start_iteration=start_iteration,
        loaded_checkpoint=str(runner._load_from) if runner._load_from else None,
        pretrained_weights=list_pretrained_sources(list_backbone_configs(runner.cfg.get("model") or {})),
    )
    for split, dataloader in dataloaders.items():
        if isinstance(dataloader.dataset, Sized):  # an iterable dataset may have no length
            record.dataset_sizes[split] = len(dataloader.dataset)
            record.batch_counts[split] = len(dataloader)
    return record


def _write_record(runner: Runner, record: LaunchRecord) -> None:
    write_atomically(Path(runner.log_dir, LAUNCH_RECORD_PATH), json.dumps(asdict(record), indent=1) + "\n")
