"""A hook that checks that the backbone has pretrained weights."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ...checkpoint.layouts import extract_weights, select_by_prefix
from ...models.backbone import MLT
from ...utils.errors import UsageError
from ...weights import (
    FIRST_KEY,
    PARTIAL_LOAD_REMEDY,
    load_matching_tensors,
    unwrap_model,
    validate_state_dict,
)
from ..pretrained import (
    MISSING_WEIGHTS_MESSAGE,
    check_frozen_stages_have_weights,
    list_init_checkpoints,
    list_weight_sources,
)


@HOOKS.register_module()
class MLTPretrainedHook(Hook):
    """Stops a run whose backbone would unintentionally keep random weights, in whole or in part.

    Args:
        required: Whether the recipe needs pretrained weights.
        from_scratch: Train without them. The backbone's BatchNorm then trains even under `norm_eval`, as it
            has no statistics to preserve. Checkpoints record the value, so a resumed run needs no flag.
    """

    def __init__(self, required: bool = True, from_scratch: bool = False) -> None:
        self.required = required
        self.from_scratch = from_scratch

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["from_scratch"] = self.from_scratch

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        backbone = getattr(unwrap_model(runner.model), "backbone", None)
        source = runner.cfg.get("load_from") or "the checkpoint"
        state = select_by_prefix("backbone.", extract_weights(checkpoint, source).state)
        has_other_init = self.from_scratch or list_init_checkpoints(runner.cfg)
        if runner.cfg.get("resume"):
            self.from_scratch = checkpoint.get("meta", {}).get("from_scratch", self.from_scratch)
        elif isinstance(backbone, MLT) and (FIRST_KEY in state or not has_other_init):
            # The heads in `load_from` need not match, but a backbone from it must be complete.
            if backbone.partial_load and FIRST_KEY in state:
                runner.logger.info(load_matching_tensors(backbone, state, source))
                # The Runner loads the checkpoint next, and would also take the biases of resized layers.
                checkpoint.get("state_dict", checkpoint).update(backbone.state_dict(prefix="backbone."))
            else:
                validate_state_dict(backbone, state, source, PARTIAL_LOAD_REMEDY)
            self.from_scratch = False

    def before_train(self, runner: Runner) -> None:
        if self.from_scratch:
            check_frozen_stages_have_weights(runner.cfg)  # under a toolbox's own train.py
            unwrap_model(runner.model).backbone.norm_eval = False
            runner.logger.info("This run started from random weights, so the backbone's BatchNorm trains.")
        elif self.required and not list_weight_sources(runner.cfg):
            raise UsageError(MISSING_WEIGHTS_MESSAGE)
