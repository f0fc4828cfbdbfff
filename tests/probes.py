"""Hooks and transforms that test configs add to real runs, to record their behavior or to inject faults."""

import json
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from pathlib import Path

import torch
from mmengine.hooks import Hook, IterTimerHook
from mmengine.logging import MMLogger
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import HOOKS, OPTIM_WRAPPERS, TRANSFORMS
from torch.overrides import TorchFunctionMode

from mlt_mm.weights import unwrap_model


def append_record(file, record):
    with Path(file).open("a") as out:
        out.write(json.dumps(record) + "\n")


def read_records(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@HOOKS.register_module()
class Trace(Hook):
    """Writes each step's learning rate and images to WORK_DIR/trace.RANK."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        micro_batches = data_batch if isinstance(data_batch, list) else [data_batch]
        images = [
            Path(sample.img_path).name
            for micro_batch in micro_batches
            for sample in micro_batch["data_samples"]
        ]
        learning_rate = runner.optim_wrapper.get_lr()["lr"][0]
        step = dict(step=runner.iter, index=batch_idx, lr=learning_rate, images=images)
        append_record(Path(runner.work_dir, f"trace.{runner.rank}"), step)


@HOOKS.register_module()
class RecordScores(Hook):
    """Writes a classifier's scores for each validation batch to WORK_DIR/scores."""

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        append_record(Path(runner.work_dir, "scores"), [sample.pred_score.tolist() for sample in outputs])


class HostReadRecorder(TorchFunctionMode):
    """Records the callers that read a tensor's value. On a GPU, torch reports each synchronization itself."""

    def __init__(self):
        super().__init__()
        self.callers = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
            and not torch.cuda.is_available()
        ):
            self.record_caller()
        return function(*args, **(kwargs or {}))

    def record_caller(self, message="synchronizing", *_):
        stack = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        is_delayed = stack[-1].name == "read"
        is_exempt = any("/mmpretrain/" in frame.filename for frame in stack)  # reads inside the toolbox
        if "synchronizing" in str(message) and not (is_delayed or is_exempt):
            self.callers.append([f"{frame.filename}:{frame.lineno}" for frame in stack[-3:]])


@HOOKS.register_module()
class RecordHostReads(Hook):
    """Writes the reads of each whole iteration, hooks included, to `host_reads`."""

    def before_train(self, runner):
        run_iter = runner.train_loop.run_iter

        def run_recorded(*args):
            with HostReadRecorder() as recorder, warnings.catch_warnings():
                warnings.simplefilter("always")
                warnings.showwarning = recorder.record_caller
                set_sync_debug_mode("warn")
                run_iter(*args)
                set_sync_debug_mode("default")
            append_record("host_reads", recorder.callers)

        runner.train_loop.run_iter = run_recorded


def set_sync_debug_mode(mode):
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode(mode)


@TRANSFORMS.register_module()
class RecordReads:
    def __call__(self, sample):
        append_record("reads", Path(sample["img_path"]).name)
        return sample


@TRANSFORMS.register_module()
class EmitWarnings:
    """Warns at every sample, as a library would. One warning differs between ranks."""

    def __call__(self, sample):
        warnings.warn("a common warning", stacklevel=1)
        warnings.warn(f"a warning of rank {os.environ.get('RANK', 0)}", stacklevel=1)
        MMLogger.get_current_instance().warning("a logged warning")
        return sample


@TRANSFORMS.register_module()
class SignalSpawnedWorker:
    """Unpickled before a worker's `worker_init_fn`, and deleted as its interpreter shuts down."""

    def __init__(self):
        self.command = None

    def __setstate__(self, _):
        self.command, self.run = f"kill {os.getpid()}", os.system
        self.run(self.command)
        read_records.retained_transform = self  # so that it outlives the worker's loop

    def __del__(self):
        if self.command:
            self.run(self.command)

    def __call__(self, sample):
        return sample


@HOOKS.register_module()
class Fault(Hook):
    """Injects the fault `kind` at `step` (from 0), or in the validation after it, except after a resume."""

    def __init__(self, kind, step, rank=0, steps=1, in_validation=False):
        self.kind, self.rank, self.in_validation = kind, rank, in_validation
        self.steps = range(step, step + steps)

    def before_train(self, runner):
        self.is_enabled = runner.rank == self.rank and not runner.cfg.resume
        if self.kind.startswith("nan"):
            stem = unwrap_model(runner.model).backbone.stages[0].embedding.conv1
            if self.kind == "nan":
                stem.register_forward_hook(lambda module, _, out: out * self._get_multiplier(runner, module))
            else:
                stem.weight.register_hook(lambda grad: grad * self._get_multiplier(runner, stem))

    def _get_multiplier(self, runner, module):
        return torch.nan if self.is_enabled and module.training and runner.iter in self.steps else 1

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if self.is_enabled and not self.in_validation and runner.iter in self.steps:
            self._inject(runner)

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if self.is_enabled and self.in_validation and runner.iter - 1 in self.steps:
            self._inject(runner)

    def _inject(self, runner):
        name, _, target = self.kind.upper().partition("_")
        if self.kind in ("sigterm", "sigint"):
            os.kill(os.getpid(), signal.Signals[name])
        elif target == "LAUNCHER":
            os.kill(os.getppid(), signal.Signals[name])
            time.sleep(1)
        elif self.kind == "sigterm_workers":  # from a third process: workers exit silently on their parent's
            pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            os.system(f"kill {' '.join(map(str, pids))}; sleep 0.5")
        elif self.kind == "raise":
            raise ValueError("a planted fault")
        elif self.kind == "corrupt_weights":
            next(runner.model.parameters()).data.fill_(torch.nan)
        elif self.kind == "kill_in_save":
            from mmengine.fileio import LocalBackend

            def write_half_and_kill(_, content, path):
                Path(path).write_bytes(content[: len(content) // 2])
                os.kill(os.getpid(), signal.SIGKILL)

            LocalBackend.put = write_half_and_kill


@HOOKS.register_module()
class Scores(Hook):
    """Replaces the score of the validation after each of the given steps."""

    priority = "HIGHEST"

    def __init__(self, by_step):
        self.by_step = dict(by_step)

    def after_val_epoch(self, runner, metrics=None):
        metrics["accuracy/top1"] = self.by_step[runner.iter]


@HOOKS.register_module()
class ScriptedTimer(IterTimerHook):
    """Reports steps of one second, each after the next of `waits`."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def _before_iter(self, runner, batch_idx, data_batch=None, mode="train"):
        pass

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        wait = self.waits[runner.iter % len(self.waits)]
        runner.message_hub.update_scalars({"train/data_time": wait, "train/time": wait + 1})


@OPTIM_WRAPPERS.register_module()
class ScaledOnCPU(AmpOptimWrapper):
    """mmengine's float16 wrapper with torch's CPU scaler, and the arithmetic left in float32."""

    def __init__(self, loss_scale, **kwargs):
        OptimWrapper.__init__(self, **kwargs)
        self.loss_scaler = torch.amp.GradScaler("cpu", **loss_scale)
        self._scale_update_param = None

    optim_context = OptimWrapper.optim_context
