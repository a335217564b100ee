"""The loop nest of one kernel: loops over its axes, and its index and scalar expressions as ops."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from xdsl.dialects import memref
from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra import scalar
from mixr.algebra.index import Atom, Expr, Predicate, Quotient, RangeCheck, Var, num_points
from mixr.algebra.kernel_spec import Store
from mixr.algebra.scalar import (
    Apply,
    At,
    Constant,
    Contraction,
    Index,
    Input,
    InRange,
    Load,
    Reduce,
    Scalar,
)
from mixr.dialects.nests import scalar_type
from mixr.dtypes import DType, f32, f64
from mixr.transforms.loops import conversions
from mixr.transforms.loops.buffers import memref_of
from mixr.transforms.loops.builder import INDEX, Carried, LoopBuilder
from mixr.transforms.loops.subscripts import find_subscripts
from mixr.transforms.loops.symbols import ModuleSymbols

LONGEST_F32_SUM = 4096
"""A longer sum is taken in f64. Added one by one in f32, its last terms would be rounded away."""
LONGEST_NAME = 24
RESULT_NAMES = {
    "addf": "sum", "addi": "sum", "subf": "difference", "subi": "difference",
    "mulf": "product", "muli": "product", "divf": "quotient", "divsi": "quotient", "divui": "quotient",
    "maximumf": "max", "maxsi": "max", "maxui": "max", "minimumf": "min", "minsi": "min", "minui": "min",
    "negf": "negated", "absf": "abs", "powf": "power", "roundeven": "rounded", "select": "selected",
    "andi": "and", "ori": "or", "xori": "xor", "shli": "shifted", "shrsi": "shifted", "shrui": "shifted",
}  # fmt: skip
"""A value is named after the op that makes it: by this table, or else by the op's own name."""


@dataclass
class Accumulator(Carried):
    """A carried variable that combines terms. `value` may be wider than they are."""

    builder: LoopBuilder
    combiner: str
    dtype: DType

    def add(self, term: SSAValue) -> None:
        if term.type != self.value.type:
            term = self.builder.apply("arith.extf", term, to=self.value.type, name="wide_term")
        self.value = self.builder.apply(self.combiner, self.value, term, name=f"{self.name}_next")

    @property
    def result(self) -> SSAValue:
        """This says what the loops have combined, in the type of the terms."""
        type = scalar_type(self.dtype)
        if self.value.type == type:
            return self.value
        return self.builder.apply("arith.truncf", self.value, to=type, name=f"{self.name}_{type}")


class NestBuilder(LoopBuilder):
    """Builds the nest that replaces a kernel op. It computes each expression once, far out."""

    def __init__(
        self,
        kernel: Operation,
        symbols: ModuleSymbols,
        constants: dict[Hashable, SSAValue],
        names: Mapping[Var | Expr, str],
    ):
        function = kernel.parent_op()
        assert isinstance(function, FuncOp)
        super().__init__(function, constants)
        self.kernel, self.symbols, self.names = kernel, symbols, names
        self._positions: dict[Var, SSAValue] = {}
        self._inputs: dict[Scalar, SSAValue] = {}

    # Axes

    @contextmanager
    def loops(self, axes: Iterable[Var], *carried: Carried) -> Iterator[None]:
        """Build one loop for each axis, the first outermost. An axis of one position needs none."""
        with ExitStack() as stack:
            for axis in axes:
                if axis.extent > 1:
                    name = self.names.get(axis, axis.name)
                    position = stack.enter_context(self.loop(name, axis.extent, *carried))
                    stack.enter_context(self.bind(axis, position))
            yield

    @contextmanager
    def bind(self, axis: Var, position: SSAValue) -> Iterator[None]:
        """Put an axis at a position, for the expressions that are built meanwhile."""
        outer, self._positions = self._positions, self._positions | {axis: position}
        yield
        self._positions = outer

    @contextmanager
    def where(self, predicate: Predicate, *carried: Carried) -> Iterator[None]:
        """Build what runs only where a predicate holds."""
        with self.when([self._check_range(check) for check in predicate], *carried):
            yield

    def accumulator(
        self, name: str, combiner: str, dtype: DType, axes: Sequence[Var]
    ) -> Accumulator:
        """Return a variable that starts at the combiner's identity, for a loop over these axes."""
        is_long = combiner == "arith.addf" and dtype is f32 and num_points(axes) > LONGEST_F32_SUM
        identity = self.constant(
            scalar_type(f64 if is_long else dtype), scalar.identity(combiner, dtype)
        )
        return Accumulator(name, identity, self, combiner, dtype)

    @contextmanager
    def scratch(self, name: str, dtype: DType, axes: Sequence[Var]) -> Iterator[SSAValue]:
        """Allocate a buffer with one element for each point of some axes."""
        type = MemRefType(scalar_type(dtype), [axis.extent for axis in axes])
        buffer = self.insert(memref.AllocOp([], [], type), name).results[0]
        yield buffer
        self.insert(memref.DeallocOp.get(buffer))

    # Index expressions

    def index(self, expr: Expr) -> SSAValue:
        """Return an index expression's value. Outer loops' terms are added first, so that they hoist."""
        terms = [(self._atom(atom), factor) for atom, factor in expr.terms]
        if not terms:
            return self.constant(INDEX, expr.constant)
        (first, factor), *rest = sorted(terms, key=lambda term: self.depth_of(term[0]))
        if factor < 0:
            total = self._add_term(self.constant(INDEX, expr.constant), first, factor)
        else:
            total = self._add_constant(self._scale(first, factor), expr.constant)
        for value, factor in rest:
            total = self._add_term(total, value, factor)
        return self.name(total, self.names[expr]) if expr in self.names else total

    def positions(self, axes: Iterable[Var]) -> list[SSAValue]:
        return [self.index(axis.expr) for axis in axes]

    def _atom(self, atom: Atom) -> SSAValue:
        if isinstance(atom, Var):
            return self._positions[atom]
        # An unsigned division rounds down if the dividend is first raised above zero.
        raised = max(0, -(atom.of.bounds[0] // atom.by))
        dividend = self.index(atom.of + raised * atom.by)
        if not isinstance(atom, Quotient):
            return self.apply(
                "arith.remui", dividend, atom.by, name=_derive(dividend, f"mod{atom.by}")
            )
        quotient = self.apply(
            "arith.divui", dividend, atom.by, name=_derive(dividend, f"div{atom.by}")
        )
        return self._add_constant(quotient, -raised)

    def _scale(self, value: SSAValue, factor: int) -> SSAValue:
        if factor == 1:
            return value
        return self.apply("arith.muli", value, factor, name=_derive(value, f"x{factor}"))

    def _add_constant(self, value: SSAValue, constant: int) -> SSAValue:
        if constant > 0:
            return self.apply("arith.addi", value, constant, name=_derive(value, f"plus{constant}"))
        if constant < 0:
            return self.apply(
                "arith.subi", value, -constant, name=_derive(value, f"minus{-constant}")
            )
        return value

    def _add_term(self, total: SSAValue, value: SSAValue, factor: int) -> SSAValue:
        op, word = ("arith.addi", "plus") if factor > 0 else ("arith.subi", "minus")
        term = self._scale(value, abs(factor))
        return self.apply(op, total, term, name=_derive(total, f"{word}_{term.name_hint}"))

    def _check_range(self, check: RangeCheck) -> SSAValue:
        """One unsigned comparison tests both ends, since it takes a negative index for a huge one."""
        index = self.index(check.index)
        if check.limit == 1:
            return self.compare("eq", index, 0, f"{index.name_hint}_is_zero")
        return self.compare("ult", index, check.limit, f"{index.name_hint}_inside")

    # Scalar expressions

    def define(self, given: Input, value: SSAValue) -> None:
        """Supply a value that the kernel's expressions take as given, such as the accumulator."""
        self._inputs[given] = value

    def value(self, root: Scalar) -> SSAValue:
        """Return a scalar expression's value at the current position of its axes."""
        for node in scalar.walk(
            [root], stop=lambda node: _is_opaque(node) or bool(self._find(node))
        ):
            if not self._find(node):
                self.remember(self._key(node), self._compute(node))
        value = self._find(root)
        assert value
        return value

    def multiply(self, lhs: SSAValue, rhs: SSAValue, dtype: DType) -> SSAValue:
        return self.apply(
            "arith.mulf" if dtype.is_float else "arith.muli", lhs, rhs, name="product"
        )

    def contract(self, terms: Contraction, name: str) -> SSAValue:
        """Return a sum of products. Terms that do not exist, such as padding, are skipped."""
        dtype = terms.type
        total = self.accumulator(
            name, "arith.addf" if dtype.is_float else "arith.addi", dtype, terms.axes
        )
        with self.loops(terms.axes, total), self.where(terms.predicate, total):
            lhs, rhs = (self.value(scalar.cast(factor, dtype)) for factor in terms.args)
            total.add(self.multiply(lhs, rhs, dtype))
        return total.result

    def write(self, stores: Iterable[Store]) -> None:
        """Compute and store a kernel's results at the current position of its axes."""
        for store in stores:
            with self.where(store.predicate):
                value, buffer = self.value(store.value), memref_of(store.buffer)
                subscripts = self.subscripts(store.buffer, store.offset, store.predicate)
                if store.combiner:
                    earlier = self.load(buffer, subscripts, "partial")
                    value = self.apply(store.combiner, earlier, value, name="partial_next")
                self.store(value, buffer, subscripts)

    def subscripts(self, flat: SSAValue, offset: Expr, predicate: Predicate = ()) -> list[SSAValue]:
        return [
            self.index(each) for each in find_subscripts(memref_of(flat).type, offset, predicate)
        ]

    def _key(self, node: Scalar) -> Hashable:
        return node, *(self._positions.get(axis) for axis in node.vars)

    def _find(self, node: Scalar) -> SSAValue | None:
        return self._inputs.get(node) or self.recall(self._key(node))

    def _compute(self, node: Scalar) -> SSAValue:
        match node:
            case Constant():
                return conversions.make_constant(self, node.type, node.value)
            case Index():
                index = self.index(node.index)
                type = scalar_type(node.type)
                return self.apply(
                    "arith.index_cast", index, to=type, name=_derive(index, str(type))
                )
            case InRange():
                return self.all_of([self._check_range(check) for check in node.predicate])
            case Load():
                return self._load(node)
            case Reduce():
                return self._reduce(node)
            case At():
                position = self.apply(
                    "arith.index_cast", self.value(node.position), to=INDEX, name="position"
                )
                with self.bind(node.axis, position):
                    return self.value(node.body)
        assert isinstance(node, Apply), "the pattern must define each input of its kernel"
        return self._select_branch(node) if _is_opaque(node) else self._apply(node)

    def _depth_needed(self, node: Scalar) -> int:
        positions = [self._positions[axis] for axis in node.vars]
        inputs = [self._inputs[each] for each in scalar.walk([node]) if each in self._inputs]
        return self.depth_of(*positions, *inputs)

    def _load(self, node: Load) -> SSAValue:
        """A kernel never reads what it writes, so a load may leave loops. It leaves no conditional."""
        buffer = memref_of(node.buffer)
        name = f"{buffer.name_hint}_elem"
        with self.at_depth(max(self._depth_needed(node), self.guarded_depth)):
            element = Carried(name, self.constant(scalar_type(node.type), 0))
            with self.where(node.predicate, element):
                subscripts = self.subscripts(node.buffer, node.offset, node.predicate)
                element.value = self.load(buffer, subscripts, name)
        return element.value

    def _reduce(self, node: Reduce) -> SSAValue:
        with self.at_depth(self._depth_needed(node)):
            total = self.accumulator(
                _name_result(node.combiner), node.combiner, node.type, node.axes
            )
            with self.loops(node.axes, total):
                total.add(self.value(node.body))
            return total.result

    def _select_branch(self, node: Apply) -> SSAValue:
        """Compute a part of a concat or a pad only where it is chosen. Its loads then need no guard."""
        condition, chosen, otherwise = node.args
        assert isinstance(condition, InRange)
        with self.at_depth(max(self._depth_needed(node), self.guarded_depth)):
            element = Carried("element", self.value(otherwise))
            with self.where(condition.predicate, element):
                element.value = self.value(chosen)
        return element.value

    def _apply(self, node: Apply) -> SSAValue:
        match node:
            # Fusion spells a sum this way to forbid a fused multiply-add, which no nest allows anyway.
            case Apply(op="arith.subf", operands=(lhs, Apply(op="arith.negf", operands=(rhs,)))):
                return self.apply("arith.addf", self.value(lhs), self.value(rhs), name="sum")
        operands = [self.value(arg) for arg in node.args]
        if node.op in conversions.CASTS:
            return conversions.convert(self, self.symbols, self.kernel, node, operands[0])
        if node.op.startswith("arith.cmp"):
            return self.compare(node.flag, operands[0], operands[1], f"is_{node.flag}")
        return self.apply(node.op, *operands, name=_name_result(node.op))


def _is_opaque(node: Scalar) -> bool:
    """Return whether a node's operands are computed in a loop or a conditional of its own."""
    if isinstance(node, Apply) and node.op == "arith.select" and isinstance(node.args[0], InRange):
        return any(load.predicate for load in scalar.find_loads([node.args[1]]))
    return isinstance(node, Reduce | At)


def _name_result(op: str) -> str:
    kind = op.partition(".")[2]
    return RESULT_NAMES.get(kind, kind)


def _derive(value: SSAValue, suffix: str) -> str:
    """Name an index after how it is made, as in %oh_x2_minus1, while that stays short."""
    name = f"{value.name_hint}_{suffix}"
    return name if len(name) <= LONGEST_NAME and not name.startswith("index") else "index"
