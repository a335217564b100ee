"""Fill a test buffer with one of rocMLIR's patterns, number for number."""

from functools import cache

import numpy as np

from mixr.dialects import host
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array, narrow
from mixr.dtypes import DTYPES, DType

LAG = 31
RAND_MAX = 2**31 - 1


class GlibcRandom:
    """The stream of glibc's srand and rand: s[i] = s[i - 31] + s[i - 3]."""

    def __init__(self, seed: int):
        state = [seed % 2**32 or 1]
        first = state[0] - 2**32 if state[0] >= 2**31 else state[0]
        state += [first * 16807**i % RAND_MAX for i in range(1, LAG)]
        state += state[:3]
        self.state = np.array(state[-LAG:], np.uint32)
        self.draw(310)

    def draw(self, count: int) -> Array:
        steps = _make_recurrence()
        parts = [self.state]
        for _ in range(0, count, len(steps)):
            parts.append(steps @ parts[-1][-LAG:])
        stream = np.concatenate(parts)[: LAG + count]
        self.state = stream[-LAG:]
        return (stream[LAG:] >> 1).astype(np.int64)


@cache
def _make_recurrence(count: int = 2048) -> Array:
    """The recurrence is linear, so each of the next values is a fixed mix of the last 31."""
    rows = np.zeros((LAG + count, LAG), np.uint32)
    rows[:LAG] = np.eye(LAG, dtype=np.uint32)
    for i in range(LAG, len(rows)):
        rows[i] = rows[i - LAG] + rows[i - 3]
    return rows[LAG:]


def pattern(name: str, dtype: DType, count: int, low: int, high: int, random: GlibcRandom) -> Array:
    """Return `count` values of one of rocMLIR's patterns: fixed, int or float."""
    if name == "fixed":
        special = {"f4E2M1FN": [1, -4, 0.5, 1.5], "f8E8M0FNU": [1, 2, 4, 8, 0.5, 0.25, 0.125]}
        period = special.get(dtype.name, [0.5, -1, 0.75] if dtype.is_float else [1, -1, 2])
        values = np.tile(np.array(period), count // len(period) + 1)[:count]
    elif low == high:
        values = np.full(count, low if name == "int" else np.float32(0.1 * low))
    elif name == "int":
        values = random.draw(count) % (high - low) + low
    else:
        values = ((high - low) * random.draw(count) / RAND_MAX).astype(np.float32) + np.float32(low)
    if dtype.name == "f8E8M0FNU":  # It has no sign and no zero, which would become NaN.
        values = np.maximum(np.abs(values), 2.0**-127)
    return narrow(values, dtype)


def make_buffer(op: host.FillOp, random: GlibcRandom) -> Array:
    """Return the flat buffer that a `host.fill` stands for."""
    type, drawn = shaped(op.result), (op.low or 0, op.high or 0, random)
    if op.pattern == "list":
        return narrow(np.resize(op.values or (), type.size), type.dtype)
    if not op.nibbles:
        return pattern(op.pattern, type.dtype, type.size, *drawn)
    nibbles = pattern(op.pattern, DTYPES["i8"], 2 * type.size, *drawn).view(np.uint8)
    return (nibbles[::2] & 15 | nibbles[1::2] << 4).view(type.dtype.numpy)
