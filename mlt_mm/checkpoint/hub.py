"""Locates published weights in the Hugging Face layout: in a local directory, or in a Hub repository.

Only `model.safetensors` is downloaded. Its header has the config and the class names.
"""

import os
import re
from pathlib import Path

from ..utils.errors import UsageError

HUB_PREFIX = "hf-hub:"
WEIGHTS_FILENAME = "model.safetensors"
REPOSITORY_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
_HUB_SOURCE = re.compile(rf"{HUB_PREFIX}({REPOSITORY_PATTERN})(?:@([^@\s]+))?", re.ASCII)


def is_hub_source(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).startswith(HUB_PREFIX)


def locate_weights(source: str, cache_directory: str | Path | None = None) -> Path:
    """Return the local file for `source`: a file, a published directory or `hf-hub:OWNER/NAME[@REVISION]`."""
    if is_hub_source(source):
        return _download_weights(source, cache_directory)
    path = Path(source).expanduser()
    return path / WEIGHTS_FILENAME if source and (path / WEIGHTS_FILENAME).is_file() else path


def pin_revision(source: str) -> str:
    """Download the `hf-hub:` name `source`, and return it with the commit hash as its revision."""
    snapshot_directory = locate_weights(source).parent  # the cache names it after the commit
    return f"{source.partition('@')[0]}@{snapshot_directory.name}"


def _download_weights(source: str, cache_directory: str | Path | None) -> Path:
    """Return the file in huggingface_hub's cache. Without a network, that is the cached revision's."""
    from huggingface_hub import hf_hub_download, utils  # imported late: most runs use local files

    if not (match := _HUB_SOURCE.fullmatch(source)):
        raise UsageError(f"{source!r} is not a name of the form {HUB_PREFIX}OWNER/NAME[@REVISION].")
    repository, revision = match.groups()
    try:
        return Path(
            hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision, cache_dir=cache_directory)
        )
    except Exception as error:  # huggingface_hub and its HTTP client each have their own types
        match error:
            case utils.RepositoryNotFoundError():
                problem = (
                    f"the repository {repository} does not exist, or you have no access to it. Check the "
                    "name. For a private or gated repository, run `hf auth login`."
                )
            case utils.RevisionNotFoundError():
                problem = (
                    f"{repository} has no branch, tag or commit {revision or 'main'}. Check the revision."
                )
            case utils.LocalEntryNotFoundError():  # a subclass of the next type
                problem = (
                    "it is not in the Hugging Face cache, and the Hub is unreachable or HF_HUB_OFFLINE is "
                    f"set. On a machine with a network, run `hf download {repository} --revision "
                    f"{revision or 'main'} --local-dir DIR`, and pass DIR."
                )
            case utils.EntryNotFoundError():
                problem = (
                    f"the repository has no {WEIGHTS_FILENAME}, and other formats are not downloaded. Use a "
                    "repository from `mlt-mm publish --hub`, or download a checkpoint and pass its path."
                )
            case _:
                problem = f"the download failed. Try again.\nCause: {type(error).__name__}: {error}"
        raise UsageError(f"{source} cannot be loaded: {problem}") from error
