"""Print a simt function as LLVM IR: the arithmetic and control flow that all targets share.

A simt value is a list of LLVM values, its parts. A GPU has one part for each element, and a
CPU has one part for the whole vector.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from xdsl.dialects import arith, scf
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mixr.dialects import arithmetic, fast_ir
from mixr.dialects.syntax import dtype_of, location_of
from mixr.dtypes import DTYPES, DType, f32, f64
from mixr.support.errors import Error
from mixr.targets import Target

# Sums may fuse with products. Differences may not: in x*c - max(x*c), both must round alike.
BINARY = {
    "addf": "fadd contract", "subf": "fsub", "mulf": "fmul contract", "divf": "fdiv",
    "addi": "add", "subi": "sub", "muli": "mul", "divsi": "sdiv", "divui": "udiv", "remui": "urem",
    "andi": "and", "ori": "or", "xori": "xor", "shli": "shl", "shrsi": "ashr", "shrui": "lshr",
}  # fmt: skip
CASTS = {
    "extf": "fpext", "truncf": "fptrunc", "extsi": "sext", "extui": "zext", "trunci": "trunc",
    "sitofp": "sitofp", "uitofp": "uitofp", "bitcast": "bitcast",
}  # fmt: skip
INTRINSICS = {
    "maximumf": "maximum", "minimumf": "minimum", "maxsi": "smax", "maxui": "umax",
    "minsi": "smin", "minui": "umin", "fptosi": "fptosi.sat", "fptoui": "fptoui.sat",
    "absf": "fabs", "ceil": "ceil", "floor": "floor", "roundeven": "roundeven", "sqrt": "sqrt",
    "fma": "fmuladd", "maxnumf": "maxnum",
}  # fmt: skip
FLOATS = {"f64": "double", "f32": "float", "f16": "half", "bf16": "bfloat"}

_KINDS = {*BINARY, *CASTS, *INTRINSICS, "cmpi", "cmpf", "select", "negf"}
_TERMINATORS = scf.YieldOp.name, ReturnOp.name

Parts = list[str]


class FunctionPrinter:
    """A subclass prints the op `dialect.name` in its method `dialect_name`."""

    def __init__(self, kernel: FuncOp, target: Target):
        self.kernel, self.target = kernel, target
        self.lines: list[str] = ["entry:"]
        self.label = "entry"
        self.parts: dict[SSAValue, Parts] = {}
        self._numbers = itertools.count()
        self._scalar_types = _name_scalar_types(tuple(target.native_floats))

    def scalar_type(self, dtype: DType) -> str:
        """Return an element's LLVM type. Floats that the target lacks are carried as their bits."""
        return self._scalar_types[dtype]

    def part_type(self, type: Attribute) -> str:
        raise NotImplementedError

    def typed(self, value: SSAValue) -> Parts:
        """Return each part of a value after its type, as an operand is written."""
        type = self.part_type(value.type)
        return [f"{type} {part}" for part in self.parts[value]]

    def typed_scalar(self, value: SSAValue) -> str:
        """Return a value that has one part, with its type."""
        return self.typed(value)[0]

    def new_name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, text: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def start_block(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def literal(self, dtype: DType, value: float | int) -> str:
        if not dtype.is_float:
            return str(bool(value)).lower() if dtype.bits == 1 else str(value)
        if dtype in (f32, f64):  # Written as the bits of the double that equals it.
            return f"0x{struct.unpack('Q', struct.pack('d', value))[0]:016X}"
        bits = int(np.array(value).astype(dtype.numpy).view(f"uint{8 * dtype.bytes}"))
        prefix = {"half": "0xH", "bfloat": "0xR"}.get(self.scalar_type(dtype))
        return f"{prefix}{bits:04X}" if prefix else str(bits)

    def emit_block(self, block: Block) -> None:
        kind: type[FunctionPrinter] = self.__class__
        for op in fast_ir.list_ops(block):
            if op.name not in _TERMINATORS and (parts := _find_method(kind, op.name)(self, op)):
                (result,) = op.results
                self.parts[result] = parts

    def arith_constant(self, op: arith.ConstantOp) -> Parts:
        dtype = dtype_of(op.result.type)
        return [self.literal(dtype, value) for value in arithmetic.constant_values(op)]

    def emit_arithmetic(self, op: Operation) -> Parts:
        kind = op.name.partition(".")[2]
        if op.name not in arithmetic.OPS or kind not in _KINDS:
            raise Error(f"the {self.target.name} back end cannot emit {op.name}", location_of(op))
        *leading, final = op.operands
        last = self.parts[final]
        if kind in BINARY:  # Most ops are these.
            start, first = f"{BINARY[kind]} {self.part_type(final.type)}", self.parts[leading[0]]
            return emit_distinct([f"{start} {a}, {b}" for a, b in zip(first, last)], self.emit)
        result, flag = self.part_type(op.results[0].type), arithmetic.flag_of(op)

        def format_instruction(operands: Sequence[str], last: str) -> str:
            if kind in CASTS:
                return f"{CASTS[kind]} {operands[0]} to {result}"
            if kind in INTRINSICS:
                return f"call {result} @llvm.{INTRINSICS[kind]}({', '.join(operands)})"
            if kind.startswith("cmp"):
                return f"{kind[-1]}cmp {flag} {operands[0]}, {last}"
            return f"{'fneg' if kind == 'negf' else 'select'} {', '.join(operands)}"

        first, *others = map(self.typed, op.operands)
        if len(first) < len(last):  # A select may have one condition for all elements.
            first = first * len(last)
        each = zip(zip(first, *others), last)
        return emit_distinct(each, lambda key: self.emit(format_instruction(*key)))

    def scf_if(self, op: scf.IfOp) -> None:
        then, otherwise, after = (self.new_name(prefix) for prefix in ("then", "else", "after"))
        self.lines.append(f"br {self.typed_scalar(op.cond)}, label %{then}, label %{otherwise}")
        sides: list[tuple[str, list[tuple[str, Parts]]]] = []
        for label, region in (then, op.true_region), (otherwise, op.false_region):
            self.start_block(label)
            for block in region.blocks:
                self.emit_block(block)
                yielded = (
                    [self.to_iter_arg(v) for v in block.last_op.operands] if block.last_op else []
                )
                sides.append((self.label, yielded))
            self.lines.append(f"br label %{after}")
        self.start_block(after)
        if op.results:
            (first, ours), (second, theirs) = sides
            merged = [
                [self.emit(f"phi {type} [{a}, %{first}], [{b}, %{second}]") for a, b in zip(x, y)]
                for (type, x), (_, y) in zip(ours, theirs)
            ]
            for result, parts in zip(op.results, merged):
                self.parts[result] = self.from_iter_arg(result.type, parts)

    def to_iter_arg(self, value: SSAValue) -> tuple[str, Parts]:
        """Return the type and the parts in which a loop or a branch carries a value."""
        return self.part_type(value.type), self.parts[value]

    def from_iter_arg(self, type: Attribute, carried: Parts) -> Parts:
        return carried

    def scf_for(self, op: scf.ForOp) -> None:
        counter, *arguments = op.body.block.args
        last = op.body.block.last_op
        assert last is not None

        def body(i: str, carried: list[Parts]) -> list[Parts]:
            self.parts[counter] = [i]
            for argument, parts in zip(arguments, carried):
                self.parts[argument] = self.from_iter_arg(argument.type, parts)
            self.emit_block(op.body.block)
            return [self.to_iter_arg(value)[1] for value in last.operands]

        start, stop, step = (self.parts[value][0] for value in (op.lb, op.ub, op.step))
        initial = [self.to_iter_arg(value) for value in op.iter_args]
        final = self.emit_loop(self.part_type(counter.type), start, stop, step, initial, body)
        for result, parts in zip(op.results, final):
            self.parts[result] = self.from_iter_arg(result.type, parts)

    def emit_loop(
        self,
        type: str,
        start: str,
        stop: str,
        step: str,
        initial: list[tuple[str, Parts]],
        body: Callable[[str, list[Parts]], list[Parts]],
    ) -> list[Parts]:
        """Emit a rotated loop, which is tested before it and at its end. Return the carried values."""
        before, head, after, i = (
            self.label,
            self.new_name("loop"),
            self.new_name("after"),
            self.new_name(),
        )
        self.lines.append(
            f"br i1 {self.emit(f'icmp slt {type} {start}, {stop}')}, label %{head}, label %{after}"
        )
        self.start_block(head)
        phis_at = len(self.lines)
        carried = [[self.new_name() for _ in parts] for _, parts in initial]
        final = body(i, carried)
        following = self.emit(f"add nsw {type} {i}, {step}")
        again = self.emit(f"icmp slt {type} {following}, {stop}")
        self.lines.append(f"br i1 {again}, label %{head}, label %{after}")

        def phi(type: str, first: str, later: str, end: str = self.label) -> str:
            return f"phi {type} [{first}, %{before}], [{later}, %{end}]"

        merged = [
            [phi(t, *pair) for pair in zip(first, last)] for (t, first), last in zip(initial, final)
        ]
        names, texts = (
            itertools.chain([i], *carried),
            itertools.chain([phi(type, start, following)], *merged),
        )
        self.lines[phis_at:phis_at] = [f"{name} = {text}" for name, text in zip(names, texts)]
        self.start_block(after)
        return [[self.emit(text) for text in texts] for texts in merged]


@cache
def _name_scalar_types(native_floats: tuple[DType, ...]) -> dict[DType, str]:
    as_bits = {x: f"i{8 * x.bytes if x.is_float else x.bits}" for x in DTYPES.values()}
    return as_bits | {x: FLOATS[x.name] for x in (f32, f64, *native_floats)}


@cache
def _find_method(printer: type[FunctionPrinter], op_name: str) -> Callable[..., Parts | None]:
    return getattr(printer, op_name.replace(".", "_"), printer.emit_arithmetic)


def emit_distinct(inputs: Iterable[Any], make: Callable[[Any], str]) -> Parts:
    """Emit one instruction for each input. Equal inputs, such as those of a broadcast, share one."""
    made: dict[Any, str] = {}
    return [made.get(each) or made.setdefault(each, make(each)) for each in inputs]
