"""Extensions of mmengine's Runner. Importing this package registers them."""

from . import runner
from .hooks import pretrained as pretrained_hook
from .optim import amp, constructor

__all__ = ["amp", "constructor", "pretrained_hook", "runner"]
