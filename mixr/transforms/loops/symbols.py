"""The globals and the helper functions that the nests of one module share."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import cast

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    AnyDenseElement,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    MemRefType,
    ModuleOp,
    StringAttr,
    TensorType,
    UnitAttr,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import functions, upstream
from mixr.transforms.loops.builder import LoopBuilder


class ModuleSymbols:
    """Adds each symbol under a name of its own, before the function that first needs it."""

    def __init__(self, module: ModuleOp):
        self._names, self._helpers = functions.SymbolNamer(module), dict[Hashable, FuncOp]()

    def add_global(
        self, user: Operation, name: str, type: MemRefType, data: bytes, is_constant: bool = True
    ) -> memref.GetGlobalOp:
        """Add a `memref.global` that holds the data, and return a new op that refers to it."""
        tensor = TensorType(cast(AnyDenseElement, type.element_type), type.shape)
        value = DenseIntOrFPElementsAttr(tensor, BytesAttr(data))
        properties: dict[str, Attribute] = {
            "sym_name": StringAttr(symbol := self._names.make_unique(name)),
            "sym_visibility": StringAttr("private"),
            "type": type,
            "initial_value": value,
        }
        if is_constant:
            properties["constant"] = UnitAttr()
        self._insert(upstream.GlobalOp.create(properties=properties), user)
        reference = memref.GetGlobalOp(symbol, type)
        reference.memref.name_hint = make_value_name(name)
        return reference

    def define_helper(
        self,
        user: Operation,
        name: str,
        arguments: Mapping[str, Attribute],
        build: Callable[..., SSAValue],
        variant: Hashable = None,
        finish: Callable[[FuncOp], None] | None = None,
    ) -> FuncOp:
        """Return the private function whose result `build(builder, *arguments)` gives.

        It is defined once for each name and `variant`, and then given to `finish`.
        """
        if (name, variant) not in self._helpers:
            types = list(arguments.values())
            block = Block([end := ReturnOp()], arg_types=types)
            for argument, hint in zip(block.args, arguments):
                argument.name_hint = hint
            helper = FuncOp(self._names.make_unique(name), (types, []), Region(block), "private")
            builder = LoopBuilder(helper, {})
            end.operands = [build(builder, *block.args)]
            block.insert_ops_before(builder.finish(user), end)
            helper.update_function_type()
            if finish:
                finish(helper)
            sort_constants(helper)
            self._helpers[name, variant] = helper
            self._insert(helper, user)
        return self._helpers[name, variant]

    def _insert(self, symbol: Operation, user: Operation) -> None:
        symbol.location = user.location
        while (around := user.parent_op()) and not isinstance(around, ModuleOp):
            user = around
        Rewriter.insert_op(symbol, InsertPoint.before(user))


def make_value_name(text: str) -> str:
    """Return a name for an SSA value that is as near to any text as the syntax allows."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:60]
    return name if re.match(r"[A-Za-z]", name) else f"v{name}"


def sort_constants(function: FuncOp) -> None:
    """Move a function's constants to its top: indices first, and each type in rising order."""

    def order(op: Operation) -> tuple[bool, str, bool, float]:
        type, value = str(op.results[0].type), op.properties["value"].value.data  # pyright: ignore[reportAttributeAccessIssue]
        is_nan = value != value
        return type != "index", type, is_nan, 0 if is_nan else value

    block = function.body.block
    constants = [block.detach_op(op) for op in list(block.ops) if op.name == "arith.constant"]
    Rewriter.insert_op(sorted(constants, key=order), InsertPoint.at_start(block))
