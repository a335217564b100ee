"""The `arith`, `math` and `vector` ops that kernels compute with. They are xDSL's own classes.

xDSL restricts comparisons, select and the integer casts to scalars. The subclasses here also take
vectors, as MLIR's ops do. A pattern that is written for xDSL's class matches them too.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, Self

from xdsl.dialects import arith, builtin, math, vector
from xdsl.dialects.builtin import (
    AnyFloatConstr,
    BytesAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    IntegerType,
    TensorType,
    VectorType,
    container_of,
    i64,
)
from xdsl.dialects.utils import FastMathFlag
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.parser import Parser
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.printer import Printer
from xdsl.traits import HasCanonicalizationPatternsTrait, Pure
from xdsl.utils.type import get_element_type_or_self

from mixr.algebra.scalar import APPROXIMATE
from mixr.dialects import fast_ir
from mixr.dialects.syntax import attr_value, dtype_of, length_of, to_attr, type_of, value_type
from mixr.dialects.typed_op import require
from mixr.dtypes import DType, i1

PREDICATES = {
    "arith.cmpi": tuple(arith.CMPI_COMPARISON_OPERATIONS),
    "arith.cmpf": tuple(arith.CMPF_COMPARISON_OPERATIONS),
}
_INTEGERS = container_of(IntegerType)
_FLOATS = container_of(AnyFloatConstr)


def _with_elements(type: Attribute, element: Attribute) -> Attribute:
    """Return the type of the same shape that has other elements."""
    if isinstance(type, VectorType):
        return VectorType(element, type.shape, type.scalable_dims)
    return TensorType(element, type.shape) if isinstance(type, TensorType) else element


# ---- Comparisons and select


def _parse_comparison(op_type: type[Operation], parser: Parser) -> Operation:
    predicate, known = parser.parse_identifier(), PREDICATES[op_type.name]
    if predicate not in known:
        parser.raise_error(f"{op_type.name} has no predicate '{predicate}'")
    parser.parse_punctuation(",")
    start = parser.pos
    names = parser.parse_comma_separated_list(
        parser.Delimiter.NONE, parser.parse_unresolved_operand
    )
    properties = {"predicate": to_attr(known.index(predicate))}
    if issubclass(op_type, arith.CmpfOp) and parser.parse_optional_keyword("fastmath"):
        flags = arith.FastMathFlagsAttr.parse_parameter(parser)
        properties["fastmath"] = arith.FastMathFlagsAttr(flags)
    parser.parse_punctuation(":")
    type = parser.parse_type()
    return op_type.create(
        operands=parser.resolve_operands(names, [type, type], start),
        result_types=[_with_elements(type, builtin.i1)],
        properties=properties,
    )


def _verify_comparison(op: arith.CmpiOp | arith.CmpfOp) -> None:
    lhs, rhs, predicate = op.lhs.type, op.rhs.type, op.predicate.value.data
    require(0 <= predicate < len(PREDICATES[op.name]), f"has no predicate number {predicate}")
    require(lhs == rhs, f"compares {lhs} with {rhs}")
    needed = _with_elements(lhs, builtin.i1)
    require(op.result.type == needed, f"gives {needed}, not {op.result.type}")


class _FoldScalarComparison(RewritePattern):
    """xDSL folds `cmpi x, x` to a scalar constant, which would not do for a vector."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op.result_types == (builtin.i1,):
            for pattern in arith.CmpiHasCanonicalizationPatterns.get_canonicalization_patterns():
                pattern.match_and_rewrite(op, rewriter)


class _FoldsScalarComparisons(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return (_FoldScalarComparison(),)


@irdl_op_definition
class CmpiOp(arith.CmpiOp):
    predicate = prop_def(IntegerAttr)
    lhs = operand_def(arith.signlessIntegerLike)
    rhs = operand_def(arith.signlessIntegerLike)
    result = result_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = _parse_comparison(cls, parser)
        assert isinstance(op, cls)
        return op

    def verify_(self) -> None:
        _verify_comparison(self)


CmpiOp.traits = traits_def(Pure(), _FoldsScalarComparisons())  # A class body can only add traits.


@irdl_op_definition
class CmpfOp(arith.CmpfOp):
    predicate = prop_def(IntegerAttr)
    lhs = operand_def(_FLOATS)
    rhs = operand_def(_FLOATS)
    fastmath = prop_def(arith.FastMathFlagsAttr, default_value=arith.FastMathFlagsAttr("none"))
    result = result_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = _parse_comparison(cls, parser)
        assert isinstance(op, cls)
        return op

    def verify_(self) -> None:
        _verify_comparison(self)


@irdl_op_definition
class SelectOp(arith.SelectOp):
    cond = operand_def()
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()
    assembly_format = None

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, bare = parser.pos, parser.Delimiter.NONE
        names = parser.parse_comma_separated_list(bare, parser.parse_unresolved_operand)
        parser.parse_punctuation(":")
        *condition, type = parser.parse_comma_separated_list(bare, parser.parse_type)
        operands = parser.resolve_operands(names, [*(condition or [builtin.i1]), type, type], start)
        return cls.create(operands=operands, result_types=[type])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        condition = "" if self.cond.type == builtin.i1 else f"{self.cond.type}, "
        printer.print_string(f" : {condition}{self.result.type}")

    def verify_(self) -> None:
        result = self.result.type
        is_condition = self.cond.type in (builtin.i1, _with_elements(result, builtin.i1))
        require(
            is_condition and self.lhs.type == self.rhs.type == result,
            f"needs a condition and two values shaped like {result}",
        )


# ---- Casts. They inherit `parse` and `print`, which xDSL refuses beside an `assembly_format`.


def _verify_cast(op: Operation) -> None:
    source, result = op.operands[0].type, op.results[0].type
    is_alike = _with_elements(source, get_element_type_or_self(result)) == result
    require(is_alike, f"cannot cast {source} to {result}")


def verify_resize(op: Operation, widens: bool) -> None:
    """Check a cast that must make its elements wider, or else narrower."""
    _verify_cast(op)
    source, result = op.operands[0].type, op.results[0].type
    growth = dtype_of(result).bits - dtype_of(source).bits
    require(
        growth > 0 if widens else growth < 0,
        f"needs a result that is {'wider' if widens else 'narrower'} than {source}, not {result}",
    )


@irdl_op_definition
class ExtSIOp(arith.ExtSIOp):
    input = operand_def(_INTEGERS)
    result = result_def(_INTEGERS)
    assembly_format = None
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_resize(self, widens=True)


@irdl_op_definition
class ExtUIOp(arith.ExtUIOp):
    input = operand_def(_INTEGERS)
    result = result_def(_INTEGERS)
    assembly_format = None

    def verify_(self) -> None:
        verify_resize(self, widens=True)


@irdl_op_definition
class TruncIOp(arith.TruncIOp):
    input = operand_def(_INTEGERS)
    result = result_def(_INTEGERS)
    assembly_format = None

    def verify_(self) -> None:
        verify_resize(self, widens=False)


@irdl_op_definition
class SIToFPOp(arith.SIToFPOp):
    input = operand_def(_INTEGERS)
    result = result_def(_FLOATS)
    assembly_format = None

    def verify_(self) -> None:
        _verify_cast(self)


@irdl_op_definition
class UIToFPOp(arith.UIToFPOp):
    input = operand_def(_INTEGERS)
    result = result_def(_FLOATS)
    assembly_format = None

    def verify_(self) -> None:
        _verify_cast(self)


@irdl_op_definition
class FPToSIOp(arith.FPToSIOp):
    input = operand_def(_FLOATS)
    result = result_def(_INTEGERS)
    assembly_format = None

    def verify_(self) -> None:
        _verify_cast(self)


@irdl_op_definition
class FPToUIOp(arith.FPToUIOp):
    input = operand_def(_FLOATS)
    result = result_def(_INTEGERS)
    assembly_format = None

    def verify_(self) -> None:
        _verify_cast(self)


@irdl_op_definition
class BitcastOp(arith.BitcastOp):
    """A float of four bits is held in a byte, so it may be cast to and from an i8."""

    input = operand_def(_INTEGERS | _FLOATS)
    result = result_def(_INTEGERS | _FLOATS)
    assembly_format = None

    def verify_(self) -> None:
        _verify_cast(self)
        source, result = (dtype_of(value.type) for value in (self.input, self.result))
        widths = {8 * dtype.bytes if dtype.is_float else dtype.bits for dtype in (source, result)}
        require(len(widths) == 1, f"needs elements of one width, not {source} and {result}")


# ---- The dialects


def _find_ops(dialect: Dialect, kinds: str) -> list[type[Operation]]:
    by_name = {op.name: op for op in dialect.operations}
    return [by_name[f"{dialect.name}.{kind}"] for kind in kinds.split()]


Arith = Dialect(
    "arith",
    [
        *_find_ops(arith.Arith, "constant addf subf mulf divf negf maximumf minimumf extf truncf"),
        *_find_ops(arith.Arith, "addi subi muli divsi divui remui maxsi maxui minsi minui"),
        *_find_ops(arith.Arith, "maxnumf andi ori xori shli shrsi shrui"),
        *(CmpiOp, CmpfOp, SelectOp, BitcastOp),
        *(ExtSIOp, ExtUIOp, TruncIOp, SIToFPOp, UIToFPOp, FPToSIOp, FPToUIOp),
    ],
    list(arith.Arith.attributes),
    [arith.ArithConstantMaterializationInterface()],
)
Math = Dialect(
    "math",
    _find_ops(
        math.Math,
        "absf ceil floor roundeven sqrt rsqrt fma exp exp2 log erf tanh powf sin cos atan",
    ),
)
Vector = Dialect("vector", [vector.BroadcastOp, vector.ExtractOp, vector.ShuffleOp])
OPS = {op.name: op for dialect in (Arith, Math, Vector) for op in dialect.operations}
"""The ops that a kernel may compute with, by name."""


@cache
def _make_properties(name: str, flag: str) -> dict[str, Attribute]:
    if name in PREDICATES:
        return {"predicate": to_attr(PREDICATES[name].index(flag))}
    return {"fastmath": arith.FastMathFlagsAttr([FastMathFlag(flag)])} if flag else {}


def create(name: str, operands: Sequence[SSAValue], result: Attribute, flag: str = "") -> Operation:
    """Build an op by name. `flag` is a comparison's predicate, APPROXIMATE, or empty."""
    return fast_ir.create(OPS[name], operands, result, _make_properties(name, flag))


def flag_of(op: Operation) -> str:
    """Return the `flag` with which `create` would build this op."""
    if op.name in PREDICATES:
        return PREDICATES[op.name][attr_value(op.properties["predicate"])]
    flags = op.properties.get("fastmath")
    approximate = type(flags) is arith.FastMathFlagsAttr and APPROXIMATE in flags.data
    return APPROXIMATE if approximate else ""


# ---- Constants


def constant(dtype: DType, value: float | int) -> Operation:
    if dtype.is_float:
        import numpy as np

        with np.errstate(over="ignore"):
            attr = FloatAttr(float(np.array(value).astype(dtype.numpy)), type_of(dtype))
    else:
        attr = _make_integer(dtype, int(value))
    return fast_ir.create(arith.ConstantOp, (), attr.type, {"value": attr})


@lru_cache(maxsize=4096)
def _make_integer(dtype: DType, value: int) -> IntegerAttr:
    return IntegerAttr(value, type_of(dtype), truncate_bits=True)


def constant_value(op: Operation) -> float | int:
    value = attr_value(op.properties["value"])
    return abs(value) if dtype_of(op.results[0].type) is i1 else value


def dense_constant(dtype: DType, values: Sequence[float]) -> Operation:
    """Build a vector constant."""
    import numpy as np

    with np.errstate(over="ignore"):
        data = np.array(values).astype(dtype.numpy).tobytes()
    type = _make_vector_type(dtype, len(values))
    value = DenseIntOrFPElementsAttr(type, BytesAttr(data))
    return fast_ir.create(arith.ConstantOp, (), type, {"value": value})


@lru_cache(maxsize=4096)
def _make_vector_type(dtype: DType, length: int) -> VectorType[Any]:
    return VectorType(type_of(dtype), [length])


def constant_values(op: arith.ConstantOp) -> list[float | int]:
    """Return each element of a scalar or vector constant."""
    import numpy as np

    if type(op.value) is not DenseIntOrFPElementsAttr:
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
    return fast_ir.create(vector.BroadcastOp, [scalar], type, {})


def shuffle(first: SSAValue, second: SSAValue, mask: tuple[int, ...]) -> Operation:
    """Build the op that takes these elements of two vectors laid end to end.

    A single element is a scalar, so it is a `vector.extract`.
    """
    result = value_type(dtype_of(first.type), len(mask))
    if len(mask) > 1:
        return fast_ir.create(
            vector.ShuffleOp, [first, second], result, {"mask": _dense_array(mask)}
        )
    element, split = next(iter(mask)), length_of(first.type)
    source, position = (first, element) if element < split else (second, element - split)
    properties = {"static_position": _dense_array((position,))}
    return fast_ir.create(vector.ExtractOp, [source], result, properties)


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


def find_splat(value: SSAValue) -> float | None:
    """Return the constant that every element of a value is, if it is a broadcast of one."""
    op = value.owner
    if isinstance(op, vector.BroadcastOp):
        return find_splat(op.source)
    if isinstance(op, arith.ConstantOp) and length_of(value.type) == 1:
        return constant_values(op)[0]
    return None


def find_clamped(value: SSAValue, low: float, high: float) -> SSAValue | None:
    """Return x, if a float is `minimumf(maximumf(x, low), high)`."""
    for kind, limit in (arith.MinimumfOp, high), (arith.MaximumfOp, low):
        if not isinstance(op := value.owner, kind) or find_splat(op.rhs) != limit:
            return None
        value = op.lhs
    return value
