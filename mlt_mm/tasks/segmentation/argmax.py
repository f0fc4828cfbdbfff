"""A fast argmax over classes."""

import torch
from torch import Tensor


def compute_argmax_in_place(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)` as floats, and overwrite the 3D `scores`.

    On a CPU, torch vectorizes these operators but not `argmax`. A tie selects the lowest index in both.
    """
    last_index = scores.shape[1] - 1
    reversed_indices = torch.arange(last_index, -1, -1, dtype=scores.dtype, device=scores.device)[:, None]
    is_maximum = scores.eq_(scores.amax(1, keepdim=True))
    return last_index - is_maximum.mul_(reversed_indices).amax(1)
