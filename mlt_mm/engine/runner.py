"""MLTRunner, the subclass of mmengine's Runner that the tools use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.logging import MMLogger
from mmengine.optim import BaseOptimWrapper
from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import Runner, load_state_dict
from torch import nn
from torch.utils.data import DataLoader

from ..checkpoint.format import FORMAT_KEY, FORMAT_VERSION
from ..checkpoint.plain import PlainContainersHook
from ..checkpoint.reading import is_remote, use_safe_loading
from ..compat.gather import use_network_gather
from ..data.validation.duplicates import (
    FINGERPRINTS_KEY,
    hash_training_images,
)
from ..tasks import get_task
from ..utils.atomic import replace_atomically
from ..utils.config_tree import DATALOADER_KEYS
from ..utils.dist import run_on_rank_zero
from ..utils.errors import UsageError
from ..utils.progress import is_interactive_terminal
from ..weights import unwrap_model
from .backend import configure_for_gpu, is_compiled
from .batch_size import BatchSizes, get_batch_sizes
from .checkpoint_checks import (
    check_resumed_loop,
    check_resumed_model,
    check_tested_checkpoint,
    reuse_equal_metainfo,
)
from .console import configure_console
from .dataset_checks import check_evaluation_dataset, check_training_dataset
from .deferred import DeferredMessageHub
from .distillation import get_teacher_identity
from .hooks.accumulation import AccumulationHook, MicroBatchCollator
from .hooks.broadcast_statistics import BroadcastStatisticsHook
from .hooks.checkpoint import SafeCheckpointHook
from .hooks.divergence import DivergenceHook
from .hooks.early_stopping import ResumableEarlyStoppingHook
from .hooks.group_by_shape import GroupByShapeHook
from .hooks.launch_record import LaunchRecordHook
from .hooks.missed_validation import MissedValidationHook
from .hooks.monitoring import (
    DataWaitHook,
    DeferredLoggingHook,
    HistoryLimitHook,
    ThroughputHook,
    add_tensorboard_backend,
)
from .hooks.overwrite import ReplacePreviousRunHook
from .hooks.preemption import PreemptionHook
from .hooks.progress import ProgressBarHook
from .hooks.randomness import RandomnessHook
from .hooks.resumed_loop import ResumedLoopHook
from .launch import init_distributed, wrap_for_cpu
from .loading import describe_loaded_weights, read_runner_checkpoint, restore_pretrained_backbones
from .optim.schedule import drop_unreached_schedulers
from .run_outputs import check_validation_outputs
from .sampling import ResumableBatchSampler
from .work_dir import find_last_checkpoint, is_resuming_own_checkpoint, update_config_copy
from .workers import WorkerAllocator

_HOOK_SUBCLASSES = {CheckpointHook: SafeCheckpointHook, EarlyStoppingHook: ResumableEarlyStoppingHook}


@RUNNERS.register_module()
class MLTRunner(Runner):
    """mmengine's Runner with this package's hooks and checks, which docs/training.md describes."""

    _load_from: Any
    _resume: bool
    _train_loop: Any
    _randomness_cfg: dict[str, Any]
    _pending_checkpoint: dict[str, Any] | None = None  # read, but not yet loaded into the model
    _original_config: str | None = None  # a smoke test's config before it was reduced
    _training_fingerprints = ""
    overwrite = False  # --overwrite
    is_verbose = False  # --verbose

    @cached_property
    def batch(self) -> BatchSizes:
        return get_batch_sizes(self.cfg, self.world_size)

    @cached_property
    def _preemption_hook(self) -> PreemptionHook:
        return PreemptionHook()

    @cached_property
    def _worker_allocator(self) -> WorkerAllocator:
        return WorkerAllocator(self.cfg)

    def set_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Use `checkpoint`, from `read_runner_checkpoint(load_from)`, instead of reading the file again."""
        self._pending_checkpoint = checkpoint

    def train(self) -> nn.Module:
        self._original_config = self.cfg.pop("rehearse_resume_config", None)
        self._read_resume_checkpoint()
        self.logger.info(f"Total batch size: {self.batch}")
        self._register_training_hooks()
        with self._prepare_run(), self._preemption_hook.handle_signals(self):
            return super().train()

    def test(self) -> dict[str, Any]:
        self.register_hook(RandomnessHook())
        self.register_hook(GroupByShapeHook())
        self.register_hook(LaunchRecordHook())
        self._maybe_compile("test_step")
        with self._prepare_run():
            return super().test()

    @contextmanager
    def _prepare_run(self) -> Iterator[None]:
        """Configure the GPU, progress bar and result gathering for a run, and clean up afterward."""
        if get_device() == "cuda":
            configure_for_gpu(self.cfg, self.model)
        progress_hook = None
        if is_main_process() and not self.is_verbose and is_interactive_terminal():
            self.register_hook(progress_hook := ProgressBarHook(self.logger))
        try:
            with use_network_gather():
                yield
        except BaseException:
            self.visualizer.close()  # mmengine flushes the logged scalars only if the run finishes
            raise
        finally:
            if progress_hook:
                progress_hook.stop()
            # Under the garbage collector, each dataloader worker takes 5 seconds to exit.
            loops: list[Any] = [self._train_loop, self._val_loop, self._test_loop]
            for loop in loops:
                if hasattr(loop, "dataloader"):
                    loop.dataloader._iterator = None
                    loop.dataloader_iterator = None

    def _maybe_compile(self, target: str) -> None:
        """Compile only the backbone. mmengine compiles the step, whose optimizer and heads break tracing."""
        if not is_compiled(self.cfg):
            return
        options = self.cfg.compile
        modules = unwrap_model(self.model).named_modules()
        backbones = [module for name, module in modules if name.rpartition(".")[2] == "backbone"]
        if not backbones:
            super()._maybe_compile(target)
        for backbone in backbones:
            backbone.compile(**({} if options is True else options))  # in place, so no key changes
            self.logger.info("The backbone is compiled at its first calls, which may take minutes.")

    def dump_config(self) -> None:
        """No-op: `load_or_resume` dumps the config, so a test or a failed resume cannot replace the copy."""

    def load_or_resume(self) -> None:
        self.logger.info(str(self._worker_allocator))  # all dataloaders are built by now
        super().load_or_resume()
        if self._is_training:
            if self.val_loop is not None:
                # Each validation replaces the previous one's result files, so a resumed run may too.
                overwrite = self.overwrite or self._resume
                check_validation_outputs(self.cfg, self.val_dataloader.dataset, overwrite)
            run_on_rank_zero(self._prepare_work_dir)
            if is_main_process() and self.cfg.get("check_data", True):
                self._training_fingerprints = hash_training_images(self.train_dataloader.dataset)

    def _prepare_work_dir(self) -> None:
        """Write the config copy, or with --overwrite schedule the replacement of the previous run."""
        if self.overwrite and not is_resuming_own_checkpoint(self.cfg):
            self.register_hook(ReplacePreviousRunHook())
        else:
            update_config_copy(self.cfg)

    @property
    def _is_training(self) -> bool:
        """Whether `train` is running: only it builds the optimizer, and it does so before loading."""
        return isinstance(self.optim_wrapper, BaseOptimWrapper)

    def _register_training_hooks(self) -> None:
        images_per_iteration = self.batch.total // self.cfg.optim_wrapper.get("accumulative_counts", 1)
        hooks = [
            RandomnessHook(),
            ResumedLoopHook(),
            DivergenceHook(),
            DeferredLoggingHook(),
            BroadcastStatisticsHook(),
            GroupByShapeHook(),
            LaunchRecordHook(),
            ThroughputHook(images_per_iteration),
            DataWaitHook(),
            HistoryLimitHook(),
            self._preemption_hook,
        ]
        if "accumulate" in self.cfg:
            hooks.append(AccumulationHook(self.cfg.accumulate))
        if self._pending_checkpoint:
            hooks.append(MissedValidationHook(self._load_from))
        for hook in [*hooks, PlainContainersHook()]:
            self.register_hook(hook)

    def register_hook(self, hook: Hook | dict[str, Any], priority: Any = None) -> None:
        """Register `hook`, with this package's checkpoint and early stopping hooks in place of mmengine's."""
        if isinstance(hook, dict):
            hook_class = HOOKS.get(hook["type"]) if isinstance(hook["type"], str) else hook["type"]
            for base_class, extension in _HOOK_SUBCLASSES.items():
                if isinstance(hook_class, type) and issubclass(hook_class, base_class):
                    hook = {**hook, "type": _combine_classes(extension, hook_class)}
        super().register_hook(hook, priority)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        # Removed, so that neither the config copy nor a checkpoint makes a later job verbose.
        self.is_verbose = bool(self.cfg.pop("verbose", False))
        logger = super().build_logger(*args, **kwargs)
        configure_console(logger, self.log_dir, is_verbose=self.is_verbose)
        return logger

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        init_distributed(self.launcher, env_cfg)
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not (self.distributed and get_device() == "cpu"):
            return super().wrap_model(model_wrapper_cfg, model)
        self.logger.info("On a CPU, the ranks use gloo, and SyncBN layers become per-rank BatchNorm.")
        return wrap_for_cpu(model, model_wrapper_cfg, self.cfg)

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader:
        is_config = isinstance(dataloader, dict)
        loader_cfg = self._configure_data(dataloader) if is_config else dataloader
        if is_config and get_device() == "cuda":
            loader_cfg = {"pin_memory": True, **loader_cfg}  # a copy from pageable memory may block
        elif is_config and get_device() == "cpu":
            loader_cfg = {**loader_cfg, "pin_memory": False}  # torch would warn that it has no effect
        key = next((key for key in DATALOADER_KEYS if dataloader is getattr(self, f"_{key}")), None)
        has_automatic_workers = is_config and key and self._worker_allocator.is_automatic(key)
        if has_automatic_workers:
            loader_cfg = {**loader_cfg, "num_workers": 1}  # torch would warn about the default
        loader = super().build_dataloader(loader_cfg, *args, **kwargs)
        if self.cfg.get("check_data", True):
            self._check_dataset(loader.dataset, dataloader is self._train_dataloader)
        self._preemption_hook.configure_worker_signals(loader)
        if is_config and key:
            self._worker_allocator.set_worker_count(loader, key)
        if dataloader is self._train_dataloader:
            start = self._pending_checkpoint["meta"]["iter"] if self._pending_checkpoint else 0
            epoch = None if "max_iters" in self.cfg.train_cfg else lambda: self.epoch
            # Bypass DataLoader's `__setattr__`: a new loader would lose the attributes that hooks read.
            vars(loader)["batch_sampler"] = ResumableBatchSampler(
                loader.batch_sampler, self.seed, start, epoch
            )
            if "accumulate" in self.cfg:
                loader.collate_fn = MicroBatchCollator(loader.collate_fn, self.cfg.accumulate)
        elif has_automatic_workers:  # a random test transform must not depend on the machine
            vars(loader)["batch_sampler"] = ResumableBatchSampler(loader.batch_sampler, self.seed, 0, int)
        return loader

    def _configure_data(self, component_cfg: Any) -> Any:
        """Return a dataloader or evaluator config with the validating components, adapted to `load_from`."""
        task = get_task(self.cfg)
        component_cfg = task.override_components(self.cfg, component_cfg)
        if self._load_from:
            task.apply_checkpoint(component_cfg, lambda: self._loaded_dataset_meta, bool(self._resume))
        return component_cfg

    @cached_property
    def _loaded_dataset_meta(self) -> dict[str, Any]:
        checkpoint = self._pending_checkpoint or read_runner_checkpoint(self._load_from)
        return checkpoint["meta"].get("dataset_meta") or {}

    def _check_dataset(self, dataset: Any, is_training_set: bool) -> None:
        if is_training_set:
            check_training_dataset(self.cfg, dataset, is_resuming=self._resume)
        else:
            train_dataset = _get_loop_dataset(self._train_loop)
            check_evaluation_dataset(self.cfg, dataset, train_dataset, is_resuming=self._resume)

    def _build_param_scheduler(self, scheduler: Any, optim_wrapper: Any) -> Any:
        reached = drop_unreached_schedulers(scheduler, self.max_epochs, self.max_iters)
        return super()._build_param_scheduler(reached, optim_wrapper)

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        return super().build_evaluator(self._configure_data(evaluator))

    def build_visualizer(self, visualizer: Any = None) -> Any:
        # The config is not changed, because checkpoints carry it to machines without TensorBoard.
        return super().build_visualizer(add_tensorboard_backend(visualizer))

    def build_model(self, model: Any) -> nn.Module:
        with use_safe_loading():
            model = super().build_model(model)
        get_task(self.cfg).adapt_model(model)
        return model

    def build_message_hub(self, message_hub: dict[str, Any] | None = None) -> DeferredMessageHub:
        return DeferredMessageHub.get_instance(**{"name": self._experiment_name, **(message_hub or {})})

    def _init_model_weights(self) -> None:
        with use_safe_loading():
            super()._init_model_weights()
        restore_pretrained_backbones(unwrap_model(self.model))

    def _read_resume_checkpoint(self) -> None:
        """Read and check the checkpoint first. mmengine reads it after the sampler and the workers start."""
        if self._resume and self._load_from is None:
            self._load_from = run_on_rank_zero(lambda: find_last_checkpoint(self.cfg))
            self._resume = self._load_from is not None
        if self._resume:
            self._pending_checkpoint = read_runner_checkpoint(self._load_from)
            check_resumed_model(self, self._pending_checkpoint, self._load_from, self.batch.total)
        checkpoint = self._pending_checkpoint
        if checkpoint or self._randomness_cfg.get("diff_rank_seed"):
            # With `diff_rank_seed` the sampler draws a seed, and must draw the same one after a resume.
            seed = checkpoint["meta"]["seed"] if checkpoint else self.seed - self.rank
            self._randomness_cfg = {**self._randomness_cfg, "seed": seed}
            self.set_randomness(**self._randomness_cfg)

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self._pending_checkpoint or read_runner_checkpoint(filename)
        self._pending_checkpoint = None
        model = unwrap_model(self.model)
        if not self._is_training:
            check_tested_checkpoint(self, checkpoint, filename, _get_loop_dataset(self._test_loop))
        if original_total_batch := self.cfg.get("rehearse_resume_with_batch"):  # --smoke-test --resume
            check_resumed_model(self, checkpoint, filename, original_total_batch, self._original_config)
        if self._resume:
            check_resumed_loop(self, checkpoint, filename)
        summary = describe_loaded_weights(model, checkpoint, filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_state_dict(model, checkpoint["state_dict"])
        self.logger.info(summary)
        if self._resume:
            reuse_equal_metainfo(checkpoint["meta"], self.train_dataloader.dataset)
        self._has_loaded = True
        return checkpoint

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        if not is_main_process():
            return
        kwargs["meta"] = {
            **(kwargs.get("meta") or {}),
            FORMAT_KEY: FORMAT_VERSION,
            "total_batch": self.batch.total,
            "accumulative_counts": self.cfg.optim_wrapper.get("accumulative_counts", 1),
            "epoch_length": len(self.train_dataloader),
            FINGERPRINTS_KEY: self._training_fingerprints,
        }
        if teacher := get_teacher_identity(self):
            kwargs["meta"]["teacher"] = teacher
        if is_remote(str(out_dir)):  # object stores write files atomically
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        with replace_atomically(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(str(temporary_path.parent), temporary_path.name, *args, **kwargs)


def build_runner(cfg: Config) -> MLTRunner:
    """Build an MLTRunner from `cfg`, combined with the config's `runner_type` if it has one."""
    runner_class = cfg.get("runner_type", Runner)
    runner_class = RUNNERS.get(runner_class) if isinstance(runner_class, str) else runner_class
    if not (isinstance(runner_class, type) and issubclass(runner_class, Runner)):
        raise UsageError(
            f"runner_type must name a registered subclass of mmengine's Runner; got {cfg.runner_type!r}. "
            "Run other runner types with their toolbox's own tools."
        )
    return _combine_classes(MLTRunner, runner_class).from_cfg(cfg)


def _get_loop_dataset(loop: Any) -> Any:
    """Return the dataset of `loop`, or None while `loop` is still a config."""
    return loop.dataloader.dataset if hasattr(loop, "dataloader") else None


def _combine_classes(extension: type, user_class: type) -> Any:
    """Return a subclass in which `user_class` keeps its overrides and inherits those of `extension`."""
    return (
        extension
        if issubclass(extension, user_class)
        else type(user_class.__name__, (user_class, extension), {})
    )
