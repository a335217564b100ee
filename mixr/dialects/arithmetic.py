"""`arith` and `math`: the ops that kernels compute with, on scalars and vectors.

xDSL restricts comparisons, select and the integer casts to scalars. They are defined again
here, with MLIR's names and syntax, so that they take vectors as they do in MLIR.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, Self

from xdsl.dialects import arith, math, vector
from xdsl.dialects.builtin import (
    BytesAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    VectorType,
    i64,
)
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mixr.algebra.scalar import APPROXIMATE
from mixr.dialects.syntax import (
    attr_value,
    dtype_of,
    length_of,
    parse_list,
    to_attr,
    type_of,
    value_type,
)
from mixr.dtypes import DType, i1

PREDICATES = {
    "arith.cmpi": tuple(arith.CMPI_COMPARISON_OPERATIONS),
    "arith.cmpf": tuple(arith.CMPF_COMPARISON_OPERATIONS),
}


class _Compare(IRDLOperation):
    lhs = operand_def()
    rhs = operand_def()
    predicate = prop_def(IntegerAttr)
    result = result_def()
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        predicate = parser.parse_identifier()
        if predicate not in PREDICATES[cls.name]:
            parser.raise_error(f"{cls.name} has no predicate '{predicate}'")
        parser.parse_punctuation(",")
        start, names = parser.pos, parse_list(parser, parser.parse_unresolved_operand)
        parser.parse_punctuation(":")
        type = parser.parse_type()
        operands = parser.resolve_operands(names, [type, type], start)
        result = value_type(i1, length_of(type))
        properties = {"predicate": to_attr(PREDICATES[cls.name].index(predicate))}
        return cls.create(operands=operands, result_types=[result], properties=properties)

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {flag_of(self)}, ")
        printer.print_list(self.operands, printer.print_operand)
        printer.print_string(f" : {self.lhs.type}")

    def verify_(self) -> None:
        if self.lhs.type != self.rhs.type:
            raise VerifyException(f"compares {self.lhs.type} with {self.rhs.type}")


class _Cast(IRDLOperation):
    input = operand_def()
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$input attr-dict `:` type($input) `to` type($result)"

    def verify_(self) -> None:
        if length_of(self.input.type) != length_of(self.result.type):
            raise VerifyException(f"cannot cast {self.input.type} to {self.result.type}")


@irdl_op_definition
class SelectOp(IRDLOperation):
    name = "arith.select"
    condition = operand_def()
    chosen = operand_def()
    otherwise = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, names = parser.pos, parse_list(parser, parser.parse_unresolved_operand)
        parser.parse_punctuation(":")
        *given, type = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        operands = parser.resolve_operands(names, [*(given or [type_of(i1)]), type, type], start)
        return cls.create(operands=operands, result_types=[type])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        condition = f"{self.condition.type}, " if length_of(self.condition.type) > 1 else ""
        printer.print_string(f" : {condition}{self.result.type}")

    def verify_(self) -> None:
        result = self.result.type
        if self.operand_types != (value_type(i1, length_of(result)), result, result):
            raise VerifyException(f"needs a condition and two values shaped like {result}")


def _define(base: type[IRDLOperation], kinds: str) -> list[Any]:
    members = {"assembly_format": base.assembly_format} if base is _Cast else {}
    classes: list[Any] = [
        type(f"{kind.title()}Op", (base,), {"name": f"arith.{kind}", **members})
        for kind in kinds.split()
    ]
    return [irdl_op_definition(each) for each in classes]


def _stock(dialect: Dialect, kinds: str) -> list[Any]:
    by_name = {op.name: op for op in dialect.operations}
    return [by_name[f"{dialect.name}.{kind}"] for kind in kinds.split()]


Arith = Dialect(
    "arith",
    [
        *_stock(arith.Arith, "constant addf subf mulf divf negf maximumf minimumf"),
        *_stock(arith.Arith, "addi subi muli divsi divui remui maxsi maxui minsi minui"),
        *_stock(arith.Arith, "andi ori xori shli shrsi shrui"),
        *_define(_Compare, "cmpi cmpf"),
        *_define(_Cast, "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui bitcast"),
        SelectOp,
    ],
    list(arith.Arith.attributes),
)
Math = Dialect(
    "math",
    _stock(
        math.Math,
        "absf ceil floor roundeven sqrt rsqrt fma exp exp2 log erf tanh powf sin cos atan",
    ),
)
Vector = Dialect("vector", [vector.BroadcastOp, vector.ExtractOp, vector.ShuffleOp])
OPS: dict[str, Any] = {
    op.name: op for dialect in (Arith, Math, Vector) for op in dialect.operations
}


@cache
def _properties(name: str, flag: str) -> dict[str, Attribute]:
    if name in PREDICATES:
        return {"predicate": to_attr(PREDICATES[name].index(flag))}
    return {"fastmath": arith.FastMathFlagsAttr([FastMathFlag(flag)])} if flag else {}


def create(name: str, operands: Sequence[SSAValue], result: Attribute, flag: str = "") -> Operation:
    """An op by name. `flag` is a comparison's predicate, APPROXIMATE, or empty."""
    properties = dict(_properties(name, flag))
    return OPS[name].create(operands=operands, result_types=[result], properties=properties)


def flag_of(op: Operation) -> str:
    if op.name in PREDICATES:
        return PREDICATES[op.name][attr_value(op.properties["predicate"])]
    flags = op.properties.get("fastmath")
    approximate = isinstance(flags, arith.FastMathFlagsAttr) and APPROXIMATE in flags.data
    return APPROXIMATE if approximate else ""


def constant(dtype: DType, value: float | int) -> Operation:
    if dtype.is_float:
        import numpy as np

        with np.errstate(over="ignore"):
            attr = FloatAttr(float(np.array(value).astype(dtype.numpy)), type_of(dtype))
    else:
        attr = IntegerAttr(int(value), type_of(dtype), truncate_bits=True)
    return arith.ConstantOp.create(result_types=[attr.type], properties={"value": attr})


def constant_value(op: Operation) -> float | int:
    value = attr_value(op.properties["value"])
    return abs(value) if dtype_of(op.results[0].type) is i1 else value


def dense_constant(dtype: DType, values: Sequence[float]) -> Operation:
    """Build a vector constant."""
    import numpy as np

    with np.errstate(over="ignore"):
        data = np.array(values).astype(dtype.numpy).tobytes()
    type = VectorType(type_of(dtype), [len(values)])
    value = DenseIntOrFPElementsAttr(type, BytesAttr(data))
    return arith.ConstantOp.create(result_types=[type], properties={"value": value})


def constant_values(op: arith.ConstantOp) -> list[float | int]:
    """Return each element of a scalar or vector constant."""
    import numpy as np

    if not isinstance(op.value, DenseIntOrFPElementsAttr):
        return [constant_value(op)]
    dtype, data = dtype_of(op.result.type), op.value.data.data
    if dtype is i1:
        values: list[float] = [int(byte != 0) for byte in data]
    else:
        values = np.frombuffer(data, dtype.numpy).astype(float if dtype.is_float else int).tolist()
    return values * length_of(op.result.type) if len(values) == 1 else values  # A splat holds one.


# ---- Moving elements between registers


def broadcast(scalar: SSAValue, length: int) -> Operation:
    type = (
        VectorType(scalar.type, [1]) if length == 1 else value_type(dtype_of(scalar.type), length)
    )
    return vector.BroadcastOp.create(operands=[scalar], result_types=[type])


def shuffle(first: SSAValue, second: SSAValue, mask: tuple[int, ...]) -> Operation:
    """Build the op that takes these elements of two vectors laid end to end.

    A single element is a scalar, so it is a `vector.extract`.
    """
    result = [value_type(dtype_of(first.type), len(mask))]
    if len(mask) > 1:
        properties = {"mask": _dense_array(mask)}
        return vector.ShuffleOp.create(
            operands=[first, second], result_types=result, properties=properties
        )
    element, split = mask[0], length_of(first.type)
    source, position = (first, element) if element < split else (second, element - split)
    properties = {"static_position": _dense_array((position,))}
    return vector.ExtractOp.create(operands=[source], result_types=result, properties=properties)


def shuffle_all(parts: Sequence[SSAValue], mask: Sequence[int]) -> tuple[list[Operation], SSAValue]:
    """Build the ops that take these elements of any number of scalars and vectors laid end to end."""
    ops: list[Operation] = []

    def add(op: Operation) -> SSAValue:
        ops.append(op)
        return op.results[0]

    def join(group: Sequence[SSAValue]) -> SSAValue:
        if len(group) == 1:
            return (
                group[0] if isinstance(group[0].type, VectorType) else add(broadcast(group[0], 1))
            )
        return select(group, range(sum(length_of(part.type) for part in group)))

    def select(group: Sequence[SSAValue], elements: Sequence[int]) -> SSAValue:
        half = (len(group) + 1) // 2
        first = join(group[:half])
        second = join(group[half:]) if group[half:] else first
        return add(shuffle(first, second, tuple(elements)))

    return ops, select(parts, mask)


@lru_cache(maxsize=4096)
def _dense_array(values: tuple[int, ...]) -> Attribute:
    return DenseArrayBase.from_list(i64, values)


def shuffle_mask(op: vector.ShuffleOp | vector.ExtractOp) -> tuple[int, ...]:
    """Return the elements that the op takes from its operands, laid end to end."""
    return (op.mask if isinstance(op, vector.ShuffleOp) else op.static_position).get_values()
