"""GELU for use inside kernels. Its instruction count, not memory, limits CIM's speed."""

import triton
import triton.language as tl
from triton.language import tensor

# The interpreter cannot run inline assembly.
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def compute_gelu(x: tensor) -> tuple:
    """Return GELU (erf form) and its derivative. Abramowitz and Stegun's 26.2.17 gives the CDF to 1e-7."""
    denominator, exponent = 1.0 + 0.2316419 * tl.abs(x), -0.7213475204 * x * x
    if _IS_INTERPRETED:
        t, gaussian = 1.0 / denominator, tl.exp2(exponent)
    else:  # one instruction each; Triton's own forms add several to handle subnormal numbers
        t = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1
        )
        gaussian = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [exponent], tl.float32, True, 1
        )
    polynomial = 0.127414796 + t * (
        -0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))
    )
    tail = gaussian * t * polynomial  # the CDF at -|x|
    return tl.maximum(x, 0.0) - tl.abs(x) * tail, tl.where(
        x < 0, tail, 1.0 - tail
    ) + 0.3989422804 * x * gaussian
