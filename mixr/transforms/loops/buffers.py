"""Patterns that turn a function's flat `host` buffers into shaped memrefs.

As in MLIR's dialect conversion, an `unrealized_conversion_cast` gives each new memref the old type
until the kernel ops that use it are lowered too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    FunctionType,
    MemRefType,
    UnrealizedConversionCastOp,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolTable

from mixr.algebra import scalar
from mixr.algebra.index import Expr, Var
from mixr.algebra.kernel_spec import Resample
from mixr.dialects import functions, host, kernel, nests, signature
from mixr.dialects.kernel import spec as kernel_spec
from mixr.dialects.syntax import dtype_of, length_of, location_of
from mixr.support.errors import Error
from mixr.transforms.loops.subscripts import infer_shape
from mixr.transforms.loops.symbols import ModuleSymbols, make_value_name


def memref_of(flat: SSAValue) -> SSAValue[MemRefType]:
    """Return the shaped memref behind a kernel op's flat buffer."""
    assert isinstance(flat.owner, UnrealizedConversionCastOp)
    return SSAValue.get(flat.owner.inputs[0], type=MemRefType)


def read_constant(flat: SSAValue) -> NDArray[Any] | None:
    """Return the elements of a kernel op's buffer, if it is a constant."""
    reference = memref_of(flat).owner
    if not isinstance(reference, memref.GetGlobalOp):
        return None
    table = SymbolTable.lookup_symbol(reference, reference.name_)
    assert isinstance(table, memref.GlobalOp) and isinstance(
        table.initial_value, DenseIntOrFPElementsAttr
    )
    return np.frombuffer(table.initial_value.data.data, dtype_of(flat.type).numpy)


def convert_signature(function: FuncOp) -> list[SSAValue]:
    """Make a function take memrefs, and one more for each result. Return those further arguments."""
    block = function.body.block
    arguments, results = functions.argument_types(function), functions.result_types(function)
    named, output_names = len(signature.input_names(function)), signature.output_names(function)
    for i, (name, tensor) in enumerate(zip(signature.argument_names(function), arguments)):
        hint = block.args[i].name_hint if i >= named else None
        new = Rewriter.replace_value_with_new_type(block.args[i], nests.memref_type(tensor))
        new.name_hint = hint or make_value_name(name)
    outputs: list[SSAValue] = []
    for name, tensor in zip(output_names, results):
        outputs.append(block.insert_arg(nests.memref_type(tensor), len(block.args)))
        outputs[-1].name_hint = make_value_name(name)
    function.function_type = FunctionType.from_lists(block.arg_types, [])
    nests.describe_tensors(function, arguments, results)
    return outputs


def _replace_buffer(
    op: Operation, new_ops: list[Operation], shaped: SSAValue, rewriter: PatternRewriter
) -> None:
    cast = UnrealizedConversionCastOp.get([shaped], op.result_types)
    for new in new_ops:
        new.location = op.location
    rewriter.replace(op, [*new_ops, cast])


@dataclass
class LowerResults(RewritePattern):
    """The buffer behind each returned `host.result` becomes the argument that the caller gives for it."""

    outputs: list[SSAValue]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ReturnOp, rewriter: PatternRewriter, /) -> None:
        results, op.operands = [value.owner for value in op.operands], []
        for result, output in zip(results, self.outputs):
            if not isinstance(result, host.ResultOp) or not isinstance(
                result.buffer.owner, host.AllocOp
            ):
                raise Error(
                    "each result must be the host.result of a buffer of its own", location_of(op)
                )
            _replace_buffer(result.buffer.owner, [], output, rewriter)


class LowerArgument(RewritePattern):
    """A `host.buffer` becomes the argument itself."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: host.BufferOp, rewriter: PatternRewriter, /) -> None:
        _replace_buffer(op, [], op.argument, rewriter)


class LowerAlloc(RewritePattern):
    """A `host.alloc` becomes a `memref.alloc`, and a `memref.dealloc` after its last use."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: host.AllocOp, rewriter: PatternRewriter, /) -> None:
        alloc = memref.AllocOp([], [], _infer_type(op.result))
        alloc.memref.name_hint = _name_buffer(op.result)
        users = _find_kernels(op.result)
        _replace_buffer(op, [alloc], alloc.memref, rewriter)
        if users:
            rewriter.insert(memref.DeallocOp.get(alloc), InsertPoint.after(users[-1]))


@dataclass
class LowerConstant(RewritePattern):
    """A `host.constant` becomes a constant `memref.global`."""

    symbols: ModuleSymbols

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: host.ConstantOp, rewriter: PatternRewriter, /) -> None:
        name = _name_buffer(op.result)
        reference = self.symbols.add_global(op, name, _infer_type(op.result), op.data.tobytes())
        _replace_buffer(op, [reference], reference.memref, rewriter)


def _name_buffer(flat: SSAValue) -> str:
    return (flat.name_hint or "buffer").removesuffix(kernel_spec.BUFFER_SUFFIX) or "buffer"


def _find_kernels(flat: SSAValue) -> list[kernel.KernelOp]:
    """Return the kernel ops that use a buffer, in order."""
    assert isinstance(flat.owner, Operation) and (block := flat.owner.parent)
    users = {block.find_ancestor_op_in_block(use.operation) for use in flat.uses}
    return [op for op in block.ops if op in users and isinstance(op, kernel.KernelOp)]


def _infer_type(flat: SSAValue) -> MemRefType:
    shape = infer_shape(length_of(flat.type), _list_offsets(flat))
    return MemRefType(nests.scalar_type(dtype_of(flat.type)), shape)


def _list_offsets(flat: SSAValue) -> Iterator[Expr]:
    for op in _find_kernels(flat):
        spec = kernel_spec.read(op)
        for access in (*spec.stores, *scalar.find_loads(spec.roots)):
            if access.buffer is flat:
                yield access.offset
        if isinstance(spec, Resample):
            for taps, output in zip(spec.taps, spec.outputs):
                if taps.weights is flat:
                    yield Var("tap", taps.count).expr * output.extent + output.expr
