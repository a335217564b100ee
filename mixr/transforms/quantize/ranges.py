"""Choose an activation's scale from a histogram of its magnitudes."""

import numpy as np

from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType

SHIFT = 18
"""A bin is the leading bits of an f32, so there are 32 for each power of two."""
BINS = 1 << 31 - SHIFT
MOST_COUNTED = 1 << 21
"""Of a larger tensor, evenly spaced elements are counted."""
CLIPS = 2 ** -np.linspace(0, 4, 65)
"""The range is one of these shares of the greatest magnitude."""
CLIP_PENALTY = 4.0
"""Clipping errors count so many times, since they all have one sign and hit the elements that matter most."""
FLOAT_MARGIN = 2.0
"""A float's range is so many times the greatest magnitude, which costs it no digit."""
LEAST_STEP = 2.0**-100


class Histogram:
    def __init__(self) -> None:
        self.counts, self.greatest, self.has_negatives = np.zeros(BINS), 0.0, False

    def add(self, values: Array) -> None:
        """Count some f32 values."""
        flat = values.ravel("K")
        if not flat.size:
            return
        low, high = float(flat.min()), float(flat.max())
        self.greatest = float(np.max([self.greatest, -low, high]))  # This keeps a NaN.
        self.has_negatives |= low < 0
        step = flat.size // MOST_COUNTED + 1
        while np.gcd(step, flat.size) > 1:  # It would otherwise miss whole channels.
            step += 1
        bins = (flat[::step].view(np.uint32) >> SHIFT) & (BINS - 1)
        self.counts += step * np.bincount(bins, minlength=BINS)

    def choose_step(self, dtype: DType) -> float | None:
        """Return the scale with the least squared error, or None if the values give no range."""
        top = dtype.limits[1]
        if not LEAST_STEP < self.greatest / top < np.inf:
            return None
        if dtype.is_float:
            return float(np.float32(FLOAT_MARGIN * self.greatest / top))
        (bins,) = self.counts.nonzero()
        middles = (bins << SHIFT | 1 << SHIFT - 1).astype(np.uint32).view(np.float32)
        sizes, limits = np.minimum(middles / self.greatest, 1), CLIPS[:, None]
        rounding = np.minimum(sizes**2, (limits / top) ** 2 / 12)
        errors = np.where(sizes > limits, CLIP_PENALTY * (sizes - limits) ** 2, rounding)
        return float(np.float32(CLIPS[np.argmin(errors @ self.counts[bins])] * self.greatest / top))
