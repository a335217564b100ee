"""Judge a result by bounds that follow from each element's own rounding error."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mixr.dialects.migraphx.error_bounds import REACH, Estimate, combine
from mixr.dialects.migraphx.values import Array, drop_non_finite, find_spacing, narrow
from mixr.dtypes import DType
from mixr.reference.arrays import sample
from mixr.reference.compare import Difference, Tolerance, Verdict, measure_size
from mixr.reference.rankings import Ranking
from mixr.reference.rounding import EXACTLY

FALSE_ALARMS = 1e-4
"""The chance that a normal error exceeds its bound, somewhere in a result of any size."""
NOISE_MARGIN = 1.4
"""How many times its expected size the RMS error may be, in a result with many rows and columns."""
FEWEST_LINES = 8
"""With fewer rows or columns, one rounding can decide the RMS error."""
LOOSE = 0.5
"""A bound above this share of its element shows little, and so do bounds of which this share are so."""
FLUSHED = 64
"""An error of this many of the least normal numbers only allows for flushing to 0."""
MASKED = -1e4
"""A certain element that is at most this, or is 0, only fills a place."""


@dataclass(frozen=True)
class DerivedVerdict(Verdict):
    """A verdict by each element's own bound. Its tolerance's `atol` is only the largest of them."""

    allowed: Array = field(kw_only=True)
    """How far each element may be off. Where that is infinite, it may be anything."""
    loose: Array = field(kw_only=True)
    """The elements whose bounds are too wide to show anything."""
    loose_share: float = field(default=0.0, kw_only=True)
    noise: float = field(default=0.0, kw_only=True)
    """The RMS of the errors, each over the size that rounding would give it."""
    noise_limit: float = field(default=math.inf, kw_only=True)
    is_ranking: bool = field(default=False, kw_only=True)

    @property
    def is_conclusive(self) -> bool:
        return self.loose_share <= LOOSE

    @cached_property
    def excess(self) -> Array:
        gaps = self.difference.gaps
        with np.errstate(all="ignore"):
            return np.where((gaps == 0) | np.isinf(self.allowed), 0.0, gaps / self.allowed)

    @cached_property
    def off(self) -> Array:
        return np.asarray(self.excess > 1)

    @cached_property
    def passed(self) -> bool:
        return self.noise <= self.noise_limit and not self.off.any()

    @property
    def overshoot(self) -> float:
        """This says how many times its bound the worst error, or the noise, is."""
        return max(float(self.excess.max(initial=0)), (self.noise / self.noise_limit) ** 2)

    @property
    def worst(self) -> tuple[int, ...]:
        if self.off.any():
            return super().worst
        return tuple(map(int, np.unravel_index(int(self.excess.argmax()), self.excess.shape)))

    def __str__(self) -> str:
        if self.is_ranking:
            return self._describe_ranking()
        text = super().__str__()
        if self.passed:
            return text
        if not self.off.any():
            return f"{text}; the errors are {self.noise:.2g} times what rounding gives"
        if allowed := float(self.allowed[self.worst]):
            return f"{text} within {allowed:.2g}"
        return text

    def _describe_ranking(self) -> str:
        difference = self.difference
        text = f"{np.count_nonzero(difference.gaps)} of {difference.gaps.size} indices differ"
        if self.passed:
            return f"{text}, where values tie" if difference.absolute else text
        ours, theirs = (int(side[self.worst]) for side in (difference.actual, difference.expected))
        return f"{text}; at {list(self.worst)} it is {ours}, not {theirs}, whose value is better"


@dataclass(frozen=True)
class Expectation:
    """An expectation is the reference's value of one result, with its errors."""

    estimate: Estimate
    dtype: DType
    basis: str
    ranking: Ranking | None = None
    noise_limit: float = 0.0
    """What probes have shown that the noise can reach."""
    sensitivity: Array | None = None
    """How far other inputs move each element. A sum that cancels is still the size of its terms."""

    @cached_property
    def reference(self) -> Array:
        return narrow(self.estimate.value, self.dtype)

    @cached_property
    def spacing(self) -> Array:
        """The step of the result's type, since either side may round an element the other way."""
        if not self.dtype.is_float:
            return np.zeros(())
        return find_spacing(drop_non_finite(self.estimate.value), self.dtype)

    def judge(self, result: Array) -> DerivedVerdict:
        difference, errors = Difference(result, self.reference), self.estimate.error
        if errors is None:
            nothing = np.broadcast_to(0.0, difference.gaps.shape)
            exactly = Tolerance(rms=0.0, atol=0.0, rtol=0.0, basis=EXACTLY)
            return DerivedVerdict(difference, exactly, allowed=nothing, loose=nothing > 0)
        if self.ranking:
            return self._judge_ranking(self.ranking, result, difference)
        reach = max(REACH, math.sqrt(2 * math.log(max(1, errors.size) / FALSE_ALARMS))) * errors
        with np.errstate(all="ignore"):
            allowed = self._allow_overflow(reach + self.spacing, difference)
            loose, loose_share = self._find_loose(reach)
        # An error that spans its element's whole range is no longer a standard deviation.
        noise = self.measure_noise(np.where(loose, 0, difference.gaps))
        limit = self._find_noise_limit()
        verdict = DerivedVerdict(
            difference,
            Tolerance(rms=0.0, atol=0.0, rtol=0.0),
            allowed=allowed,
            loose=loose,
            loose_share=loose_share,
            noise=noise,
            noise_limit=limit,
        )
        is_unknown = bool(reach.size) and bool(np.isinf(reach).all())
        tolerance = Tolerance(
            rms=math.inf if is_unknown else self._find_rms_bound(verdict),
            atol=math.inf if is_unknown else float(drop_non_finite(reach).max(initial=0)),
            rtol=self.dtype.epsilon if self.dtype.is_float else 0.0,
            basis=self.basis,
        )
        return replace(verdict, tolerance=tolerance)

    def _judge_ranking(
        self, ranking: Ranking, result: Array, difference: Difference
    ) -> DerivedVerdict:
        ties, loose = ranking.find_ties(result, self.reference), ranking.find_loose(self.reference)
        basis = f"{self.basis}; an index must tie with the best"
        return DerivedVerdict(
            difference,
            Tolerance(rms=math.inf, atol=0.0, rtol=0.0, basis=basis),
            allowed=np.where(ties, np.inf, 0.0),
            loose=loose,
            loose_share=float(loose.mean()),
            is_ranking=True,
        )

    def _allow_overflow(self, allowed: Array, difference: Difference) -> Array:
        """Let an element be infinite, or not, if the end of its type is within its bound."""
        if not self.dtype.is_float or difference.absolute < np.inf:
            return allowed
        wide = self.estimate.value
        ends = (narrow(wide + side * allowed, self.dtype).astype(np.float64) for side in (-1, 1))
        is_between = (next(ends) <= difference.actual) & (difference.actual <= next(ends))
        return np.where(np.isinf(difference.gaps) & is_between, np.inf, allowed)

    def _find_loose(self, reach: Array) -> tuple[Array, float]:
        """Return the elements whose bounds show little, and their share of those that matter."""
        values = self.estimate.real
        if not self.dtype.is_float:
            # A lone integer, such as a zero point, has no spread. Its size counts, as a float's does.
            spread = np.ptp(values) if values.size > 1 else np.abs(values)
            loose = reach > LOOSE * spread
            return loose, float(loose.sum() / max(1, loose.size))
        size = np.abs(drop_non_finite(values))
        if self.sensitivity is not None:
            size = np.maximum(size, self.sensitivity)
        flushed = FLUSHED * float(self.dtype.computed.finfo.tiny)
        fills = (reach <= np.maximum(self.spacing, flushed)) & (
            (np.abs(values) <= flushed) | (values <= MASKED)
        )
        # An element that happens to be near 0 is as well checked as those around it.
        usual = np.median(sample(size[~fills], ())) if not fills.all() else 0.0
        loose = ~fills & (reach > np.maximum(LOOSE * np.maximum(size, usual), REACH * self.spacing))
        rest = max(int(loose.size - fills.sum()), loose.size // FEWEST_LINES**2, 1)
        return loose, min(1.0, float(loose.sum() / rest))

    @cached_property
    def _expected_gaps(self) -> Array:
        return combine(self.estimate.errors, 0.3 * self.spacing)

    def measure_noise(self, gaps: Array) -> float:
        """Return the RMS of some errors, each over the size that rounding would give it."""
        if not self.dtype.is_float or not gaps.size:
            return 0.0
        with np.errstate(all="ignore"):
            return measure_size(gaps / self._expected_gaps)[0]

    def _find_noise_limit(self) -> float:
        lengths = [n for n in self.estimate.value.shape if n > 1]
        columns, rows = math.prod(lengths[-1:]), math.prod(lengths[:-1])
        if not self.dtype.is_float or min(rows, columns) < FEWEST_LINES:
            return math.inf
        with np.errstate(over="ignore"):
            values = sample(self.estimate.value, (), FEWEST_LINES**4).astype(np.float32)
        if len(np.unique(values)) < FEWEST_LINES**2:  # Equal elements have equal errors.
            return math.inf
        return max(self.noise_limit, NOISE_MARGIN + 4 / math.sqrt(rows * columns))

    def _find_rms_bound(self, verdict: DerivedVerdict) -> float:
        """Return the RMS error at which errors of the same pattern would fail."""
        size = measure_size(verdict.difference.expected)[0] or 1
        if math.isinf(verdict.noise_limit):
            return measure_size(verdict.allowed)[0] / size
        if verdict.noise and 0 < verdict.rms < math.inf:
            return verdict.rms * verdict.noise_limit / verdict.noise
        return verdict.noise_limit * measure_size(self._expected_gaps)[0] / size
