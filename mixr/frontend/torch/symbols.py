"""Turn PyTorch's symbolic numbers, which are SymPy expressions, into mixr's sizes.

An expression with no such form raises NeedsStatic, and its symbols then get a compile for each value.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.index import packed_strides
from mixr.dtypes import f64
from mixr.frontend.builder.tensors import Tensor, TensorBuilder
from mixr.frontend.torch.values import SYMBOLIC
from mixr.support import limits

ASSUMED_LEAST_LENGTH = 2
"""PyTorch traces an open axis as if it were at least this long, though an exported one may be 1."""
ROUNDINGS = "TruncToInt", "FloorToInt", "floor"
FLOAT_OPS = {
    "Add": "add", "Mul": "mul", "FloatTrueDiv": "div", "IntTrueDiv": "div", "Pow": "pow",
    "FloatPow": "pow", "Max": "max", "Min": "min",
}  # fmt: skip
FLOAT_FUNCTIONS = {f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos")}


class TracedSymbol(NamedTuple):
    """This is what PyTorch knows of one of its symbols."""

    range: SizeRange
    may_be_negative: bool
    has_example: bool
    """This is false for a size that data decide."""


def list_numbers(example: Any) -> Iterator[Any]:
    """Yield the symbolic numbers of an example value: itself, or a tensor's lengths and strides."""
    if isinstance(example, SYMBOLIC):
        yield example
    elif isinstance(example, torch.Tensor):
        if example._has_symbolic_sizes_strides:
            yield from (n for n in (*example.shape, *example.stride()) if not isinstance(n, int))
    elif isinstance(example, list | tuple):
        for each in example:
            yield from list_numbers(each)


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def find_traced_symbols(examples: Iterable[Any]) -> dict[sympy.Symbol, TracedSymbol]:
    """Return the symbols of some example values, in the order of their first use."""
    found: dict[sympy.Symbol, TracedSymbol] = {}
    for number in list_numbers(list(examples)):
        for symbol in sorted(number.node.expr.free_symbols - found.keys(), key=str):
            found[symbol] = _read_symbol(symbol, number.node.shape_env)
    return found


def _read_symbol(symbol: sympy.Symbol, environment: Any) -> TracedSymbol:
    bounds, examples = environment.var_to_range[symbol], environment.backed_var_to_val
    high = int(bounds.upper) if 1 <= bounds.upper <= limits.ELEMENTS.maximum else None
    low = int(max(bounds.lower, 0))
    low = 1 if low == ASSUMED_LEAST_LENGTH else low
    typical = max(int(examples.get(symbol, SizeRange().typical)), low, 1)
    return TracedSymbol(
        SizeRange(low, min(typical, high or typical), high),
        bool(bounds.lower < 0),
        symbol in examples,
    )


def find_dense_order(tensor: torch.Tensor) -> list[int] | None:
    """Return a tensor's axes from the outermost in memory, unless it has gaps or repeats elements."""
    shape, strides, symbols = [*tensor.shape], [*tensor.stride()], find_traced_symbols([tensor])
    if symbols:
        # Unlike the example's own values, these make no two lengths equal and none of them 1.
        trial = {symbol: 10_007 + 998 * i for i, symbol in enumerate(symbols)}
        shape, strides = ([int(expression_of(n).subs(trial)) for n in x] for x in (shape, strides))
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    packed = packed_strides([shape[axis] for axis in order])
    is_dense = all(shape[axis] == 1 or strides[axis] == step for axis, step in zip(order, packed))
    return order if is_dense or 0 in shape else None


class SymbolValues:
    """This has a size or a number for each of PyTorch's symbols, and reads expressions of them."""

    def __init__(self, values: Mapping[sympy.Symbol, int]):
        self._values, self._sizes = values, dict[Any, int]()
        self._numbers = {x: n for x, n in values.items() if not sizes.is_symbolic(n)}

    def read_size(self, number: Any) -> int:
        if isinstance(number, int):
            return number
        if (expression := expression_of(number)) not in self._sizes:
            self._sizes[expression] = self._to_size(expression.subs(self._numbers))
        return self._sizes[expression]

    def read_shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(sizes.as_length(self.read_size(n)) for n in tensor.shape)

    def read_number(self, number: Any, builder: TensorBuilder) -> Any:
        """Return a symbolic number as a plain one, as a size, or else as a tensor of rank 0."""
        if isinstance(number, torch.SymInt):
            return self.read_size(number)
        expression = expression_of(number).subs(self._numbers)
        if not expression.free_symbols:
            return bool(expression) if isinstance(number, torch.SymBool) else float(expression)
        return self._to_tensor(expression, builder)

    def _refuse(self, expression: Any) -> Exception:
        used = (self._values[symbol] for symbol in expression.free_symbols)
        return sizes.refuse(f"{expression} is not a polynomial of lengths", *used)

    def _to_size(self, expression: Any) -> int:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self._values[expression]
        if kind in (*ROUNDINGS, "CeilToInt", "ceiling"):
            up, down = self._to_ratio(expression.args[0])
            if kind == "TruncToInt" and not sizes.is_nonnegative(up):
                raise self._refuse(expression)
            return up // down if kind in ROUNDINGS else -(-up // down)
        operands = list(map(self._to_size, expression.args))
        match kind, operands:
            case "Add" | "Identity", _:
                return sum(operands)
            case "Mul", _:
                return math.prod(operands)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return math.prod([base] * exponent)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return a // b
            case "Mod" | "PythonMod", [a, b]:
                return a % b
            case "Max" | "Min", _:
                return reduce(sizes.maximum if kind == "Max" else sizes.minimum, operands)
        raise self._refuse(expression)

    def _to_ratio(self, expression: Any) -> tuple[int, int]:
        """Return a float as an exact quotient of sizes. Only what no rounding can change has one."""
        kind = type(expression).__name__
        if expression.is_Number:
            ratio = Fraction(float(expression))
            if ratio.denominator > 1 << 10:
                raise sizes.refuse(f"a length is scaled by {expression}", *self._values.values())
            return ratio.numerator, ratio.denominator
        if kind == "ToFloat" or expression.is_integer:
            return self._to_size(expression.args[0] if kind == "ToFloat" else expression), 1
        ratios = list(map(self._to_ratio, expression.args))
        if kind == "Mul":
            return math.prod(up for up, _ in ratios), math.prod(down for _, down in ratios)
        if kind in ("IntTrueDiv", "FloatTrueDiv") and sizes.is_nonnegative(ratios[1][0]):
            return ratios[0][0] * ratios[1][1], ratios[0][1] * ratios[1][0]
        raise self._refuse(expression)

    def _to_tensor(self, expression: Any, builder: TensorBuilder) -> Tensor:
        kind = type(expression).__name__
        if expression.is_Number:
            return builder.constant(float(expression), f64)
        if expression.is_integer:
            return builder.list_sizes(self._to_size(expression)).to(f64)
        if kind not in ("ToFloat", *FLOAT_OPS, *FLOAT_FUNCTIONS):
            raise self._refuse(expression)
        operands = [self._to_tensor(each, builder) for each in expression.args]
        if kind in FLOAT_OPS:
            return reduce(lambda a, b: a.op(FLOAT_OPS[kind], b), operands)
        return operands[0].op(FLOAT_FUNCTIONS[kind]) if kind in FLOAT_FUNCTIONS else operands[0]


def evaluate(number: Any, values: Mapping[sympy.Symbol, int]) -> int:
    """Return a length or a stride of an example value, at some values of its symbols."""
    if isinstance(number, int):
        return number
    expression = expression_of(number)
    if expression.is_Symbol:
        return values[expression]
    return operator.index(expression.xreplace({x: sympy.Integer(n) for x, n in values.items()}))
