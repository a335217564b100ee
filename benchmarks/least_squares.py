"""This fits cost models' coefficients to measured cycles, by the Levenberg-Marquardt method.

A model is ordinary Python arithmetic on its coefficients. It is differentiated by running it on dual
numbers, so the formula that is fitted is the very one that the compiler uses.

The unknowns are the coefficients' logarithms, which keeps them positive. The errors are those of the
times' logarithms, so a short kernel counts as much as a long one. Models whose schedules compete for
one kernel are fitted together, so that their estimates can be compared.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from mixr.schedules.common.space import CycleEstimate
from mixr.targets.costs import CostModel

COMMON_ERROR_WEIGHT = 0.5
"""An error that all of a problem's schedules share changes no choice, so it counts only this much."""
OUTLIER = 0.1
"""Beyond this size, an error counts by its size and not by its square."""
LAUNCH_CYCLES = 3000.0
"""This is the first guess at the time of an empty kernel."""
MAX_ITERATIONS = 60


class Dual:
    """A dual number is a value with its gradient. It compares by its value, so `max` works."""

    __slots__ = "value", "gradient"
    __array_ufunc__ = None  # A NumPy scalar must leave the operation to this class.

    def __init__(self, value: float, gradient: Any = 0.0):
        self.value, self.gradient = value, gradient

    def __add__(self, other: "Dual | float") -> "Dual":
        if isinstance(other, Dual):
            return Dual(self.value + other.value, self.gradient + other.gradient)
        return Dual(self.value + other, self.gradient)

    def __mul__(self, other: "Dual | float") -> "Dual":
        if isinstance(other, Dual):
            gradient = self.gradient * other.value + other.gradient * self.value
            return Dual(self.value * other.value, gradient)
        return Dual(self.value * other, self.gradient * other)

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: float) -> "Dual":
        return Dual(self.value**exponent, self.gradient * (exponent * self.value ** (exponent - 1)))

    def __sub__(self, other: "Dual | float") -> "Dual":
        return self + other * -1

    def __rsub__(self, other: float) -> "Dual":
        return self * -1 + other

    def __truediv__(self, other: "Dual | float") -> "Dual":
        return self * other**-1.0

    def __rtruediv__(self, other: float) -> "Dual":
        return self**-1.0 * other

    def __lt__(self, other: "Dual | float") -> bool:
        return self.value < (other.value if isinstance(other, Dual) else other)

    def __gt__(self, other: "Dual | float") -> bool:
        return self.value > (other.value if isinstance(other, Dual) else other)


@dataclass(frozen=True)
class Sample:
    """One schedule took `cycles`."""

    estimate: CycleEstimate
    cycles: float

    @property
    def parts(self) -> tuple[CycleEstimate, ...]:
        return self.estimate, *self.estimate.further

    def compute(self, models: "Models") -> Any:
        """Return its estimate under these coefficients, and the stored ones of other models."""
        return sum(x.compute(models.get(x.costs.NAME, x.costs)) for x in self.parts)


Problems = Sequence[Sequence[Sample]]
Models = Mapping[str, CostModel]
"""Each model is under its name."""


@dataclass(frozen=True)
class Fit:
    """A kernel is predicted to take `clock_ratio * estimate + launch_cycles`.

    Those two are the same for all schedules, so they change no choice and are not stored. The first
    stays 1 while coefficients are fitted, so that estimates are in cycles of the chip's highest clock.
    """

    models: Models
    clock_ratio: Any = 1.0
    launch_cycles: Any = LAUNCH_CYCLES

    def predict(self, sample: Sample) -> Any:
        return self.clock_ratio * sample.compute(self.models) + self.launch_cycles


def fit_costs(start: Collection[CostModel], problems: Problems, prior: float) -> Fit:
    """Return the best fit near the models in `start`. With none, fit only the two common terms.

    `prior` is the weight of each coefficient's move, against that of one sample's error. It keeps in
    place those about which the timings say nothing. A coefficient named `*_share` stays at most 1.
    """
    stored = [item for model in start for item in asdict(model).items()]
    origin = np.log([*(value for _, value in stored), 1.0, LAUNCH_CYCLES])
    ceiling = np.array(
        [0 if name.endswith("_share") else np.inf for name, _ in stored] + [np.inf] * 2
    )

    def make_fit(values: Sequence[Any]) -> Fit:
        rest = iter(values)
        models = {x.NAME: replace(x, **dict(zip(asdict(x), rest))) for x in start}
        return Fit(models, *rest)

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the loss, its gradient, and the Gauss-Newton estimate of its Hessian."""
        values = np.exp(point)
        duals = [Dual(value, row) for value, row in zip(values.tolist(), np.diag(values))]
        errors, jacobian = _linearize(make_fit(duals), problems)
        stretch, moved = np.hypot(1, errors / OUTLIER), point - origin  # This is pseudo-Huber.
        loss = OUTLIER**2 * (stretch - 1).sum() + prior**2 * (moved @ moved) / 2
        weighted = jacobian.T / stretch
        hessian = weighted @ jacobian + prior**2 * np.eye(len(point))
        return loss, weighted @ errors + prior**2 * moved, hessian

    point, damping = origin, 1e-2
    loss, gradient, hessian = evaluate(point)
    for _ in range(MAX_ITERATIONS):
        free = (point < ceiling) | (gradient > 0)
        free[-2] = not stored
        step, damped = np.zeros(len(point)), hessian + damping * np.eye(len(point))
        step[free] = np.linalg.solve(damped[np.ix_(free, free)], -gradient[free])
        step /= max(1, np.abs(step).max())  # No coefficient changes by more than a factor of e.
        trial = np.minimum(point + step, ceiling)
        trial_loss, *derivatives = evaluate(trial)
        if trial_loss < loss:
            has_converged = trial_loss > loss * (1 - 1e-4)
            point, loss, (gradient, hessian), damping = trial, trial_loss, derivatives, damping / 5
        else:
            has_converged, damping = np.abs(step).max() < 1e-6, damping * 10
        if has_converged:
            break
    return make_fit(np.exp(point).tolist())


def _linearize(fit: Fit, problems: Problems) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's weighted error and its gradient, for a fit made of dual numbers."""
    blocks = []
    for samples in problems:
        rows = []
        for sample in samples:
            cycles = fit.predict(sample)
            rows.append(
                np.append(cycles.gradient / cycles.value, np.log(cycles.value / sample.cycles))
            )
        blocks.append(rows - (1 - COMMON_ERROR_WEIGHT) * np.mean(rows, axis=0))
    table = np.concatenate(blocks)
    return table[:, -1], table[:, :-1]
