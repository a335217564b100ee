"""A sort key packs a value and its position into one or two signed integers, the best the least.

No two keys of a row are equal, so any way of sorting them is stable. An f16 among 32,000 has this key:

    | rank of the value: 16 bits | position: 15 bits | sign of the value |

A float's rank is its magnitude, negated if it is negative. So -0 ranks as 0, and the last bit is
there to restore it. What does not fit in 64 bits has the rank in one word and the rest in another.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from mixr.algebra import scalar
from mixr.algebra.hints import find_upper_bound
from mixr.algebra.index import Expr, Predicate, num_points
from mixr.algebra.kernel_spec import TopK
from mixr.dtypes import DType, i32, i64, integer
from mixr.schedules.builder import Axes, Builder, IterArg, RegisterAxis, Value, sort_axes
from mixr.schedules.common.access import Memory
from mixr.schedules.common.evaluate import Evaluator, Point

MAX_OPEN_LENGTH = 1 << 30
"""A row whose symbolic length has no limit is required to be at most this long."""


def bound_count(spec: TopK) -> int | None:
    """Return a number that k never exceeds, or None if there is none."""
    return min(filter(None, map(find_upper_bound, (spec.count, spec.length))), default=None)


def key_axis(size: int) -> RegisterAxis:
    """Return the register axis that numbers a thread's keys. Its name sorts before all others."""
    return RegisterAxis("a", size)


@dataclass(frozen=True)
class Keys:
    """A thread holds `size` keys along `key_axis`. On a CPU it may do so in each of some `lanes`."""

    words: tuple[Value, ...]
    size: int = 1
    lanes: Axes = ()

    @staticmethod
    def of(words: Iterable[Value], size: int = 1, lanes: Axes = ()) -> Keys:
        axes = key_axis(size), *lanes
        return Keys(tuple(word.broadcast(axes) for word in words), size, sort_axes(lanes))

    def __lt__(self, other: Keys) -> Value:
        first, second = self.words[0], other.words[0]
        if len(self.words) == 1:
            return first < second
        return (first < second) | (first.equals(second) & (self.words[1] < other.words[1]))

    def replace_if(self, condition: Value, other: Keys) -> Keys:
        return replace(self, words=tuple(map(condition.select, other.words, self.words)))

    def min(self, other: Keys) -> Keys:
        return self.replace_if(other < self, other)

    def max(self, other: Keys) -> Keys:
        return other.replace_if(other < self, self)

    def pick(self, numbers: Sequence[int], following: Keys | None = None) -> Keys:
        """Return the keys with these numbers. Those of `following` are numbered after these."""
        width, axes = num_points(self.lanes), sort_axes([key_axis(len(numbers)), *self.lanes])
        elements = [number * width + lane for number in numbers for lane in range(width)]
        if following is None:
            words = (word.shuffle(elements, axes) for word in self.words)
        else:
            words = (
                x.b.concat([x, y], axes, elements) for x, y in zip(self.words, following.words)
            )
        return Keys(tuple(words), len(numbers), self.lanes)


class CarriedKeys:
    """A loop or a branch carries these keys, if it is given their `state`."""

    def __init__(self, keys: Keys):
        self._like, self.state = keys, [IterArg(word) for word in keys.words]

    @property
    def keys(self) -> Keys:
        return replace(self._like, words=tuple(arg.value for arg in self.state))

    @keys.setter
    def keys(self, keys: Keys) -> None:
        for arg, word in zip(self.state, keys.words):
            arg.value = word


@dataclass(frozen=True)
class KeyFormat:
    """This is the format of the keys of a top-k, whose positions are below `length`."""

    spec: TopK
    length: int
    keeps_sign: bool

    @staticmethod
    def of(spec: TopK) -> KeyFormat:
        is_used = spec.value in scalar.walk(store.value for store in spec.stores)
        return KeyFormat(spec, spec.length, spec.source.type.is_float and is_used)

    @property
    def _is_small_count(self) -> bool:
        """This says whether the values are integers whose top bit is known to be clear."""
        source = self.spec.source
        if source.type.is_float:
            return False
        return scalar.find_unsigned_maximum(source) <= source.type.limits[1]

    @property
    def rank_bits(self) -> int:
        if self._is_small_count:
            return scalar.find_unsigned_maximum(self.spec.source).bit_length() + 1
        return self.spec.source.type.bits

    @property
    def rank_type(self) -> DType:
        return i32 if self.rank_bits <= 32 else i64

    @property
    def _max_length(self) -> int:
        return find_upper_bound(self.length) or MAX_OPEN_LENGTH

    @property
    def _low_bits(self) -> int:
        return (self._max_length - 1).bit_length() + (1 if self.keeps_sign else 0)

    @property
    def types(self) -> tuple[DType, ...]:
        """A key has one word of each of these types."""
        bits = self.rank_bits + self._low_bits
        if bits <= 64:
            return (i32 if bits <= 32 else i64,)
        return self.rank_type, i32 if self._low_bits < 32 else i64

    @property
    def bytes(self) -> int:
        return sum(dtype.bytes for dtype in self.types)

    def make_padding(self, b: Builder, size: int = 1, lanes: Axes = ()) -> Keys:
        """Return keys that come after all others."""
        return Keys.of((b.constant(dtype, dtype.limits[1]) for dtype in self.types), size, lanes)

    def pad(self, keys: Keys, exists: Predicate) -> Keys:
        if not exists:
            return keys
        b = keys.words[0].b
        return self.make_padding(b, keys.size, keys.lanes).replace_if(
            b.test_predicate(exists), keys
        )

    def rank(self, value: Value) -> Value:
        """Return an integer that is less for a better value, and equal for an equal one."""
        dtype = value.dtype
        if dtype.is_float:
            bits = value.bitcast(integer(dtype.bits)).to(self.rank_type)
            sign, magnitude = bits >> self.rank_type.bits - 1, bits & _mask(dtype.bits - 1)
            is_nan = magnitude > _find_bits(np.inf, dtype)
            rank = is_nan.select(_find_bits(np.nan, dtype), (magnitude ^ sign) - sign)
        else:
            rank = self._flip_if_unsigned(value).to(self.rank_type)
        return rank ^ -1 if self.spec.descending else rank

    def _flip_if_unsigned(self, value: Value) -> Value:
        if self.spec.unsigned and not self._is_small_count:
            return value ^ value.dtype.limits[0]
        return value

    def pack(self, rank: Value, position: Expr, value: Value | None = None) -> tuple[Value, ...]:
        """Return the words of some keys. The `value` is needed if the format keeps its sign."""
        rank.b.assume(self._max_length - self.length)
        low = rank.b.truncate_index(position, self.types[-1])
        if self.keeps_sign:
            assert value is not None
            is_negative = value.bitcast(integer(value.dtype.bits)) < 0
            low = low << 1 | is_negative.to(low.dtype)
        if len(self.types) > 1:
            return rank, low
        return (rank.to(low.dtype) << self._low_bits | low,)

    def unpack_rank(self, keys: Keys) -> Value:
        """Padding gives a rank that no value's is above."""
        if len(self.types) > 1:
            return keys.words[0]
        return (keys.words[0] >> self._low_bits).min(self.rank_type.limits[1]).to(self.rank_type)

    def unpack_position(self, keys: Keys) -> Value:
        low = keys.words[-1] & _mask(self._low_bits)
        return (low >> 1 if self.keeps_sign else low).to(self.spec.position.type)

    def unpack_value(self, keys: Keys) -> Value:
        dtype, rank = self.spec.source.type, self.unpack_rank(keys)
        rank = rank ^ -1 if self.spec.descending else rank
        if not dtype.is_float:
            return self._flip_if_unsigned(rank.to(dtype))
        sign = keys.words[-1].to(rank.dtype) << dtype.bits - 1
        return (rank.max(0 - rank) | sign).to(integer(dtype.bits)).bitcast(dtype)

    def read(self, evaluator: Evaluator, row: Point, position: Expr, size: int) -> Keys:
        """Return the keys at some positions of a row, and padding for those past its end."""
        point, b = row.along(self.spec.candidates, position), evaluator.b
        value = evaluator.evaluate(self.spec.source, point)
        words = self.pack(self.rank(value), position, value)
        keys = Keys.of(words, size, sort_axes(row.list_register_axes(b)))
        return self.pad(keys, Point().along(self.spec.candidates, position).in_bounds)

    def store_results(self, evaluator: Evaluator, row: Point, rank: Expr, keys: Keys) -> None:
        """Run the kernel's epilogue on the keys that have these places in their row."""
        spec = self.spec
        given: dict[scalar.Scalar, Value] = {
            spec.value: self.unpack_value(keys),
            spec.position: self.unpack_position(keys),
        }
        evaluator.store(spec.stores, row.along(spec.ranks, rank), given)


def _mask(bits: int) -> int:
    return (1 << bits) - 1


def _find_bits(number: float, dtype: DType) -> int:
    return int(np.array(number).astype(dtype.numpy).view(f"int{dtype.bits}"))


@dataclass(frozen=True)
class KeyArray:
    """An array of keys has one of the kernel's buffers for each word."""

    memory: Memory
    buffers: tuple[SSAValue, ...]

    def load(self, offset: Expr, size: int = 1, predicate: Predicate = ()) -> Keys:
        return Keys.of((self.memory.load(x, offset, predicate) for x in self.buffers), size)

    def store(self, keys: Keys, offset: Expr, predicate: Predicate = ()) -> None:
        for word, buffer in zip(keys.words, self.buffers):
            self.memory.store(word, buffer, offset, predicate)
