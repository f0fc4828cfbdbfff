"""The user's choice of execution path, which all stages of a backbone share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ...utils.choices import BACKENDS
from ..spec import check_choice

LOGGER = logging.getLogger("mlt_mm")
# The settings whose fast path 'auto' selects. Add one once it has passed `make gpu-check`, and was faster.
VERIFIED_SETTINGS: frozenset[str] = frozenset()


@dataclass
class ExecutionSettings:
    backend: str = "auto"
    cuda_graphs: bool | str = "auto"
    log: Callable[[int, str], None] = LOGGER.log
    _logged_messages: set[str] = field(default_factory=set, repr=False)

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)
        check_choice("cuda_graphs", self.cuda_graphs, ("auto", True, False))

    def find_opt_out(self, setting: str) -> str | None:
        """Return the reason why `setting` ('backend' or 'cuda_graphs') disables its fast path, or None."""
        value = getattr(self, setting)
        if value == "auto":
            return None if setting in VERIFIED_SETTINGS else f"{setting}='auto' awaits verification on a GPU"
        return None if self.is_required(setting) else f"{setting}={value!r}"

    def is_required(self, setting: str) -> bool:
        return getattr(self, setting) in ("triton", True)

    def log_once(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            self.log(level, message)
