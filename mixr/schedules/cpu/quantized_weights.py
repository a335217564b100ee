"""This module recognizes float weights that are computed from narrow integers.

In `(level - zero) * scale`, the level differs at each step of k, and has 4 or 8 bits. The zero point and
the scale are parameters: they stay the same along a block of k, or along all of it. Any formula of one
level and some parameters will do. `quantized_panels.py` packs these parts apart, and decodes them.
"""

from dataclasses import dataclass

from mixr.algebra import scalar
from mixr.algebra.index import Var, delinearize_onto, num_points
from mixr.algebra.scalar import Apply, Constant, Scalar
from mixr.dtypes import f32
from mixr.schedules.builder import round_up
from mixr.schedules.cpu.blocking import AxisGroup
from mixr.schedules.cpu.integer_ranges import TO_FLOAT, find_range

LEVEL_BITS = 4, 8
PERIODS = 256, 128, 64, 32, 16, 8
"""A parameter that depends on k must stay the same for one of these numbers of steps."""
UNITS = 32, 16, 8
"""So many steps of k may be decoded with one reading of the parameters."""
MAX_PADDING = 1 / 8
"""Only the shortest unit may add more than this fraction to the length of k."""
MAX_EXACT_ZERO_POINT = 1 << 12
_WIDENINGS = "arith.extf", "arith.extsi", "arith.extui", *TO_FLOAT


@dataclass(frozen=True)
class QuantizedWeights:
    """These weights are a formula of `level`, which is a whole number as an f32, and of `parameters`."""

    value: Scalar
    level: Scalar
    bits: int
    parameters: dict[Scalar, int]
    """Each is taken before it is widened, and has its period along the innermost group of k."""
    unit: int

    @staticmethod
    def match(value: Scalar, inner_k: AxisGroup) -> "QuantizedWeights | None":
        """Match weights that take fewer bytes as levels and parameters than as floats."""
        parameters: dict[Scalar, int] = {}
        level = value
        while not (isinstance(level, Apply) and level.op in TO_FLOAT):
            periods = {arg: _find_period(arg, inner_k) for arg in level.args}
            varying = [arg for arg, period in periods.items() if period == 1]
            if not isinstance(level, Apply) or len(varying) != 1:
                return None
            for arg, period in periods.items():
                if period > 1 and arg.vars:
                    parameters[_strip_widenings(arg)] = period
            (level,) = varying
        (low, high), length = find_range(level), num_points(inner_k)
        bits = next((n for n in LEVEL_BITS if high - low < 1 << n), None)
        if level.type is not f32 or not bits or max(-low, high) > MAX_EXACT_ZERO_POINT:
            return None
        units = [n for n in UNITS if all(period >= n for period in parameters.values())]
        unit = next((n for n in units if -length % n <= MAX_PADDING * length), UNITS[-1])
        is_smaller = round_up(length, unit) * bits < length * f32.bits
        if not is_smaller or any(parameter.type.bits < 8 for parameter in parameters):
            return None
        return QuantizedWeights(value, level, bits, parameters, unit)

    @property
    def lowest(self) -> int:
        """A level is stored as its distance from this one."""
        return find_range(self.level)[0]

    def find_centering(self) -> Apply | None:
        """Return the subtraction from the level, if its zero point is a small whole number."""
        for node in scalar.walk([self.value]):
            match node:
                case Apply(op="arith.subf", operands=(self.level, zero)) if _is_small_integer(zero):
                    return node
        return None

    def split_scale(self) -> tuple[Scalar, Scalar | None]:
        """Return the weights as a product, whose second factor can be taken out of a unit's sum."""
        if isinstance(self.value, Apply) and self.value.op == "arith.mulf":
            for scaled, scale in self.value.args, self.value.args[::-1]:
                if self.level not in scalar.walk([scale]):
                    return scaled, scale
        return self.value, None


def _find_period(node: Scalar, group: AxisGroup) -> int:
    """Return for how many aligned steps along a group an expression stays the same, or else 1."""
    length = num_points(group)
    if node.vars.isdisjoint(group):
        return round_up(length, PERIODS[0])
    for period in PERIODS:
        block, step = Var("block", -(-length // period)), Var("step", period)
        at = delinearize_onto(block.expr * period + step.expr, group)
        if step not in scalar.substitute(node, at).vars:
            return period
    return 1


def _strip_widenings(node: Scalar) -> Scalar:
    while isinstance(node, Apply) and node.op in _WIDENINGS:
        if not 8 <= node.args[0].type.bits < node.type.bits:
            break
        (node,) = node.args
    return node


def _is_small_integer(node: Scalar) -> bool:
    if isinstance(node, Constant):
        return abs(node.value) <= MAX_EXACT_ZERO_POINT and node.value == int(node.value)
    is_whole = isinstance(node, Apply) and node.op in TO_FLOAT
    return is_whole and max(map(abs, find_range(node))) <= MAX_EXACT_ZERO_POINT
