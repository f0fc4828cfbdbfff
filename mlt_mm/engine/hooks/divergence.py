"""Handling of non-finite steps: each is skipped, and too many consecutive ones stop the run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Adam, AdamW, Optimizer

from ...utils.dist import reduce_maximum
from ...utils.errors import UsageError
from ..deferred import DelayedReader

MAX_CONSECUTIVE_NONFINITE_STEPS = 20
_NONFINITE_STEPS_KEY = "non_finite_steps"  # message hub key: consecutive ones, up to the current step


class DivergenceHook(Hook):
    """Keeps a non-finite step from changing the weights, the optimizer state and BatchNorm's statistics.

    The decision is made on the device, to avoid a synchronization. The host counts such steps one step later.
    """

    priority = "HIGH"  # before EMA copies the statistics

    def __init__(self) -> None:
        self._step_values: list[Tensor] = []  # a step is skipped unless all are finite
        self._gradient_norms: dict[Optimizer, Tensor | None] = {}
        self._reader = DelayedReader()

    def before_train(self, runner: Runner) -> None:
        self._device = next(runner.model.parameters()).device
        wrappers = get_optim_wrappers(runner)
        self._scalers = [wrapper.loss_scaler for wrapper in wrappers if hasattr(wrapper, "loss_scaler")]
        for wrapper in wrappers:
            wrapper.optimizer.register_step_pre_hook(self._skip_nonfinite_update)
            wrapper.optimizer.register_step_post_hook(
                lambda optimizer, *_: setattr(optimizer, "found_inf", None)
            )
            if hasattr(wrapper, "clip_func"):
                wrapper.clip_func = partial(self._clip_and_record_norm, wrapper.optimizer, wrapper.clip_func)
        self._norms = [
            m for m in runner.model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats
        ]
        self._valid_statistics = torch.cat(self._get_statistics()) if self._norms else None

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        self._step_values.append(torch.as_tensor((outputs or {}).get("loss", 0.0)).detach())
        if not is_between_steps(runner):
            return
        values = [
            value.to(self._device, non_blocking=self._device.type == "cuda").reshape(())
            for value in self._step_values
        ]
        is_nonfinite, self._step_values = ~torch.stack(values).isfinite().all(), []
        for scaler in self._scalers:
            # If no loss scale makes the gradients finite, the scaler would skip every later step.
            is_nonfinite |= scaler.scale(torch.ones((), device=self._device)) < 2**-8
        is_nonfinite = reduce_maximum(is_nonfinite).to(self._device, torch.bool)
        self._restore_statistics_if(is_nonfinite)
        self._reader.submit(runner.iter, is_nonfinite)
        self.count_nonfinite_steps(runner, runner.iter)
        if self.is_last_train_iter(runner) and is_diverging(runner):
            raise _create_nonfinite_steps_error(runner, runner.iter)

    def count_nonfinite_steps(self, runner: Runner, iteration: int | None = None) -> None:
        """Count the non-finite steps that are due at `iteration`, or all pending ones if it is None."""
        for step_iteration, is_nonfinite in self._reader.read(iteration):
            nonfinite_count = runner.message_hub.get_info(_NONFINITE_STEPS_KEY, 0) + 1 if is_nonfinite else 0
            runner.message_hub.update_info(_NONFINITE_STEPS_KEY, nonfinite_count)
            if nonfinite_count >= MAX_CONSECUTIVE_NONFINITE_STEPS:
                raise _create_nonfinite_steps_error(runner, step_iteration)
            if is_nonfinite:
                runner.logger.warning(
                    f"Iteration {step_iteration + 1}: the loss or its gradient is not finite."
                )

    def _clip_and_record_norm(
        self, optimizer: Optimizer, clip: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        norm = self._gradient_norms[optimizer] = clip(*args, **kwargs)
        return norm

    def _skip_nonfinite_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Skip the update if the gradient norm is not finite. After DDP's averaging, all ranks agree."""
        norm = self._gradient_norms.pop(optimizer, None)
        if norm is None:
            grads = [
                p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
            ]
            if not grads:
                return
            norm = torch.stack(torch._foreach_norm(grads)).max()
        if not self._scalers:  # a loss scaler finds its scale by overflowing
            self._step_values.append(norm)
        is_nonfinite = ~norm.isfinite()
        is_adam = isinstance(optimizer, Adam | AdamW)
        if is_adam and all(group.get("fused") for group in optimizer.param_groups):
            # A loss scaler sets this attribute to make the fused kernel skip a step.
            found_by_scaler = getattr(optimizer, "found_inf", None)
            optimizer.found_inf = (
                is_nonfinite if found_by_scaler is None else is_nonfinite | (found_by_scaler != 0)
            ).float()
        elif is_nonfinite:  # synchronizes with the device
            optimizer.zero_grad(set_to_none=True)  # optimizers skip parameters without a gradient

    def _restore_statistics_if(self, is_nonfinite: Tensor) -> None:
        if self._valid_statistics is not None:
            statistics = self._get_statistics()
            self._valid_statistics = torch.where(is_nonfinite, self._valid_statistics, torch.cat(statistics))
            torch._foreach_copy_(
                statistics, self._valid_statistics.split([len(tensor) for tensor in statistics])
            )

    def _get_statistics(self) -> list[Any]:
        return [tensor for norm in self._norms for tensor in (norm.running_mean, norm.running_var)]


def is_diverging(runner: Runner) -> bool:
    """Return whether at least the last two steps were non-finite. Synchronizes with the device.

    One such step may come from one invalid batch. After two, the weights themselves may be the cause.
    """
    for hook in runner.hooks:
        if isinstance(hook, DivergenceHook):
            hook.count_nonfinite_steps(runner)
    return runner.message_hub.get_info(_NONFINITE_STEPS_KEY, 0) > 1


def get_optim_wrappers(runner: Runner) -> list[OptimWrapper]:
    """Return the optimizer wrappers of `runner` as a list."""
    wrapper = runner.optim_wrapper
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def is_between_steps(runner: Runner) -> bool:
    """Return False while `accumulative_counts` has accumulated only part of a gradient."""
    return all(wrapper.should_update() for wrapper in get_optim_wrappers(runner))


def check_weights_are_finite(runner: Runner) -> None:
    """Raise if a parameter is not finite or a buffer contains NaN."""
    nonfinite_names = [
        name for name, parameter in runner.model.named_parameters() if not parameter.isfinite().all()
    ]
    # Buffers such as attention masks may contain infinities.
    nonfinite_names += [name for name, buffer in runner.model.named_buffers() if buffer.isnan().any()]
    if nonfinite_names:
        raise _create_divergence_error(runner, f"{nonfinite_names[0]} is not finite", runner.iter)


def _create_nonfinite_steps_error(runner: Runner, iteration: int) -> UsageError:
    step_count = runner.message_hub.get_info(_NONFINITE_STEPS_KEY)
    symptom = f"The loss or its gradient has not been finite for {step_count} steps"
    return _create_divergence_error(runner, symptom, iteration)


def _create_divergence_error(runner: Runner, symptom: str, iteration: int) -> UsageError:
    last_checkpoint = runner.message_hub.get_info("last_ckpt")
    return UsageError(
        f"{symptom}, at iteration {iteration + 1}. "
        + (
            f"The last valid checkpoint is {last_checkpoint}. "
            if last_checkpoint
            else "There is no checkpoint yet. "
        )
        + "Lower the learning rate, set optim_wrapper.clip_grad, or check the labels; "
        "under float16, try without --amp."
    )
