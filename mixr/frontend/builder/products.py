"""Multiply matrices, of floats or of quantized integers."""

from mixr.dtypes import DType, f32, i8, i32
from mixr.frontend.builder.lengths import broadcast_shapes
from mixr.frontend.builder.narrow_products import SIGN_BIT, Levels, multiply_levels
from mixr.frontend.builder.tensors import Tensor


def matmul(a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    """Multiply matrices by NumPy's rules for vectors and for batch axes."""
    left = a.reshape(1, *a.shape) if a.rank == 1 else a
    right = b.reshape(*b.shape, 1) if b.rank == 1 else b
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if right.rank > 2:
        right = right.broadcast((*batch, *right.shape[-2:]))
    product = left.broadcast((*batch, *left.shape[-2:])).op("dot", right, dtype=dtype)
    m = a.shape[-2:-1] if a.rank > 1 else ()
    n = b.shape[-1:] if b.rank > 1 else ()
    return product.reshape(*batch, *m, *n)


def multiply_quantized(x: Tensor, weights: Levels, scale: Tensor) -> Tensor:
    """Quantize floats to 8 bits by their own range, and multiply them exactly by integer weights.

    The result is in f32, and `scale` broadcasts to it.
    """
    x, axes = x.to(f32), range(x.rank)
    low, high = x.reduce("min", axes).op("min", 0), x.reduce("max", axes).op("max", 0)
    step = high.equals(low).select(1, (high - low) / 255)
    zero_point = (low.op("neg") / step).op("min", 255).op("nearbyint")
    levels = ((x / step).op("nearbyint") + zero_point).op("max", 0).op("min", 255)
    signed = Levels((levels - SIGN_BIT).to(i8), (zero_point.reshape() - SIGN_BIT).to(i32))
    total = multiply_levels(signed, weights)
    return total.to(f32) * (step.reshape() * scale.to(f32))
