"""Inputs that show whether a mutant is wrong. They owe nothing to those that `verify` draws."""

import numpy as np

import mixr
from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.verification.reference_run import ReferenceRun, allocate_poisoned_results

SCALES = 0.25, 0.5, 1, 1, 2, 4
ROUNDS, NEIGHBOURS = 3, 8
"""Each scale is drawn this many times, and each draw's error is measured on this many near it."""
NUDGE = 0.02


class Witnesses:
    """Holds inputs, the right kernels' results on them, and each element's true rounding error.

    That error is the largest by which the right kernels miss the float64 reference, on the input
    and on some near it. It is at least half of the step between the result's numbers.
    """

    def __init__(self, case, lowered, target):
        (self.function,) = functions.entry_points(mlir.parse(case.text))
        self.types, self.ranges = functions.argument_types(self.function), case.ranges
        self.program, self.random = mixr.compile(lowered, target), np.random.default_rng(15)
        self.inputs = [self._draw(scale, turn) for turn in range(ROUNDS) for scale in SCALES]
        self.results = [run(self.program, inputs) for inputs in self.inputs]
        self.errors = list(map(self._measure_errors, self.inputs, self.results))

    def _draw(self, scale, turn):
        inputs = []
        for number, type in enumerate(self.types):
            if number not in self.ranges:
                values = scale * self.random.standard_normal(type.shape)
            elif type.dtype.is_float:
                values = self.random.uniform(*self.ranges[number], type.shape)
            else:
                low, high = self.ranges[number]
                values = self.random.integers(low, high + 1, type.shape)
                if turn == 1:
                    values.flat[0], values.flat[-1] = low, high
            inputs.append(values.astype(type.dtype.numpy))
        return inputs

    def _nudge(self, x):
        if x.dtype.kind in "iu":
            return x
        return (x.astype(np.float64) * self.random.normal(1, NUDGE, x.shape)).astype(x.dtype)

    def _measure_errors(self, inputs, results):
        types = functions.result_types(self.function)
        errors = [find_half_step(x, type.dtype) for x, type in zip(results, types)]
        for near in inputs, *([self._nudge(x) for x in inputs] for _ in range(NEIGHBOURS)):
            references = ReferenceRun.for_program(self.program, self.function, near).references
            pairs = zip(run(self.program, near), references)
            gaps = (find_gaps(x, y.astype(np.float64).ravel()) for x, y in pairs)
            errors = list(map(np.maximum, errors, gaps))
        return errors

    def measure_change(self, mutant):
        """Return the most by which a mutant moves an element, over that element's true error."""
        most = 0.0
        for inputs, results, errors in zip(self.inputs, self.results, self.errors):
            for moved, right, error in zip(run(mutant, inputs), results, errors):
                gaps = find_gaps(moved, right)
                with np.errstate(all="ignore"):
                    most = max(most, np.nanmax(np.where(gaps == 0, 0, gaps / error), initial=0))
        return float(most)


def run(program, inputs):
    """Return flat results. An element that no kernel writes is NaN or -1."""
    program._device.run_poisoned(
        [x.flatten() for x in inputs], outputs := allocate_poisoned_results(program)
    )
    with np.errstate(all="ignore"):
        return [x.astype(np.float64) for x in outputs]


def find_gaps(a, b):
    with np.errstate(all="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    return np.where(np.isnan(gaps), np.inf, gaps)


def find_half_step(values, dtype):
    if not dtype.is_float:
        return np.zeros(values.shape)
    sizes = np.maximum(np.abs(np.nan_to_num(values, posinf=0, neginf=0)), float(dtype.finfo.tiny))
    return 2.0 ** np.floor(np.log2(sizes)) * dtype.epsilon / 2
