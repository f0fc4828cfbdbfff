"""Reads checkpoints from files, URLs and Hub repositories without running any code that they contain."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..compat.torch_load import redirect_torch_load
from ..utils.errors import UsageError
from .format import check_format
from .hub import locate_weights
from .integrity import verify_checksums
from .published import SAFETENSORS_SUFFIX, read_safetensors
from .unpickle import UnsafePickleError, load_data, load_trusted

TRUST_VARIABLE = "MLT_TRUST_CHECKPOINT"
_last_read: ContextVar[dict[str, Any] | None] = ContextVar("last_read", default=None)


def read_checkpoint(source: str | Path) -> Any:
    """Load `source`, which `locate_weights` accepts or mmengine can fetch, onto the CPU."""
    source = str(source)
    if (cache := _last_read.get()) is None:
        cache = {}
    if source not in cache:
        cache.clear()
        checkpoint = (
            _fetch_remote(source) if is_remote(source) else _load_safely(_require_file(source), "cpu")
        )
        check_format(checkpoint, source)
        cache[source] = checkpoint
    return cache[source]


@contextmanager
def reuse_last_read() -> Iterator[None]:
    """Make consecutive calls of `read_checkpoint` with one source return one object. Do not modify it."""
    token = _last_read.set({})
    try:
        yield
    finally:
        _last_read.reset(token)


def require_checkpoint(source: str) -> None:
    if not is_remote(source):
        _require_file(source)


def is_remote(source: str) -> bool:
    """Return whether `source` is a URL, which every rank must fetch. An `hf-hub:` name is not one."""
    return "://" in source


@contextmanager
def use_safe_loading() -> Iterator[None]:
    """Restrict `torch.load`, and with it all of mmengine's loaders and the toolboxes' `init_weights`."""
    with redirect_torch_load(_load_safely):
        yield


def _require_file(source: str) -> Path:
    if not (file := locate_weights(source)).is_file():
        raise UsageError(f"There is no checkpoint file at {source}. Training saves them in --work-dir.")
    return file


def _fetch_remote(url: str) -> Any:
    if not find_spec("mmengine"):
        raise UsageError(f"Fetching {url} needs mmengine. Download the file, and pass its path.")
    from mmengine.runner.checkpoint import CheckpointLoader

    with use_safe_loading():
        return CheckpointLoader.load_checkpoint(url, map_location="cpu")


def _load_safely(f: Any, map_location: Any = None, *args: Any, **unsafe_options: Any) -> Any:
    """Load the path or stream `f`. The signature matches `torch.load`, whose other options are ignored."""
    path = Path(f) if isinstance(f, str | os.PathLike) else None
    name = str(path or "The downloaded file")
    try:
        if path and path.suffix == SAFETENSORS_SUFFIX:
            return read_safetensors(path)
        verify_checksums(path or f, name)
        return (load_trusted if path and _is_trusted(path) else load_data)(f, map_location)
    except UnsafePickleError as error:
        raise UsageError(
            f"{name} was not opened: besides tensors and plain data it contains {error}, and loading that "
            "could run code. If you trust the file's source, set this environment variable:\n"
            f"  export {TRUST_VARIABLE}={shlex.quote(str(path or 'A_LOCAL_COPY'))}"
        ) from None
    except UsageError:
        raise
    except Exception as error:  # a corrupt pickle can raise any exception, and none names the file
        raise UsageError(
            f"{name} cannot be read as a checkpoint. Check that it is a complete .pth or "
            f"{SAFETENSORS_SUFFIX} file, or use another.\nCause: {type(error).__name__}: {error}"
        ) from error


def _is_trusted(path: Path) -> bool:
    """Return whether `TRUST_VARIABLE` names `path`, or a directory that contains it."""
    trusted_path = os.environ.get(TRUST_VARIABLE)
    return bool(trusted_path and path.resolve().is_relative_to(Path(trusted_path).expanduser().resolve()))
