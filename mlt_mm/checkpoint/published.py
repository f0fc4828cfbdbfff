"""Published weights: a .safetensors file with a checkpoint's `meta` in its header and a hash in its name."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ..utils.errors import UsageError
from .format import FORMAT_KEY, FORMAT_VERSION

SAFETENSORS_SUFFIX = ".safetensors"
_HEADER_KEY = "mlt_mm"  # the only key: safetensors writes several in random order, which changes the hash


def serialize_safetensors(state: Mapping[str, torch.Tensor], meta: dict) -> bytes:
    """Return a .safetensors file of `state`, with `meta` and the hashes of both in its header."""
    # Cloned, because safetensors rejects tensors that are non-contiguous or share memory.
    tensors = {key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}
    meta = {
        **meta,
        FORMAT_KEY: FORMAT_VERSION,
        "tensors_sha256": _compute_tensors_hash(safetensors.torch.save(tensors)),
    }
    meta["meta_sha256"] = _compute_meta_hash(meta)
    return safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(meta, default=str)})


def read_safetensors(file: Path) -> dict[str, Any]:
    """Return a published `file` as a checkpoint, after verifying its hashes, and others as a state dict."""
    with safetensors.safe_open(file, "pt") as reader:
        header = (reader.metadata() or {}).get(_HEADER_KEY)
    content = file.read_bytes()
    state = safetensors.torch.load(content)
    if header is None:
        return state
    meta = json.loads(header)
    if meta.pop("meta_sha256", None) not in (None, _compute_meta_hash(meta)):  # older files lack it
        raise UsageError(f"{file} is damaged: its header does not have the recorded hash. Download it again.")
    if meta["tensors_sha256"] != _compute_tensors_hash(content):
        raise UsageError(
            f"{file} is damaged: its tensors do not have the hash that it records. Download it again."
        )
    return {"state_dict": state, "meta": meta}


def _compute_tensors_hash(content: bytes) -> str:
    """Hash the tensor data in `content`, which follows the 8-byte header length and the header."""
    return hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()


def _compute_meta_hash(meta: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(meta, default=str).encode()).hexdigest()
