"""Builds the literal reference for any setting, with an MLT's weights."""

from unittest.mock import patch

import torch
from torch import nn

from mlt_mm.benchmark import literal as literal_mlt
from mlt_mm.benchmark.ablations import build_literal_backbone
from mlt_mm.nn import stage_specs


def build_reference_model(model, **settings):
    """Return the reference with the weights of `model`, and the (model, reference) pairs of parameters."""
    specs = stage_specs(**settings)
    fields = dict(WIDTHS="width", DEPTHS="depth", RATIOS="compression_ratio", POOLS="pool_sizes")
    with patch.multiple(
        literal_mlt, **{k: [getattr(s, field) for s in specs] for k, field in fields.items()}
    ):
        reference = build_literal_backbone(specs)

    layers = []
    for spec, stage, literal_stage in zip(specs, model.stages, reference.stages, strict=True):
        *embedding, position = literal_stage[: -spec.depth]
        layers += zip(_list_layers(stage.embedding), _list_layers(*embedding), strict=True)
        layers.append((stage.position, position))
        for block, literal in zip(stage.blocks, literal_stage[-spec.depth :], strict=True):
            layers += _match_block_layers(spec, block, literal)

    for norm in (m for m in reference.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.register_forward_hook(_make_gradient_contiguous)
    reference.to(next(model.parameters()).dtype).train(model.training)
    pairs = [pair for a, b in layers for pair in zip(a.parameters(), b.parameters(), strict=True)]
    assert len(pairs) == len(list(model.parameters())) == len(list(reference.parameters()))
    with torch.no_grad():
        for a, b in layers:
            for source, target in zip(a.state_dict().values(), b.state_dict().values(), strict=True):
                target.copy_(source.reshape(target.shape))
    return reference, pairs


def _make_gradient_contiguous(norm, inputs, output):
    """At batch 1, torch's CPU BatchNorm backward misreads the reference's transposed gradients."""
    if output.requires_grad:
        output.register_hook(torch.Tensor.contiguous)


def _match_block_layers(spec, block, literal):
    if spec.attention == "mhsa":
        attention = [(block.attention, literal.shsa)]
    else:
        names = ("compress", "iie", "norm", "q", "k", "v", "recover")
        attention = [(getattr(block.attention, name), getattr(literal.shsa, name)) for name in names]
    return [*attention, (block.norm1, literal.norm1), (block.ffn, literal.cim), (block.norm2, literal.norm2)]


def _list_layers(*modules):
    return [m for module in modules for m in module.modules() if list(m.parameters(recurse=False))]


def randomize_parameters(model):
    """Randomize all tensors: the initial zero biases and uniform attention would hide folding errors."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.ndim > 1:
                tensor.normal_(std=tensor[0].numel() ** -0.5)
            elif tensor.is_floating_point():
                tensor.normal_(mean=float(name.endswith("weight")), std=0.3)
    return model
