"""Build a migraphx function from Python. Each op's type comes from its shape rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, ModuleOp, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from mixr.dialects.migraphx import MIGraphX, Shaped, TensorOp, shaped
from mixr.dialects.syntax import to_attr, type_of
from mixr.dtypes import DType
from mixr.support.errors import Error

OPS: dict[str, Any] = {op.name.removeprefix("migraphx."): op for op in MIGraphX.operations}


def typed_op(kind: str, operands: Sequence[SSAValue], hint: Shaped, **settings: Any) -> TensorOp:
    """An op in no block yet. `hint` supplies what its rule leaves to the declared result."""
    op = OPS[kind].make(operands, [hint], **settings)
    try:
        if (inferred := op.infer()) != hint:
            Rewriter.replace_value_with_new_type(op.result, inferred)
    except VerifyException as fault:
        raise Error(f"{op.name} {fault}") from None
    return op


class GraphBuilder:
    def __init__(self) -> None:
        self.block = Block()

    def argument(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> SSAValue:
        return self.block.insert_arg(Shaped.of(shape, dtype, strides), len(self.block.args))

    def op(
        self,
        kind: str,
        *operands: SSAValue,
        shape: Sequence[int] | None = None,
        dtype: DType | None = None,
        **settings: Any,
    ) -> SSAValue:
        """`shape` and `dtype` supply what the op's rule leaves to its declared result."""
        like = shaped(operands[0]) if operands else None
        hint = Shaped.of(
            like.shape if like and shape is None else shape or (),
            dtype or shaped(operands[0]).dtype,
        )
        self.block.add_op(op := typed_op(kind, operands, hint, **settings))
        return op.result

    def literal(self, values: Any, dtype: DType) -> SSAValue:
        array = np.atleast_1d(np.asarray(values)).astype(dtype.numpy)
        if (
            dtype.bits < 8 and not dtype.is_float
        ):  # The attribute holds each sign-extended to a byte.
            array = array.astype(np.int8)
        dense = DenseIntOrFPElementsAttr(
            TensorType(type_of(dtype), array.shape), BytesAttr(array.tobytes())
        )
        return self.op("literal", shape=array.shape, dtype=dtype, value=dense)

    def reshape(self, x: SSAValue, *shape: int) -> SSAValue:
        return self.op("reshape", x, dims=shape)

    def transpose(self, x: SSAValue, *order: int) -> SSAValue:
        return self.op("transpose", x, permutation=order)

    def broadcast(self, x: SSAValue, shape: Sequence[int]) -> SSAValue:
        """By NumPy's rule."""
        if (missing := len(shape) - shaped(x).rank) and shaped(x).count > 1:
            x = self.reshape(x, *[1] * missing, *shaped(x).shape)
        return self.op("multibroadcast", x, shape=shape, out_lens=shape)

    def module(self, name: str, results: Sequence[SSAValue], **attributes: Any) -> ModuleOp:
        """A module of the one function. Its results are packed and row-major."""
        outputs = []
        for value in results:
            type = shaped(value)
            outputs.append(
                value
                if type == Shaped.of(type.shape, type.dtype)
                else self.reshape(value, *type.shape)
            )
        self.block.add_op(ReturnOp(*outputs))
        function = FuncOp(
            name, (self.block.arg_types, [v.type for v in outputs]), Region(self.block)
        )
        function.attributes |= {key: to_attr(value) for key, value in attributes.items()}
        return ModuleOp([function])
