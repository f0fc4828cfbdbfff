"""Packs a stage's parameters into one buffer, to cast them once. Autocast would cast each, in both passes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors

Group = list[Tensor]  # parameters that one kernel reads, in the order in which it expects them


class PackedWeights(NamedTuple):
    """One module's groups, each as a flat tensor in two precisions. The copies are outside autograd."""

    groups: list[Group]
    float32: Sequence[Tensor]
    low_precision: Sequence[Tensor]


@torch.no_grad()
def pack_stage(stage: Any, dtype: torch.dtype) -> dict[nn.Module, PackedWeights]:
    groups = {stage.position: [_group(stage.position.conv)]}
    for block in stage.blocks:
        groups |= {block.attention: _group_shsa(block.attention), block.ffn: _group_cim(block.ffn)}
        groups |= {norm: [_group(norm)] for norm in (block.norm1, block.norm2)}
    all_groups = [group for module_groups in groups.values() for group in module_groups]
    flat = torch.cat([parameter.reshape(-1) for group in all_groups for parameter in group])
    sizes = [sum(map(Tensor.numel, group)) for group in all_groups]
    float32, low_precision = (
        flat.to(precision).split_with_sizes(sizes) for precision in (torch.float32, dtype)
    )
    packed, start = {}, 0
    for module, module_groups in groups.items():
        end = start + len(module_groups)
        packed[module] = PackedWeights(module_groups, float32[start:end], low_precision[start:end])
        start = end
    return packed


def unpack_gradients(gradients: Iterable[Tensor], groups: Iterable[Group]) -> list[Tensor]:
    """Return each parameter's gradient, as a view of its group's flat gradient."""
    pairs = zip(gradients, groups, strict=True)
    return [view for gradient, group in pairs for view in _unflatten_dense_tensors(gradient.view(-1), group)]


def _group(*layers: Any) -> Group:
    return [parameter for layer in layers for parameter in (layer.weight, layer.bias)]


def _group_shsa(shsa: Any) -> list[Group]:
    keys_values = [shsa.k.weight, shsa.v.weight, shsa.k.bias, shsa.v.bias]  # one linear layer
    return [
        _group(shsa.compress),
        _group(*shsa.iie.values()),
        _group(shsa.norm),
        _group(shsa.q),
        keys_values,
        _group(shsa.recover),
    ]


def _group_cim(cim: Any) -> list[Group]:
    branches = cim.point, cim.conv3, cim.conv5, cim.pool
    expand, reduce = [branch.expand for branch in branches], [branch.reduce for branch in branches]
    return [_group(*expand), _group(*cim.conv3.convs, *cim.conv5.convs), _group(*reduce)]
