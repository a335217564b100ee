"""This module takes the maximum or the minimum of floats as that of integers.

x86's own maximum loses a NaN and the sign of a zero, and LLVM spends six instructions on one that keeps
them. A term takes three to become an integer key, and then one for each maximum that it is in.
"""

from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.scalar import Reduce
from mixr.dtypes import DType, integer
from mixr.schedules.builder import Value
from mixr.schedules.common.elementary import FRACTION_BITS
from mixr.targets import Cpu

INTEGER_COMBINERS = {"arith.maximumf": "arith.maxsi", "arith.minimumf": "arith.minsi"}


@dataclass(frozen=True)
class KeyedCombiner:
    """The op `name` combines encoded terms of `dtype`, which stand for terms of `term_type`."""

    name: str
    dtype: DType
    term_type: DType

    @staticmethod
    def choose(node: Reduce, cpu: Cpu) -> "KeyedCombiner":
        if node.combiner not in INTEGER_COMBINERS or cpu.has_exact_maximum:
            return KeyedCombiner(node.combiner, node.type, node.type)
        return KeyedCombiner(INTEGER_COMBINERS[node.combiner], integer(node.type.bits), node.type)

    @property
    def uses_keys(self) -> bool:
        return self.dtype is not self.term_type

    @property
    def identity(self) -> float:
        return scalar.identity(self.name, self.dtype)

    @property
    def _rotation(self) -> int:
        """NaNs sort beyond both infinities. Adding this wraps those at the losing end around."""
        nans_of_one_sign = (1 << FRACTION_BITS[self.term_type]) - 1
        return -nans_of_one_sign if self.name == "arith.maxsi" else nans_of_one_sign

    def encode(self, term: Value) -> Value:
        if not self.uses_keys:
            return term
        return _reverse_negatives(term.bitcast(self.dtype)) + self._rotation

    def decode(self, key: Value) -> Value:
        if not self.uses_keys:
            return key
        return _reverse_negatives(key - self._rotation).bitcast(self.term_type)


def _reverse_negatives(bits: Value) -> Value:
    """Convert between sign and magnitude, and two's complement with -0 as -1."""
    return (bits < 0).select(bits ^ bits.dtype.limits[1], bits)
