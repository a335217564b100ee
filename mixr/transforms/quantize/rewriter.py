"""Put quantize and dequantize ops around the products of one function."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DTYPES, DType, f32
from mixr.transforms.quantize.layers import Layer
from mixr.transforms.quantize.sites import Chains, Site, list_moved, strip_layout
from mixr.transforms.quantize.weights import NarrowWeights


class Scale(NamedTuple):
    """An activation is `step` times an element of `dtype`, less the zero point."""

    dtype: DType
    step: float
    zero: int = 0


class QdqRewriter:
    """Each new op goes before the op that is being rewritten, or right after the value that it rounds."""

    def __init__(self, function: FuncOp, held: dict[SSAValue, Array]):
        self.function, self.held, self.chains = function, held, Chains(function, list(held))
        self.has_weights = bool(held) or signature.INPUTS in function.attributes
        self.scales, self.exclusive = dict[SSAValue, Scale](), set[SSAValue]()
        self._narrow = dict[tuple[SSAValue, Scale], SSAValue]()
        self._stored = dict[int, SSAValue]()

    def use_sites(self, scales: Mapping[Site, Scale]) -> None:
        """Take the scale of each site, and let its residual adds and pools read the rounded value."""
        self.scales = {site.value: scale for site, scale in scales.items()}
        self.exclusive = {site.value for site in scales if site.is_exclusive}
        for site in scales:
            for op in site.others:
                rounded = self.dequantize_input(site.value, op)
                rounded = self.narrow(rounded, shaped(site.value).dtype, op)
                op.operands = [rounded if x is site.value else x for x in op.operands]

    def dequantize_input(self, value: SSAValue, user: Operation) -> SSAValue:
        """Return the rounded value of a site, or of a view of one, in f32."""
        scale = self.scales[value if value in self.scales else strip_layout(value)]
        levels = self._quantize(value, scale, may_move=value in self.exclusive)
        step, zero = self._fill(scale.step, levels, user), self._fill_zero(scale, levels, user)
        return self.build("dequantizelinear", user, levels, step, *zero)

    def dequantize_weights(self, layer: Layer, narrow: NarrowWeights, dtype: DType) -> SSAValue:
        """Return a layer's second operand from its narrow weights, in the type of their scales."""
        assert layer.weights is not None
        op, shape = layer.op, layer.weights.shape
        (rows, blocks), terms = narrow.scales.shape, layer.weights.size // len(narrow.scales)
        scale_type = next(x for x in DTYPES.values() if x.numpy == narrow.scales.dtype)
        if dtype.bits == 4:
            levels = self._store(narrow.levels, (rows, terms // 2), DTYPES["si8"], op)
            levels = self.build("unpack", op, levels, axis=1)
            scales = self._store(narrow.scales, (rows, blocks, 1), scale_type, op)
            scales = self.broadcast(scales, (rows, blocks, terms // blocks), op)
            scales = self._reshape(scales, (rows, terms), op)
        else:
            outer = len(shape) - 1 if layer.is_dot else 1
            levels = self._store(narrow.levels, shape, dtype, op)
            column = (*shape[:outer], *[1] * (len(shape) - outer))
            scales = self.broadcast(self._store(narrow.scales, column, scale_type, op), shape, op)
        weights = self._reshape(self.build("dequantizelinear", op, levels, scales), shape, op)
        if not layer.is_dot:
            return weights
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        weights = self.build("transpose", op, weights, permutation=order)
        return self.broadcast(weights, op.inputs[1].shape, op)

    def widen_result(self, op: mx.ContractionOp) -> None:
        """Where a product's operands have become wider than its result, narrow that result."""
        old, dtype = op.type, op.inputs[0].dtype
        if old.dtype.bits < dtype.bits:
            wide = Shaped.of(old.shape, dtype, old.strides)
            result = Rewriter.replace_value_with_new_type(op.result, wide)
            assert op.next_op is not None
            narrow = self.narrow(result, old.dtype, op.next_op)
            narrow = Rewriter.replace_value_with_new_type(narrow, old)
            result.replace_uses_with_if(narrow, lambda use: use.operation is not narrow.owner)

    def narrow(self, value: SSAValue, dtype: DType, before: Operation) -> SSAValue:
        """Give a value a narrower type. Unlike a convert, this lets a kernel keep it wide."""
        if shaped(value).dtype is dtype:
            return value
        one = self._insert(mx.LiteralOp.of(np.ones([1] * shaped(value).rank), dtype), before)
        one = self.broadcast(one, shaped(value).shape, before)
        return self.build("dequantizelinear", before, value, one)

    def build(self, kind: str, before: Operation, *operands: SSAValue, **settings: Any) -> SSAValue:
        """Insert an op. The settings `shape` and `dtype` declare what its rule leaves open."""
        first = shaped(operands[0])
        hint = Shaped.of(settings.pop("shape", first.shape), settings.pop("dtype", first.dtype))
        return self._insert(mx.OPS[kind].build_inferred(operands, hint, **settings), before)

    def convert(self, value: SSAValue, dtype: DType, before: Operation) -> SSAValue:
        is_same = shaped(value).dtype is dtype
        return value if is_same else self.build("convert", before, value, dtype=dtype)

    def broadcast(self, value: SSAValue, shape: Sequence[int], before: Operation) -> SSAValue:
        own = shaped(value).shape
        value = self._reshape(value, (*[1] * (len(shape) - len(own)), *own), before)
        if shaped(value).shape == tuple(shape):
            return value
        return self.build("multibroadcast", before, value, shape=shape, out_lens=shape)

    def pack(self, value: SSAValue, before: Operation) -> SSAValue:
        """Return a value with the standard strides."""
        return self.build("reshape", before, value, dims=shaped(value).shape)

    def _reshape(self, value: SSAValue, shape: Sequence[int], before: Operation) -> SSAValue:
        is_same = shaped(value).shape == tuple(shape)
        return value if is_same else self.build("reshape", before, value, dims=shape)

    def _insert(self, op: mx.TensorOp, before: Operation) -> SSAValue:
        op.location = before.location
        Rewriter.insert_op(op, InsertPoint.before(before))
        return op.result

    def _fill(
        self, number: float, like: SSAValue, before: Operation, dtype: DType = f32
    ) -> SSAValue:
        shape = shaped(like).shape
        literal = mx.LiteralOp.of(np.full([1] * len(shape), number), dtype)
        return self.broadcast(self._insert(literal, before), shape or (1,), before)

    def _fill_zero(self, scale: Scale, like: SSAValue, before: Operation) -> list[SSAValue]:
        return [self._fill(scale.zero, like, before, scale.dtype)] if scale.zero else []

    def _store(self, data: Array, shape: Sequence[int], dtype: DType, user: Operation) -> SSAValue:
        """Add a constant: as a weight if the function can have those, and otherwise as a literal."""
        if not self.has_weights:
            return self._insert(mx.LiteralOp.of(data.reshape(shape), dtype), user)
        if id(data) not in self._stored:  # Layers with equal weights share them.
            block = self.function.body.block
            self._stored[id(data)] = block.insert_arg(Shaped.of(shape, dtype), len(block.args))
            self.held[self._stored[id(data)]] = data.reshape(-1)
        return self._stored[id(data)]

    def _quantize(self, value: SSAValue, scale: Scale, may_move: bool) -> SSAValue:
        """Round a value as early as gives the same result: before its views, and before a max pool."""
        if found := self._narrow.get((value, scale)):
            return found
        op, type = value.owner, shaped(value)
        after = op.next_op if isinstance(op, Operation) else self.function.body.block.first_op
        assert after is not None
        moved = list_moved(op) if isinstance(op, Operation) else ()
        is_pool = may_move and any(x in self.chains.makers for x in moved)
        if isinstance(op, mx.TensorOp) and (is_pool or strip_layout(value) is not value):
            operands = [
                self._quantize(x, scale, x in self.exclusive or (may_move and x.has_one_use()))
                for x in moved
            ]
            operands += op.operands[len(moved) :]
            narrow = Shaped.of(type.shape, scale.dtype, type.strides)
            levels = self._insert(op.make(operands, [narrow], **op.properties), after)
        else:
            # A division in an epilogue would take longer than all the rest of it.
            wide = self.convert(value, f32, after)
            steps = self.build("mul", after, wide, self._fill(1 / scale.step, wide, after))
            one, zero = self._fill(1, steps, after), self._fill_zero(scale, steps, after)
            levels = self.build(
                "quantizelinear", after, steps, one, *zero, dtype=scale.dtype, approximate=True
            )
        self._narrow[value, scale] = levels
        return levels
