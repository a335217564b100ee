"""Tell whether the reference of an imported graph agrees with the results of another runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mixr import targets
from mixr.dialects import signature
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dtypes import bf16, f16, f32, f64
from mixr.frontend.builder.tensors import BY_NUMPY
from mixr.reference.compare import Difference, measure_size
from mixr.reference.derived import MASKED
from mixr.reference.structure import find_sources
from mixr.verification.reference_run import ReferenceRun, foreign_numerics

FLOATS = tuple(dtype.numpy for dtype in (f16, bf16, f32, f64))
CLOSE_RMS, CLOSE_LARGEST = 4, 64
"""These are in epsilons of f32. The importer folds constants in it, and the evaluator partly uses it."""
ROUGH_LARGEST = 8
"""This is in epsilons of the result's type."""


def agree_closely(reference: Array, other: Any) -> bool:
    """Return whether two results differ by no more than a few roundings in f32 would make them."""
    gaps = _find_relative_gaps(reference, other) / f32.epsilon
    return bool(gaps.max(initial=0) <= CLOSE_LARGEST and measure_size(gaps)[0] <= CLOSE_RMS)


def agree_roughly(reference: Array, other: Any) -> bool:
    """Return whether two results differ by no more than a few roundings in their own type.

    A constant that the importer folded has such roundings, and no derived bound allows for them.
    """
    epsilon = BY_NUMPY[reference.dtype].epsilon if reference.dtype in FLOATS else 0.0
    gaps = _find_relative_gaps(reference, other)
    return bool(gaps.max(initial=0) <= ROUGH_LARGEST * max(epsilon, f32.epsilon))


def _find_relative_gaps(reference: Array, other: Any) -> Array:
    """Return each element's relative difference.

    An element that cancels to nearly 0 has the error of those around it, so it is measured by them.
    """
    if getattr(other, "shape", None) != reference.shape:
        return np.array(np.inf)
    other = _convert(other, reference)
    if (other == reference).all():
        return np.zeros(())
    difference = Difference(other, reference)
    if reference.dtype not in FLOATS:
        return np.where(difference.equal, 0, np.inf)
    size = np.abs(drop_non_finite(difference.expected))
    ordinary = size[(size > 0) & (size < -MASKED)]
    usual = np.quantile(ordinary, 0.25) if ordinary.size else 0.0
    with np.errstate(all="ignore"):
        return np.where(difference.equal, 0, difference.gaps / np.maximum(size, usual))


def find_difference(
    run: ReferenceRun, names: Sequence[str], *candidates: Sequence[Any]
) -> str | None:
    """Say how the first wrong result differs, taking the nearest candidate for each element."""
    nearest: list[Array] = []
    for name, reference, *arrays in zip(names, run.full_references, *candidates):
        if not (fitting := [x for x in arrays if getattr(x, "shape", None) == reference.shape]):
            return f"{name} has the shape {reference.shape}, not {getattr(arrays[0], 'shape', ())}"
        best, *others = (_convert(x, reference) for x in fitting)
        for other in others:
            is_nearer = Difference(other, reference).gaps < Difference(best, reference).gaps
            best = np.where(is_nearer, other, best)
        nearest.append(best)
    inputs = set(run.function.args[: len(signature.input_names(run.function))])
    for i, reference in enumerate(run.full_references[: len(nearest)]):
        is_folded = inputs.isdisjoint(find_sources(run.returned[i]))
        if agree_closely(reference, nearest[i]) or (
            is_folded and agree_roughly(reference, nearest[i])
        ):
            nearest[i] = reference
    if all(x is reference for x, reference in zip(nearest, run.full_references)):
        return None
    # A runtime may give fewer results than a node has. Those are then not compared.
    nearest += run.full_references[len(nearest) :]
    host = targets.host()
    for name, verdict in zip(
        names, run.judge(nearest, foreign_numerics("another runtime", host), host.name)
    ):
        if not verdict.passed:
            at, pair = verdict.worst, verdict.difference
            return f"{name} at {list(at)} is {pair.expected[at]:.7g}, not {pair.actual[at]:.7g}"
    return None


def _convert(array: Array, like: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(like.dtype)
