"""Cut an op's work into blocks that fit a cache, and share them among threads.

Deriving an error takes dozens of passes over each element, and memory would bound them all.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from mixr.dialects import migraphx as mx

BLOCK = 1 << 15
"""About this many elements of an operand make one block."""
FEWEST_BLOCKS = 8
R = TypeVar("R")
BlockIndexer = Callable[[tuple[int, ...]], tuple[slice, ...]]
"""Gives the index of a block in an operand, or in the result, of some shape."""


def find_blocked_axis(op: mx.TensorOp, shape: tuple[int, ...]) -> int | None:
    """Find the axis along which to cut an op whose operands broadcast to a shape, if it pays."""
    if np.prod(shape) < FEWEST_BLOCKS * BLOCK or any(x.rank != len(shape) for x in op.inputs):
        return None
    if not isinstance(op, mx.ElementwiseOp | mx.ReduceOp | mx.SoftmaxOp):
        return None
    whole = () if isinstance(op, mx.ElementwiseOp) else op.along
    axes = [axis for axis in range(len(shape)) if axis not in whole and shape[axis] > 1]
    enough = (axis for axis in axes if shape[axis] * BLOCK * 4 >= np.prod(shape))
    return next(enough, max(axes, key=shape.__getitem__, default=None))


def map_blocks(function: Callable[[BlockIndexer], R], shape: tuple[int, ...], axis: int) -> list[R]:
    step = max(1, BLOCK * shape[axis] // int(np.prod(shape)))

    def run(start: int) -> R:
        def cut(own: tuple[int, ...]) -> tuple[slice, ...]:
            return (*[slice(None)] * axis, slice(start, start + step)) if own[axis] > 1 else ()

        with np.errstate(all="ignore"):
            return function(cut)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(run, range(0, shape[axis], step)))
