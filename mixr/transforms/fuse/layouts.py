"""Choose the strides of a value that passes between kernels."""

from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from mixr.algebra.index import packed_strides
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped


def find_images(ops: Sequence[mx.TensorOp]) -> set[SSAValue]:
    """Return what convolutions read and make, and what follows with its batch and channels in place.

    An image that is regrouped, as for a group norm, is an image again once it has its shape back.
    """
    images: set[SSAValue] = set()
    former_shapes: dict[SSAValue, tuple[int, ...]] = {}
    for op in ops:
        if isinstance(op, mx.AnyConvolutionOp):
            images |= {op.lhs, op.result}
            continue
        if op.type.rank <= 2 or isinstance(op, mx.TransposeOp | mx.AnyDotOp):
            continue
        regroups = isinstance(op, mx.ReshapeOp) and op.source.shape[:2] != op.type.shape[:2]
        former = next((former_shapes[x] for x in op.operands if x in former_shapes), None)
        if former == op.type.shape or not (regroups or images.isdisjoint(op.operands)):
            images.add(op.result)
        elif former:
            former_shapes[op.result] = former
        elif not images.isdisjoint(op.operands):
            former_shapes[op.result] = op.inputs[0].shape
    return images


def choose_layout(value: SSAValue, images: Collection[SSAValue]) -> Shaped:
    """Return a value's type in memory. An image has its channels innermost."""
    type = shaped(value)
    strides = _put_channels_last(type.shape) if value in images else _find_strides_as_read(value)
    return Shaped.of(type.shape, type.dtype, strides)


def _put_channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    batch, *spatial, channel = packed_strides((shape[0], *shape[2:], shape[1]))
    return batch, channel, *spatial


def _find_strides_as_read(value: SSAValue) -> tuple[int, ...] | None:
    """Return the strides that its one user's transpose makes packed, if that keeps whole lines."""
    op = value.get_user_of_unique_use()
    if not isinstance(op, mx.TransposeOp) or op.order[-1:] != (op.type.rank - 1,):
        return None
    strides = packed_strides(op.type.shape)
    return tuple(strides[op.order.index(axis)] for axis in range(len(strides)))
