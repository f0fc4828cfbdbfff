"""Lets the standard Runner of a toolbox's script run several ranks on a machine without a GPU.

Needed by: mmengine 0.10 and its onedl fork, whose launchers select a GPU, and pass it to the model wrapper.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmengine.device import get_device
from mmengine.runner import Runner


@contextmanager
def allow_cpu_ranks(
    init_distributed: Callable[[str, dict[str, Any]], None], wrap_for_cpu: Callable[..., Any]
) -> Iterator[None]:
    """The arguments are the functions of `mlt_mm.engine.launch`, which this package may not import."""
    setup_env, wrap_model = Runner.setup_env, Runner.wrap_model

    def setup_cpu_env(runner: Runner, env_cfg: dict[str, Any]) -> None:
        if get_device() == "cpu":
            init_distributed(runner.launcher, env_cfg)
        setup_env(runner, env_cfg)

    def wrap_cpu_model(runner: Runner, model_wrapper_cfg: dict[str, Any] | None, model: Any) -> Any:
        if runner.distributed and get_device() == "cpu":
            return wrap_for_cpu(model, model_wrapper_cfg, runner.cfg)
        return wrap_model(runner, model_wrapper_cfg, model)

    with patch.multiple(Runner, setup_env=setup_cpu_env, wrap_model=wrap_cpu_model):
        yield
