"""This module vectorizes loads and stores: it finds the widest vectors that an index map allows.

A schedule gives the offset as an expression over register axes. With a register axis j of extent 8,
a load of f32 from `8*thread + j` becomes two 16-byte vectors on a GPU. A load from `8*j + thread`
becomes eight scalar loads.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra import sizes
from mixr.algebra.index import Expr, Predicate, num_points
from mixr.dialects.syntax import dtype_of
from mixr.dtypes import DType
from mixr.schedules.builder import (
    Axes,
    Builder,
    RegisterAxis,
    Value,
    enumerate_coordinates,
    flatten_coordinates,
    sort_axes,
    split_static,
)

GPU_VECTOR_BYTES = 16
"""This is the size of a GPU thread's widest load, store or cp.async."""


@dataclass(frozen=True)
class _VectorAccess:
    """An access moves some vectors of one width. Vector i starts at `index + offsets[i]`."""

    elements: Any
    """For each element moved, in order, this has its number in the register array."""
    positions: Any
    """For each element of the register array, this has its place among those moved."""
    index: Value
    offsets: list[int]
    mask: Value | None


class LoadedVectors(NamedTuple):
    """A load gives its elements in the order of memory. To reorder them may take instructions."""

    value: Value
    positions: list[int]
    axes: Axes

    def arrange(self) -> Value:
        return self.value.shuffle(self.positions, self.axes)


class Memory:
    """This class emits a builder's loads and stores.

    By default it follows a GPU's rules: a vector is aligned, has at most 16 bytes, and is under one
    mask bit. With `vector_bytes` it follows a CPU's: a vector may be that long, need not be aligned,
    and is masked lane by lane.
    """

    def __init__(self, b: Builder, vector_bytes: int | None = None):
        self.b = b
        self.needs_alignment = vector_bytes is None
        self.vector_bytes = vector_bytes or GPU_VECTOR_BYTES

    def load(self, buffer: SSAValue, offset: Expr, predicate: Predicate = ()) -> Value:
        """Load a register array. It has zeros where the predicate is false."""
        return self.load_vectors(buffer, offset, predicate).arrange()

    def load_vectors(
        self, buffer: SSAValue, offset: Expr, predicate: Predicate = (), transposed: bool = False
    ) -> LoadedVectors:
        """Do as `load`, but leave the order. `transposed` asks for `simt.load_transposed`."""
        axes = self._find_axes(offset, predicate)
        access = self._vectorize(dtype_of(buffer.type), offset, predicate, axes)
        assert access is not None
        moved = sort_axes([RegisterAxis("moved", len(access.elements))])
        if transposed:
            loaded = self.b.load_transposed(buffer, access.index, access.offsets, moved)
        else:
            loaded = self.b.load(buffer, access.index, access.offsets, moved, access.mask)
        return LoadedVectors(loaded, access.positions.tolist(), axes)

    def store(
        self, value: Value, buffer: SSAValue, offset: Expr, predicate: Predicate = ()
    ) -> None:
        """Store the elements of a register array for which the predicate is true."""
        value = value.broadcast(self._find_axes(offset, predicate))
        if access := self._vectorize(value.dtype, offset, predicate, value.axes, drop_dead=True):
            moved = _pick_elements(value, access.elements)
            self.b.store(moved, buffer, access.index, access.offsets, access.mask)

    def try_async_copy(
        self,
        buffer: SSAValue,
        offset: Expr,
        predicate: Predicate,
        tile: SSAValue,
        tile_offset: Expr,
        direct: bool = False,
    ) -> bool:
        """Start a cp.async into shared memory. Return False if it cannot go by 16-byte vectors.

        With `direct` it is a `simt.direct_load`, and `tile_offset` is that of the wave's first lane.
        """
        dtype, axes = dtype_of(buffer.type), self.b.axes_of(tile_offset)
        source = self._vectorize(dtype, offset, predicate, axes)
        destination = self._vectorize(dtype, tile_offset, (), axes)
        assert source and destination
        width, count = GPU_VECTOR_BYTES // dtype.bytes, num_points(axes)
        if len(source.elements) != count:
            return False
        if len(source.offsets) * width != count or len(destination.offsets) * width != count:
            return False
        # Each side has its own order of vectors. A source vector must fill one of the tile's.
        places = destination.positions[source.elements].reshape(-1, width)
        filled = places[:, 0] // width
        if (places != filled[:, None] * width + np.arange(width)).any():
            return False
        tile_index = destination.index
        if tile_index.axes:
            tile_index = _pick_elements(tile_index, filled)
        start = self.b.direct_load if direct else self.b.async_copy
        start(
            buffer,
            source.index,
            source.offsets,
            tile=tile,
            tile_index=tile_index,
            tile_offsets=[destination.offsets[i] for i in filled],
            mask=source.mask,
        )
        return True

    def _find_axes(self, offset: Expr, predicate: Predicate) -> Axes:
        """Return the register axes along which an access's offset or predicate varies."""
        indices = offset, *(check.index for check in predicate)
        return sort_axes(axis for index in indices for axis in self.b.axes_of(index))

    def _vectorize(
        self, dtype: DType, offset: Expr, predicate: Predicate, axes: Axes, drop_dead: bool = False
    ) -> _VectorAccess | None:
        """Sort an array's elements by address, and cut them into the widest vectors possible.

        With `drop_dead`, elements whose predicate is never true are left out. The result is None
        if that leaves none.
        """
        coordinates, count = enumerate_coordinates(axes), num_points(axes)
        mask_classes, is_live = self._classify_masks(predicate, axes)
        static, dynamic = split_static(offset)
        bases = flatten_coordinates(self.b.axes_of(dynamic), coordinates, count)
        starts = np.zeros(count, np.int64) + static.evaluate(coordinates)

        # The elements of a vector agree in the columns before `starts`.
        if self.needs_alignment:
            columns, start_column = [bases, *mask_classes, starts], 1 + len(mask_classes)
        else:
            columns, start_column = [bases, starts, *mask_classes], 1
        kept = np.flatnonzero(is_live) if drop_dead else np.arange(count)
        if not len(kept):
            return None
        keys, first, positions = np.unique(
            np.stack(columns, axis=1)[kept], axis=0, return_index=True, return_inverse=True
        )
        elements = kept[first]

        width = self.vector_bytes // dtype.bytes
        while not self._forms_vectors(keys[:, : start_column + 1], width, dynamic.alignment):
            width //= 2
        leaders = elements[::width]
        index, mask = self.b.index(dynamic), None
        if index.axes:
            index = _pick_elements(index, bases[leaders])
        if predicate:
            holds = self.b.test_predicate(predicate)
            masked = leaders if self.needs_alignment else elements
            bits = flatten_coordinates(holds.axes, coordinates, count)[masked]
            mask = _pick_elements(holds, bits if len(set(bits)) > 1 else bits[:1])
        return _VectorAccess(elements, positions.reshape(-1), index, starts[leaders].tolist(), mask)

    def _classify_masks(self, predicate: Predicate, axes: Axes) -> tuple[list[Any], Any]:
        """Return columns of numbers in which elements agree only if they share a mask bit.

        That holds whatever the thread: if the limit n and the dynamic part are both multiples of g,
        then `dynamic + static < n` depends only on static // g. The second result tells for each
        element whether its predicate can be true at all.
        """
        coordinates, count = enumerate_coordinates(axes), num_points(axes)
        classes, is_live = [], np.ones(count, bool)
        for check in predicate:
            static, dynamic = split_static(check.index)
            at = np.zeros(count, np.int64) + static.evaluate(coordinates)
            low, high = dynamic.bounds
            is_live &= ~_holds_for_each(-1 - high, -at) & ~_holds_for_each(low - check.limit, at)
            always_holds = _holds_for_each(low, at) & _holds_for_each(check.limit - 1 - high, -at)
            bucket = at // max(math.gcd(dynamic.alignment, sizes.find_multiple(check.limit)), 1)
            base = flatten_coordinates(self.b.axes_of(dynamic), coordinates, count)
            classes += [np.where(always_holds, -1, base), np.where(always_holds, 0, bucket)]
        return classes, is_live

    def _forms_vectors(self, keys: Any, width: int, base_alignment: int) -> bool:
        """Tell whether each `width` keys in turn are a vector. A key ends with its static offset."""
        if len(keys) % width:
            return False
        vectors = keys.reshape(-1, width, keys.shape[1])
        steps = vectors - vectors[:, :1]
        if steps[:, :, :-1].any() or (steps[:, :, -1] != np.arange(width)).any():
            return False
        if not self.needs_alignment:
            return True
        return base_alignment % width == 0 and not (vectors[:, 0, -1] % width).any()


def _holds_for_each(size: int, offsets: Any) -> Any:
    """Tell for each offset whether size + offset >= 0 is proved."""
    if not sizes.is_symbolic(size):
        return size + offsets >= 0
    distinct, positions = np.unique(offsets, return_inverse=True)
    return np.array([sizes.is_nonnegative(size + n) for n in distinct.tolist()])[positions]


def _pick_elements(value: Value, elements: Any) -> Value:
    return value.shuffle(elements, sort_axes([RegisterAxis("moved", len(elements))]))
