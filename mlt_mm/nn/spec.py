"""The settings of the four stages (Table 1), and their validation."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import nn

NUM_STAGES = 4
# Only "base" is the paper's. The others were chosen by latency, which the high-resolution stages dominate.
# Multiples of 64 keep CIM's branches and SHSA's compressed channels multiples of 16, for tensor cores.
ARCHS = {
    "tiny": {"widths": (64, 128, 256, 512), "depths": (1, 1, 6, 2)},
    "small": {"widths": (64, 192, 384, 768), "depths": (1, 2, 6, 2)},
    "base": {"widths": (128, 256, 512, 1024), "depths": (2, 2, 6, 2)},
    "large": {"widths": (128, 256, 512, 1024), "depths": (2, 2, 10, 6)},
}
BUILTIN_MODULES = {"attention": ("shsa", "mhsa"), "ffn": ("cim", "mlp")}
MLP_RATIO = 4
COMPRESSION_RATIOS = (1, 2, 4, 8)
POOL_SIZES = ((1, 2, 4, 8, 16), (1, 2, 4, 8, 16), (1, 2, 4, 8), (1, 2, 4))

# A name in BUILTIN_MODULES, or a class or function that builds a module from the stage's StageSpec.
ModuleChoice: TypeAlias = str | Callable[..., nn.Module]


@dataclass(frozen=True)
class StageSpec:
    width: int
    depth: int
    compression_ratio: int
    pool_sizes: tuple[int, ...]
    attention: ModuleChoice
    ffn: ModuleChoice
    iie: bool
    mlp_ratio: float = MLP_RATIO
    act_layer: Callable[[], nn.Module] = nn.GELU

    @property
    def is_custom(self) -> bool:
        """Whether the blocks have modules that no fused path may replace."""
        return callable(self.attention) or callable(self.ffn) or self.act_layer is not nn.GELU


def stage_specs(
    arch: str | Mapping[str, Sequence[int]] = "base",
    *,
    attention: ModuleChoice | Sequence[ModuleChoice] = "shsa",
    ffn: ModuleChoice | Sequence[ModuleChoice] = "cim",
    mlp_ratio: float | Sequence[float] = MLP_RATIO,
    act_layer: Callable[[], nn.Module] = nn.GELU,
    iie: bool = True,
    pool_sizes: Sequence[Sequence[int]] = POOL_SIZES,
    compression_ratios: Sequence[int] = COMPRESSION_RATIOS,
) -> tuple[StageSpec, ...]:
    """Validate the settings, and return a `StageSpec` per stage."""
    sizes = get_arch_sizes(arch)
    attentions, ffns = _list_modules("attention", attention), _list_modules("ffn", ffn)
    mlp_ratios = _list_per_stage("mlp_ratio", mlp_ratio)
    if not all(type(ratio) in (int, float) and 0 < ratio < math.inf for ratio in mlp_ratios):
        raise ValueError(f"mlp_ratio must be a positive number, or one per stage; got {mlp_ratio!r}")
    if not _is_module_factory(act_layer):
        raise ValueError(f"act_layer must be a module class, such as torch.nn.ReLU; got {act_layer!r}")
    check_choice("iie", iie, (True, False))
    for name, values in {**sizes, "compression_ratios": compression_ratios}.items():
        if not _is_positive_int_sequence(values) or len(values) != NUM_STAGES:
            raise ValueError(f"{name} must be {NUM_STAGES} positive integers, one per stage; got {values!r}")
    if not (
        isinstance(pool_sizes, Sequence)
        and len(pool_sizes) == NUM_STAGES
        and all(
            _is_positive_int_sequence(levels) and len(set(levels)) == len(levels) for levels in pool_sizes
        )
    ):
        raise ValueError(
            f"pool_sizes must be {NUM_STAGES} sequences of distinct positive integers, "
            f"such as {POOL_SIZES}; got {pool_sizes!r}"
        )

    specs = tuple(
        StageSpec(
            width=sizes["widths"][index],
            depth=sizes["depths"][index],
            compression_ratio=compression_ratios[index],
            pool_sizes=tuple(pool_sizes[index]),
            attention=attentions[index],
            ffn=ffns[index],
            iie=iie,
            mlp_ratio=mlp_ratios[index],
            act_layer=act_layer,
        )
        for index in range(NUM_STAGES)
    )
    if any(spec.width % 4 or spec.width % spec.compression_ratio for spec in specs):
        raise ValueError(
            "widths must each be a multiple of 4 and of the stage's compression ratio; "
            f"got widths {sizes['widths']} with compression_ratios {compression_ratios}"
        )
    return specs


def get_arch_sizes(arch: str | Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
    """Return the `widths` and `depths` of `arch`: a name in ARCHS, or a dict that overrides 'base'."""
    if not isinstance(arch, Mapping):
        check_choice("arch, unless it is a dict of widths and depths,", arch, ARCHS)
        return {**ARCHS[arch]}
    for key in arch:
        check_choice("a key of arch", key, ARCHS["base"])
    return {**ARCHS["base"], **arch}


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    # Types are compared too, because True == 1 == 1.0.
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def _list_per_stage(name: str, value: Any) -> Sequence[Any]:
    values = value if isinstance(value, list | tuple) else [value] * NUM_STAGES
    if len(values) != NUM_STAGES:
        raise ValueError(f"{name} must be one value, or {NUM_STAGES} values, one per stage; got {value!r}")
    return values


def _list_modules(name: str, value: Any) -> Sequence[ModuleChoice]:
    choices = _list_per_stage(name, value)
    for choice in choices:
        if not _is_module_factory(choice):
            check_choice(f"{name}, unless it is a custom module,", choice, BUILTIN_MODULES[name])
    return choices


def _is_module_factory(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module)  # each block needs its own instance


def _is_positive_int_sequence(values: Any) -> bool:
    return isinstance(values, Sequence) and len(values) > 0 and all(type(v) is int and v > 0 for v in values)
