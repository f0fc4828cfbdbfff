"""The --teacher options, and the check that a resumed run keeps its teacher.

The teachers themselves are in `mlt_mm.distill`.
"""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from ..tasks import get_task
from ..utils.errors import UsageError
from ..weights import unwrap_model

_SOFT_LABEL_HOOK_TYPE = "mlt_mm.distill.soft_labels.SoftLabelHook"


def set_teacher(cfg: Config, name: str | None, weights: str | None) -> None:
    """Apply `--teacher` and `--teacher-weights`."""
    if name is None:
        if weights:
            raise UsageError("--teacher-weights needs the architecture too, as in --teacher resnet50.")
        return
    teacher = {"name": name, "weights": weights}
    if "teacher" in cfg.model:
        cfg.model.teacher = teacher
    elif get_task(cfg).supports_soft_labels(cfg):
        cfg.merge_from_dict(
            {"default_hooks.teacher.type": _SOFT_LABEL_HOOK_TYPE, "default_hooks.teacher.teacher": teacher}
        )
    else:
        raise UsageError(
            "--teacher is for classifiers and for configs/distill. Distill a backbone with the latter, and "
            "pass the result to this config as --pretrained."
        )


def get_teacher_identity(runner: Runner) -> dict[str, str] | None:
    """Return the name and SHA-256 hash of the teacher that the model or a hook uses, if there is one."""
    owners = [unwrap_model(runner.model), *runner.hooks]
    return next(
        (owner.teacher_identity for owner in owners if hasattr(type(owner), "teacher_identity")), None
    )


def check_same_teacher(runner: Runner, meta: Mapping[str, Any], source: str) -> None:
    """Raise if the checkpoint `source`, whose metadata is `meta`, was trained with another teacher."""
    stored, current = meta.get("teacher") or {}, get_teacher_identity(runner) or {}
    if stored.get("sha256") != current.get("sha256"):
        raise UsageError(
            f"{source} was trained with {_describe_teacher(stored)}, and this run has "
            f"{_describe_teacher(current)}. Resume with the same --teacher, or pass the file as "
            "--pretrained to a run in another --work-dir."
        )


def _describe_teacher(teacher: Mapping[str, str]) -> str:
    return f"the teacher {teacher['name']} (fingerprint {teacher['sha256'][:8]})" if teacher else "no teacher"
