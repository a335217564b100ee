"""The `outline-stages` pass moves the tensor ops between control ops into functions: the stages.

What remains is a driver, which has only calls and control ops. A stage computes what the next control
op needs, and no more, so that later ops stay together and fuse. It also returns those of its values
that later stages use. Views and constants are not passed on: each stage makes its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.algebra import sizes
from mixr.dialects import control, dims, functions, products, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.verify_dims import find_sizes
from mixr.frontend import mlir

MAX_SHARED_OPS = 100
"""Stages of up to so many ops share one function if they are equal, as the steps of equal layers are."""
MAX_VARIED_PRODUCTS = 24
"""With products of more shapes, a function is large as a whole, however small each stage is."""

Stored = dict[SSAValue, SSAValue]
"""Each value that a stage has returned maps to the result of its call."""


@dataclass(frozen=True)
class OutlineStages(ModulePass):
    """Move the tensor ops between a function's control ops into functions of their own."""

    name = "outline-stages"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.list_lowerable(op):
            if control.has_control_flow(function):
                _Outliner(function).outline()


def pack(value: SSAValue) -> Shaped:
    return Shaped.of(shaped(value).shape, shaped(value).dtype)


class _Outliner:
    def __init__(self, function: FuncOp):
        self.function, self.names = function, functions.SymbolNamer(function)
        self.inputs = dict[SSAValue, str](zip(function.args, signature.input_names(function)))
        self.weights = set[SSAValue](function.args[len(self.inputs) :])
        self.ops = [op for op in function.walk() if isinstance(op, mx.TensorOp)]
        self.position = {op: i for i, op in enumerate(self.ops)}
        self.constants = set(self.weights)
        """These values depend on no input."""
        for op in self.ops:
            if self.constants.issuperset(op.operands):
                self.constants.add(op.result)
        forms = {(op.name, *op.inputs) for op in self.ops if isinstance(op, mx.ContractionOp)}
        self.is_large = len(forms) > MAX_VARIED_PRODUCTS
        self.shared: dict[str, FuncOp] = {}
        self.count = 0

    def outline(self) -> None:
        self._outline_block(self.function.body.block, {}, dims.read_requirements(self.function))
        for op in reversed(self.ops):
            Rewriter.erase_op(op)

    def _outline_block(self, block: Block, stored: Stored, facts: Sequence[int]) -> None:
        own = (op for op in block.ops if isinstance(op, control.RequireOp))
        facts = [*facts, *(size for op in own for size in op.sizes)]
        steps = [op for op in block.ops if not isinstance(op, mx.TensorOp)]
        is_plain = all(isinstance(op, control.RequireOp) for op in steps[:-1])
        for op in steps:
            # The host repeats such a body by itself, if its one call writes all that it yields.
            is_trip = is_plain and isinstance(op.parent_op(), control.LoopOp)
            self._supply(op, stored, facts, copies_all=is_trip)
            for region in op.regions:
                self._outline_block(region.block, dict(stored), facts)

    def _supply(
        self, op: Operation, stored: Stored, facts: Sequence[int], copies_all: bool
    ) -> None:
        """Put the call before an op that computes its operands, and what its regions read."""
        operands = [stored.get(value, value) for value in op.operands]
        is_declared = isinstance(op, CallOp | ReturnOp)
        types = [shaped(value) if is_declared else pack(value) for value in op.operands]
        missing = [
            i
            for i, (value, type) in enumerate(zip(operands, types))
            if copies_all or not self._is_at_hand(value, type, isinstance(op, CallOp))
        ]
        wanted = [(op.operands[i], types[i]) for i in missing]
        roots = (root for x in _list_captures(op) for root in self._list_roots(x, stored))
        wanted += [(x, pack(x)) for x in dict.fromkeys(roots) if (x, pack(x)) not in wanted]
        if wanted:
            ops = self._find_ops([value for value, _ in wanted], stored)
            wanted += [(x, pack(x)) for x in self._find_used_later(ops, dict(wanted))]
            results = self._call_stage(ops, wanted, stored, facts, op)
            for (value, _), result in zip(wanted, results):
                if value not in self.constants and isinstance(value.owner, mx.TensorOp):
                    stored[value] = result
            for i, result in zip(missing, results):
                operands[i] = result
        op.operands = operands

    def _is_at_hand(self, value: SSAValue, type: Shaped, takes_weights: bool) -> bool:
        is_in_memory = takes_weights or value not in self.weights
        return is_in_memory and not isinstance(value.owner, mx.TensorOp) and value.type == type

    def _is_free(self, op: mx.TensorOp) -> bool:
        return isinstance(op, mx.ViewOp) or op.result in self.constants

    def _list_roots(self, value: SSAValue, stored: Stored) -> Iterator[SSAValue]:
        """Yield what must be stored for a later stage to have a value."""
        while isinstance(op := value.owner, mx.TensorOp) and value not in stored:
            if value in self.constants:
                return
            if not isinstance(op, mx.ViewOp):
                yield value
                return
            value = op.input

    def _find_ops(self, wanted: Sequence[SSAValue], stored: Stored) -> list[mx.TensorOp]:
        found, frontier = set[mx.TensorOp](), list(wanted)
        while frontier:
            op = (value := frontier.pop()).owner
            if isinstance(op, mx.TensorOp) and value not in stored and op not in found:
                found.add(op)
                frontier += op.operands
        return sorted(found, key=self.position.__getitem__)

    def _find_used_later(
        self, ops: Sequence[mx.TensorOp], returned: dict[SSAValue, Shaped]
    ) -> list[SSAValue]:
        """Return the further values that a stage must store, for the ops that are not in it."""
        settled, found = set[Operation](ops), list[SSAValue]()
        for op in reversed(ops):
            if op.result not in returned and any(
                x.operation not in settled for x in op.result.uses
            ):
                if self._is_free(op):
                    settled.remove(op)  # A later stage makes it again, and so needs its operands.
                else:
                    found.append(op.result)
        return found[::-1]

    def _call_stage(
        self,
        ops: Sequence[mx.TensorOp],
        wanted: Sequence[tuple[SSAValue, Shaped]],
        stored: Stored,
        facts: Sequence[int],
        before: Operation,
    ) -> Sequence[SSAValue]:
        made = {op.result for op in ops}
        used = [value for op in ops for value in op.operands] + [value for value, _ in wanted]
        sources = [value for value in dict.fromkeys(used) if value not in made]
        data = [stored.get(x, x) for x in sources if x not in self.weights]
        weights = [x for x in sources if x in self.weights]
        lengths = [n for value in data for n in shaped(value).shape]
        symbols = sizes.find_symbols(*lengths, *(n for op in ops for n in find_sizes(op)))
        told = [control.SizeArgumentOp(n) for n in symbols.values() if n not in lengths]
        operands = [*data, *(op.result for op in told), *weights]

        block = Block(arg_types=[value.type for value in operands])
        arguments = dict[SSAValue, SSAValue](zip(operands, block.args))
        moved = {value: arguments[stored.get(value, value)] for value in sources}
        block.add_ops([op.clone(moved) for op in ops])
        copies = [mx.ReshapeOp.make([moved[x]], [type], dims=type.shape) for x, type in wanted]
        for copy, (value, _) in zip(copies, wanted):
            copy.location = (value.owner if value in made else before).location  # pyright: ignore
        block.add_ops([*copies, ReturnOp(*copies)])
        stage = FuncOp("stage", (block.arg_types, [type for _, type in wanted]), Region(block))
        names = [
            self.inputs.get(x, f"value{i}") for i, x in enumerate(operands[: len(data + told)])
        ]
        self._describe(stage, names, symbols, facts)

        call = CallOp(self._add_function(stage), operands, [type for _, type in wanted])
        call.location = before.location
        Rewriter.insert_op([*told, call], InsertPoint.before(before))
        return call.results

    def _describe(
        self, stage: FuncOp, inputs: list[str], symbols: dict[str, int], facts: Sequence[int]
    ) -> None:
        """Give a stage its names, and what the driver knows of its symbols."""
        signature.describe(stage, inputs, signature.output_names(stage), [])
        stated = dims.read_stated_ranges(self.function)
        if ranges := {name: stated[name] for name in symbols if name in stated}:
            dims.write_ranges(stage, ranges)
        own = (size for size in facts if sizes.find_symbols(size).keys() <= symbols.keys())
        dims.add_requirements(stage, own)
        if arch := functions.arch_of(self.function):
            stage.attributes["arch"] = StringAttr(arch)
        if self.is_large:
            stage.attributes[dims.FEW_VARIANTS] = UnitAttr()
        if pin := self.function.attributes.get(functions.PERF_CONFIG):
            stage.attributes[functions.PERF_CONFIG] = pin
        stage.location = self.function.location

    def _add_function(self, stage: FuncOp) -> str:
        """Put a stage in the module, unless an equal one is there. Return the name to call."""
        if len(stage.body.ops) <= MAX_SHARED_OPS:
            for op in products.walk_products(unnamed := stage.clone()):
                op.attributes.pop(products.NODES, None)
            if (equal := self.shared.setdefault(mlir.text_of(unnamed), stage)) is not stage:
                return functions.name_of(equal)
        self.count += 1
        name = self.names.make_unique(f"{functions.name_of(self.function)}_stage{self.count}")
        stage.sym_name = StringAttr(name)
        Rewriter.insert_op(stage, InsertPoint.before(self.function))
        return name


def _list_captures(op: Operation) -> list[SSAValue]:
    """Return the values from outside an op that its regions use."""
    inner = [each for region in op.regions for each in region.walk()]
    own = set(inner)
    used = (value for each in inner for value in each.operands)
    return [x for x in used if isinstance(x.owner, Operation) and x.owner not in own]
