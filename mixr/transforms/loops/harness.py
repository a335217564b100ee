"""The `lower-harness` pass: the `@main` of `mixr-gen -ph`, as code that upstream's runner can run.

What needs no nest is done now: the fills and the reference's results become globals. `@main` then
calls the nests, and prints through upstream's `printMemrefF32` and `printMemrefI64`.
"""

import time
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import memref
from xdsl.dialects.builtin import MemRefType, ModuleOp, UnrankedMemRefType
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolTable

from mixr.algebra import scalar
from mixr.dialects import functions, host, upstream
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.values import Array
from mixr.dialects.nests import memref_type, scalar_type
from mixr.dialects.syntax import location_of
from mixr.dtypes import DType, f32, i64
from mixr.reference import arrays, fills
from mixr.reference.evaluate import estimate_footprint, evaluate
from mixr.support import memory
from mixr.support.errors import Error
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.loops import LowerToLoops, conversions
from mixr.transforms.loops.builder import LoopBuilder
from mixr.transforms.loops.symbols import ModuleSymbols, sort_constants

TEXT_BYTES = 16
"""Each byte of a buffer takes about this many on its way into the text."""


@dataclass(frozen=True)
class LowerHarness(ModulePass):
    """Lower to loops, and also the @main of mixr-gen -ph, for upstream's mlir-cpu-runner."""

    name = "lower-harness"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        LowerToLoops().apply(ctx, op)
        harnesses = list(filter(functions.is_harness, functions.outer_functions(op)))
        if not harnesses:
            raise Error(
                "this module has no @main to lower; mixr-gen -ph -pr adds one", location_of(op)
            )
        for main in harnesses:
            _HarnessLowering(op, main).run()


class _HarnessLowering:
    def __init__(self, module: ModuleOp, main: FuncOp):
        self.module, self.main, self.symbols = module, main, ModuleSymbols(module)
        self.b, self.random = LoopBuilder(main, {}), fills.GlibcRandom(1)
        self.contents: dict[SSAValue, Array] = {}
        """These are the flat buffers that are known before the program runs."""
        self.memrefs: dict[SSAValue, SSAValue] = {}

    def run(self) -> None:
        block = self.main.body.block
        old = [op for op in block.ops if not isinstance(op, ReturnOp)]
        for op in old:
            try:
                self._lower(op)
            except Error as error:
                raise error.at(location_of(op)) from None
        for op in reversed(old):
            block.erase_op(op)
        assert block.last_op
        Rewriter.insert_op(self.b.finish(self.main), InsertPoint.before(block.last_op))
        sort_constants(self.main)

    def _lower(self, op: Operation) -> None:
        match op:
            case host.SeedOp():
                self.random = fills.GlibcRandom(op.seed or int(time.time()))
            case host.FillOp():
                type = shaped(op.result)
                memory.require(
                    TEXT_BYTES * type.size * type.dtype.bytes, "writing this buffer as a global"
                )
                self.contents[op.result] = fills.make_buffer(op, self.random)
            case host.RunOp():
                self._lower_run(op)
            case host.ReferenceOp():
                self._evaluate_reference(op)
            case host.PrintOp():
                if shaped(op.buffer).size:  # Upstream would print an element that is not there.
                    self._lower_print(op.buffer)
            case host.VerifyOp():
                raise Error(
                    "only mixr-runner verifies; print with -pr and -pvr, and compare the two"
                )
            case _:
                raise Error(f"{op.name} cannot be part of a harness")

    def _get_memref(self, value: SSAValue, name: str) -> SSAValue:
        if value not in self.memrefs:
            self.memrefs[value] = self._add_global(value, name, is_constant=True)
        return self.memrefs[value]

    def _add_global(self, value: SSAValue, name: str, is_constant: bool) -> SSAValue:
        tensor, data = shaped(value), self._get_contents(value).tobytes()
        flat = MemRefType(scalar_type(tensor.dtype), [tensor.size])
        reference = self.symbols.add_global(self.main, f"{name}_data", flat, data, is_constant)
        return self.b.insert(reference, reference.memref.name_hint).results[0]

    def _get_contents(self, value: SSAValue) -> Array:
        if value not in self.contents:
            raise Error("this buffer must come from a host.fill, and not from another run")
        return self.contents[value]

    def _split_buffers(
        self, op: host.CallOp, function: FuncOp
    ) -> tuple[list[SSAValue], list[SSAValue]]:
        """Return a call's inputs, and the initial memory of its results."""
        arguments, results = functions.argument_types(function), functions.result_types(function)
        if list(op.operand_types) != arguments + results or list(op.result_types) != results:
            raise Error(f"the buffers of {op.name} do not fit the signature of @{op.function}")
        return list(op.buffers[: len(arguments)]), list(op.buffers[len(arguments) :])

    def _lower_run(self, op: host.RunOp) -> None:
        nest = functions.find_compiled_function(functions.find(self.module, op.function, op))
        if nest.parent is not self.main.parent:
            raise Error(
                f"a func.call cannot reach @{op.function}, so make the harness without --clone-harness"
            )
        inputs, initial = self._split_buffers(op, nest)
        flat = [self._get_memref(value, "input") for value in inputs]
        flat += [self._add_global(value, "result", is_constant=False) for value in initial]
        self.memrefs |= zip(op.outputs, flat[len(inputs) :])
        arguments: list[SSAValue] = []
        for buffer, value, argument in zip(flat, op.buffers, nest.args):
            type = memref_type(shaped(value))
            strides = [stride or 0 for stride in type.get_strides() or ()]
            cast = memref.ReinterpretCastOp.from_dynamic(
                buffer, [0], type.get_shape(), strides, type
            )
            arguments += self.b.insert(cast, argument.name_hint).results
        self.b.insert(CallOp(functions.name_of(nest), arguments, []))

    def _evaluate_reference(self, op: host.ReferenceOp) -> None:
        function = isolate_function(
            functions.find_reference(functions.find(self.module, op.function, op))
        )[1]
        if not functions.is_graph(function):
            raise Error(f"@{op.function} has no reference; run keep-reference before it is lowered")
        inputs, initial = self._split_buffers(op, function)
        memory.require(estimate_footprint(function), "evaluating the reference")
        results = evaluate(
            function, [arrays.view(self._get_contents(x), shaped(x)) for x in inputs]
        )
        for output, result, before in zip(op.outputs, results, initial):
            self.contents[output] = arrays.write_tensor(
                result, self._get_contents(before).copy(), shaped(output)
            )

    def _lower_print(self, value: SSAValue) -> None:
        """Print a whole flat buffer as mixr-runner does: floats as f32, and integers sign-extended."""
        b, tensor, source = self.b, shaped(value), self._get_memref(value, "expected")
        shown = f32 if tensor.dtype.is_float else i64
        wide = b.insert(
            memref.AllocOp([], [], MemRefType(scalar_type(shown), [tensor.size])), "shown"
        ).results[0]
        with b.loop("i", tensor.size) as i:
            b.store(self._widen(b.load(source, [i], "element"), tensor.dtype, shown), wide, [i])
        unranked = UnrankedMemRefType.from_type(scalar_type(shown))
        cast = b.insert(
            upstream.CastOp.create(operands=[wide], result_types=[unranked]), "unranked"
        )
        printer = f"printMemref{shown.name.upper()}"
        SymbolTable.insert_or_update(self.module, FuncOp.external(printer, [unranked], []))
        b.insert(CallOp(printer, cast.results, []))
        b.insert(memref.DeallocOp.get(wide))

    def _widen(self, element: SSAValue, dtype: DType, shown: DType) -> SSAValue:
        if dtype.kind == "signed" and dtype.bits < 8:
            raised = self.b.apply("arith.shli", element, 8 - dtype.bits, name="raised")
            element = self.b.apply("arith.shrsi", raised, 8 - dtype.bits, name="element")
        cast = scalar.cast(scalar.Input(dtype.stored, "element"), shown)
        if not isinstance(cast, scalar.Apply):
            return element
        return conversions.convert(self.b, self.symbols, self.main, cast, element)
