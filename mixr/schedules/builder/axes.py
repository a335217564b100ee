"""The named axes of register arrays, which are unrolled at compile time."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from mixr.algebra.index import Expr, Var, num_points
from mixr.algebra.sizes import is_symbolic, split_constant


class RegisterAxis(Var):
    """An axis of a register array. Arrays are row-major over their axes, sorted by name."""


Axes = tuple[Var, ...]


def sort_axes(axes: Iterable[Var]) -> Axes:
    """Return the axes in an array's order, without repeats and without those of extent 1."""
    return _sort_axes(*axes)


@lru_cache(maxsize=1 << 12)
def _sort_axes(*axes: Var) -> Axes:
    return tuple(sorted({a for a in axes if a.extent > 1}, key=lambda a: (a.name, a.extent)))


def enumerate_coordinates(axes: Axes) -> dict[Var, Any]:
    """Return each axis's coordinate at every element of an array."""
    shape = [axis.extent for axis in axes]
    return dict(zip(axes, np.indices(shape).reshape(len(axes), num_points(axes))))


def flatten_coordinates(axes: Axes, coordinates: Mapping[Var, Any], count: int) -> Any:
    """Return which element of an array over `axes` is at each of `count` sets of coordinates."""
    flat = np.zeros(count, np.int64)
    for axis in axes:
        flat = flat * axis.extent + coordinates[axis]
    return flat


@lru_cache(maxsize=1 << 14)
def split_static(expr: Expr) -> tuple[Expr, Expr]:
    """Split an index into its static part (register axes and numbers) and the rest."""
    static = [t for t in expr.terms if all(isinstance(var, RegisterAxis) for var in t[0].vars)]
    if expr.is_symbolic:
        static = [(atom, k) for atom, k in static if not atom.is_symbolic and not is_symbolic(k)]
    dynamic = [term for term in expr.terms if term not in static]
    symbolic, constant = split_constant(expr.constant)
    return Expr(tuple(static), constant), Expr(tuple(dynamic), symbolic)
