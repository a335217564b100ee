"""Choose the strides of a value that passes between kernels."""

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from mixr.algebra.index import packed_strides
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped

Images = Mapping[SSAValue, int]
"""Each image maps to the number of its channel axes, which follow its batch. That is mostly 1."""


def find_images(ops: Sequence[mx.TensorOp]) -> Images:
    """Return what convolutions read and make, and what follows with its batch and its pixels in place.

    An image that is regrouped, as for a group norm, is an image again once it has its pixels back.
    """
    images: dict[SSAValue, int] = {}
    former_shapes: dict[SSAValue, tuple[int, ...]] = {}
    for op in ops:
        if isinstance(op, mx.AnyConvolutionOp):
            images |= {op.lhs: 1, op.result: 1}
            continue
        if op.type.rank <= 2 or isinstance(op, mx.TransposeOp | mx.AnyDotOp):
            continue
        regroups = isinstance(op, mx.ReshapeOp) and op.source.shape[:2] != op.type.shape[:2]
        former = next((former_shapes[x] for x in op.operands if x in former_shapes), None)
        has_image = any(images.get(x) == 1 for x in op.operands)
        if former == op.type.shape or (has_image and not regroups):
            images[op.result] = 1
        elif former := former or (op.inputs[0].shape if has_image else None):
            if channel_axes := _count_channel_axes(op.type.shape, former):
                images[op.result] = channel_axes
            if channel_axes != 1:
                former_shapes[op.result] = former
    return images


def _count_channel_axes(shape: tuple[int, ...], image: tuple[int, ...]) -> int:
    """Return how many axes of a shape lie between an image's batch and its sides, if it has those."""
    batch, _, *sides = image
    count = len(shape) - 1 - len(sides)
    return count if count > 0 and (shape[0], *shape[1 + count :]) == (batch, *sides) else 0


def choose_layout(value: SSAValue, images: Images) -> Shaped:
    """Return a value's type in memory. An image has its channels innermost."""
    type = shaped(value)
    if value in images:
        return Shaped.of(type.shape, type.dtype, _put_channels_last(type.shape, images[value]))
    return Shaped.of(type.shape, type.dtype, _find_strides_as_read(value))


def _put_channels_last(shape: tuple[int, ...], channel_axes: int) -> tuple[int, ...]:
    channels, sides = shape[1 : 1 + channel_axes], shape[1 + channel_axes :]
    batch, *inner = packed_strides((shape[0], *sides, *channels))
    return batch, *inner[len(sides) :], *inner[: len(sides)]


def _find_strides_as_read(value: SSAValue) -> tuple[int, ...] | None:
    """Return the strides that its one user's transpose makes packed, if that keeps whole lines."""
    op = value.get_user_of_unique_use()
    if not isinstance(op, mx.TransposeOp) or op.order[-1:] != (op.type.rank - 1,):
        return None
    strides = packed_strides(op.type.shape)
    return tuple(strides[op.order.index(axis)] for axis in range(len(strides)))
