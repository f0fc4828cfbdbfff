"""The operators of a stage, and their implementations.

`TorchOps` defines them, and runs anywhere. `tiled.TiledOps` runs them on a CPU's large feature maps, and
`fused.TritonOps` on a GPU in half precision. `folded.FoldedOps` runs inference on a CPU, after
`fold_for_inference`. `nn.execution` selects one for each call.
"""

from .reference import TORCH_OPS, FeatureMap, TorchOps

__all__ = ["TORCH_OPS", "FeatureMap", "TorchOps"]
