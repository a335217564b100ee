"""How a processor multiplies a contraction's operands: one by one, or several to a lane."""

from dataclasses import dataclass

from mixr.algebra.scalar import Apply, Constant, Scalar, apply, cast, constant
from mixr.dtypes import DType, i1, i8, i16, i32
from mixr.schedules.builder import RegisterAxis, Value, sort_axes
from mixr.targets import Cpu


@dataclass(frozen=True)
class Factors:
    """Both are held as `dtype`, and one step adds `together` products into each lane.

    An instruction for bytes fixes whether the left ones are signed. If ours are not so, they are
    `shifted` by 128, and 128 times the sum of the right ones is taken off again.
    """

    accumulator: DType
    dtype: DType
    together: int = 1
    unsigned: bool = False
    shifted: bool = False

    @staticmethod
    def of(cpu: Cpu, accumulator: DType, lhs: Scalar, rhs: Scalar) -> "Factors":
        if accumulator is i32:
            if (
                cpu.i8_dot_offset is not None
                and _fits(rhs, i8)
                and (_fits(lhs, i8) or _fits(lhs, i8, 128))
            ):
                unsigned = bool(cpu.i8_dot_offset)
                return Factors(i32, i8, 4, unsigned, not _fits(lhs, i8, cpu.i8_dot_offset))
            if cpu.has_i16_dot and _fits(lhs, i16) and _fits(rhs, i16):
                return Factors(i32, i16, 2)
        return Factors(accumulator, accumulator)

    @property
    def step(self) -> RegisterAxis:
        return RegisterAxis("zz", self.together)

    def left(self, operand: Scalar) -> Scalar:
        held = cast(operand, self.dtype)
        return apply("arith.xori", held, constant(i8, 128)) if self.shifted else held

    def add(self, total: Value, lhs: Value, rhs: Value) -> Value:
        if self.together == 1:
            return lhs.to(self.accumulator).fma(rhs.to(self.accumulator), total)
        lhs, rhs = lhs.broadcast([self.step]), rhs.broadcast(sort_axes([*total.axes, self.step]))
        return total.b.dot(total, lhs, rhs, unsigned=self.unsigned)


def _fits(value: Scalar, dtype: DType, offset: int = 0) -> bool:
    (low, high), (least, most) = _range(value), dtype.limits
    return least + offset <= low and high <= most + offset


def _range(value: Scalar) -> tuple[int, int]:
    if isinstance(value, Constant):
        return int(value.value), int(value.value)
    if isinstance(value, Apply) and value.op == "arith.extui":
        return 0, (1 << value.args[0].type.bits) - 1
    if isinstance(value, Apply) and value.op == "arith.extsi" and value.args[0].type is not i1:
        return _range(value.args[0])
    if isinstance(value, Apply) and value.op == "arith.select":
        lows, highs = zip(*map(_range, value.args[1:]))
        return min(lows), max(highs)
    return value.type.limits
