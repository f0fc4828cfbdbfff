"""Enables the folded weights of `ops/folded.py`, for models that only run inference."""

from typing import TypeVar

from torch import nn

from .execution.fold_cache import SUPPORTS_FOLDING, FoldCache
from .trunk import Stage

Model = TypeVar("Model", bound=nn.Module)


def fold_for_inference(model: Model) -> Model:
    """Let each MLT stage in `model` cache folded weights for float32 inference on a CPU. Return `model`.

    The modules and the state dict do not change. A stage folds its weights in the first forward pass that
    can use them, and again after any change to its tensors. Every other forward pass runs as before,
    as do all of them before torch 2.11 or without oneDNN.
    """
    for stage in model.modules():
        if SUPPORTS_FOLDING and isinstance(stage, Stage):
            stage.executor.fold_cache = FoldCache()
            for tensor in (*stage.parameters(), *stage.buffers()):
                # The cache cannot detect a write to memory that belongs to a file or a numpy array.
                if not tensor.untyped_storage().resizable() and not tensor.is_shared():
                    tensor.data = tensor.detach().clone()
    return model
