"""Build a migraphx function from Python. Each op's type comes from its shape rule."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from mixr.dialects.migraphx import OPS, LiteralOp, ReshapeOp, Shaped, TensorOp, shaped
from mixr.dialects.syntax import to_attr
from mixr.dtypes import DType


def build_op(kind: str, operands: Sequence[SSAValue], hint: Shaped, **settings: Any) -> TensorOp:
    """Build an op in no block yet. `hint` supplies what its rule leaves to the declared result."""
    return OPS[kind].build_inferred(operands, hint, **settings)


class GraphBuilder:
    def __init__(self) -> None:
        self.entry = self.block = Block()
        """Ops go in `block`, which is another than the entry while a region is built."""

    def argument(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> SSAValue:
        return self.entry.insert_arg(Shaped.of(shape, dtype, strides), len(self.entry.args))

    @contextmanager
    def build_in(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def append(self, op: TensorOp) -> SSAValue:
        self.block.add_op(op)
        return op.result

    def op(
        self,
        kind: str,
        *operands: SSAValue,
        shape: Sequence[int] | None = None,
        dtype: DType | None = None,
        **settings: Any,
    ) -> SSAValue:
        """Add an op. `shape` and `dtype` supply what its rule leaves to its declared result."""
        if shape is None:
            shape = shaped(operands[0]).shape if operands else ()
        hint = Shaped.of(shape, dtype or shaped(operands[0]).dtype)
        return self.append(build_op(kind, operands, hint, **settings))

    def literal(self, values: Any, dtype: DType) -> SSAValue:
        return self.append(LiteralOp.of(values, dtype))

    def reshape(self, x: SSAValue, *shape: int) -> SSAValue:
        return self.op("reshape", x, dims=shape)

    def transpose(self, x: SSAValue, *order: int) -> SSAValue:
        return self.op("transpose", x, permutation=order)

    def broadcast(self, x: SSAValue, shape: Sequence[int]) -> SSAValue:
        """Repeat a value to a shape, by NumPy's rule."""
        if (missing := len(shape) - shaped(x).rank) and shaped(x).count > 1:
            x = self.reshape(x, *[1] * missing, *shaped(x).shape)
        return self.op("multibroadcast", x, shape=shape, out_lens=shape)

    def module(
        self,
        name: str,
        results: Sequence[SSAValue],
        strides: Sequence[Sequence[int] | None] = (),
        **attributes: Any,
    ) -> ModuleOp:
        """Return a module of the one function. A result without `strides` is packed and row-major."""
        outputs = []
        for value, own in zip_longest(results, strides):
            declared = Shaped.of(shaped(value).shape, shaped(value).dtype, own)
            if shaped(value) != declared:
                self.block.add_op(op := ReshapeOp.make([value], [declared], dims=declared.shape))
                value = op.result
            outputs.append(value)
        self.block.add_op(ReturnOp(*outputs))
        function = FuncOp(
            name, (self.block.arg_types, [v.type for v in outputs]), Region(self.block)
        )
        function.attributes |= {key: to_attr(value) for key, value in attributes.items()}
        return ModuleOp([function])
