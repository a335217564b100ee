"""Build graph ops by running Python code on stand-ins for tensors, as in `(x * x).exp() + 1`.

A plug-in writes its op's decomposition and its rewrites this way. The public members of
`TracedTensor` are documented in docs/extending.md.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.utils.exceptions import VerifyException

from mixr.algebra.index import ZERO, Var
from mixr.algebra.sizes import Size, is_symbolic
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, TensorOp, shaped
from mixr.dialects.migraphx.base import broadcast_shapes
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import DType, dtype_named, i8, i64
from mixr.support.errors import Error
from mixr.support.lazy_numpy import np


class Trace:
    """The ops that one run of some Python code has built, in order and in no block."""

    def __init__(self) -> None:
        self.ops: list[TensorOp] = []
        self.constant_errors: dict[SSAValue, Array] = {}
        """How far each literal is from the number that was asked for, where its type rounded it."""

    def run(
        self, function: Callable[..., Any], operands: Sequence[SSAValue], declared: Shaped
    ) -> SSAValue:
        """Call a function on some values, and return its result with exactly the declared type."""
        result = function(*(TracedTensor(self, value) for value in operands))
        if not isinstance(result, TracedTensor):
            raise Error(f"it must return a TracedTensor, not {type(result).__name__}")
        found = shaped(result._value)
        if (found.shape, found.dtype) != (declared.shape, declared.dtype):
            raise Error(f"it gives {found.brief}, but the op's result is {declared.brief}")
        if found == declared:
            return result._value
        # A signature may fix the declared strides.
        self.ops.append(mx.ReshapeOp.make([result._value], [declared], dims=declared.shape))
        return self.ops[-1].result

    def add(self, op: TensorOp) -> TracedTensor:
        self.ops.append(op)
        return TracedTensor(self, op.result)

    def add_constant(self, values: Any, dtype: DType, rank: int) -> TracedTensor:
        """Add a literal, or a symbolic size. A single number gets `rank` axes of length 1."""
        if isinstance(values, Size):
            return self.add(mx.DimOp.make([], [Shaped.of((1,) * rank, i64)], size=values)).convert(
                dtype
            )
        wanted = np.asarray(values)
        if wanted.dtype.kind not in "biuf":
            raise Error(f"an operand must be a tensor, a number or a NumPy array, not {values!r}")
        shape = wanted.shape or (1,) * rank
        wanted = np.atleast_1d(wanted.reshape(shape))
        with np.errstate(all="ignore"):
            literal = self.add(op := mx.LiteralOp.of(wanted, dtype))
            held = op.evaluate()
            is_held = (held == wanted) | ((held != held) & (wanted != wanted))
            if not is_held.all():
                if not dtype.is_float:
                    raise Error(f"{dtype} cannot hold {wanted[~is_held][0]}; convert the tensor")
                self.constant_errors[op.result] = np.where(is_held, 0.0, np.abs(held - wanted))
        return literal if shape else literal.reshape()


def _make_operator(op_class: type[TensorOp], swaps: bool = False) -> Any:
    def apply_operator(self: TracedTensor, other: Any) -> TracedTensor:
        return self._lift(other).apply(op_class, self) if swaps else self.apply(op_class, other)

    return apply_operator


class TracedTensor:
    """A stand-in for a tensor. Its operators and methods build ops, and compute nothing."""

    def __init__(self, trace: Trace, value: SSAValue):
        self._trace, self._value = trace, value

    __add__, __radd__ = _make_operator(mx.AddOp), _make_operator(mx.AddOp, swaps=True)
    __sub__, __rsub__ = _make_operator(mx.SubOp), _make_operator(mx.SubOp, swaps=True)
    __mul__, __rmul__ = _make_operator(mx.MulOp), _make_operator(mx.MulOp, swaps=True)
    __truediv__, __rtruediv__ = _make_operator(mx.DivOp), _make_operator(mx.DivOp, swaps=True)
    __pow__, __rpow__ = _make_operator(mx.PowOp), _make_operator(mx.PowOp, swaps=True)
    __matmul__, __rmatmul__ = _make_operator(mx.DotOp), _make_operator(mx.DotOp, swaps=True)
    __lt__, __le__ = _make_operator(mx.LessOp), _make_operator(mx.LessOrEqualOp)
    __gt__, __ge__ = _make_operator(mx.GreaterOp), _make_operator(mx.GreaterOrEqualOp)
    __eq__ = _make_operator(mx.EqualOp)
    __array_ufunc__ = None  # So `array * tensor` comes here, and is not done for each element.

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __neg__(self) -> TracedTensor:
        return self.apply(mx.NegOp)

    def __abs__(self) -> TracedTensor:
        return self.apply(mx.AbsOp)

    def __bool__(self) -> bool:
        raise Error("a tensor's values are not known yet; use condition.where(a, b), not an `if`")

    def __getattr__(self, name: str) -> Callable[..., TracedTensor]:
        if name not in mx.OPS:
            raise AttributeError(f"'{name}' is neither a method of a tensor nor a migraphx op")
        return partial(self.apply, mx.OPS[name])

    def __repr__(self) -> str:
        return f"<TracedTensor {shaped(self._value).brief}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return shaped(self._value).shape

    @property
    def dtype(self) -> DType:
        return shaped(self._value).dtype

    def apply(
        self,
        op_class: type[TensorOp],
        /,
        *others: Any,
        shape: Sequence[int] | None = None,
        dtype: DType | str | None = None,
        **attributes: Any,
    ) -> TracedTensor:
        """Build an op with this tensor as its first operand.

        `shape` and `dtype` supply what the op's rule leaves to its declared result.
        """
        operands = [self._value, *(self._lift(other)._value for other in others)]
        hint = Shaped.of(self.shape if shape is None else shape, dtype or self.dtype)
        plain = {name: _to_plain(value) for name, value in attributes.items()}
        return self._trace.add(op_class.build_checked(operands, hint, **plain))

    def constant(self, values: Any, dtype: DType | str | None = None) -> TracedTensor:
        """Make a constant, by default of this tensor's element type."""
        return self._trace.add_constant(values, dtype_named(dtype or self.dtype), len(self.shape))

    def convert(self, dtype: DType | str) -> TracedTensor:
        return self.apply(mx.ConvertOp, dtype=dtype)

    def where(self, chosen: Any, otherwise: Any) -> TracedTensor:
        """Take `chosen` where this tensor is not 0, and `otherwise` elsewhere."""
        like = next((x for x in (chosen, otherwise) if isinstance(x, TracedTensor)), self)
        condition = self
        if self.dtype.is_float or self.dtype.bits != 8:
            is_truth = isinstance(self._value.owner, mx.ComparisonOp)
            condition = (self if is_truth else self != 0).convert(i8)
        condition, *values = _broadcast_all(condition, like._lift(chosen), like._lift(otherwise))
        return condition.apply(mx.WhereOp, *values)

    def clip(self, low: Any, high: Any) -> TracedTensor:
        x, *limits = _broadcast_all(self, self._lift(low), self._lift(high))
        return x.apply(mx.ClipOp, *limits)

    def reshape(self, *shape: int) -> TracedTensor:
        return self.apply(mx.ReshapeOp, dims=shape)

    def transpose(self, *order: int) -> TracedTensor:
        return self.apply(mx.TransposeOp, permutation=order)

    def broadcast(self, *shape: int) -> TracedTensor:
        """Repeat the tensor to a shape, by NumPy's rule."""
        if shape == self.shape:
            return self
        missing = len(shape) - len(self.shape)
        ranked = self.reshape(*[1] * missing, *self.shape) if missing > 0 else self
        return ranked.apply(mx.MultiBroadcastOp, shape=shape, out_lens=shape)

    def reindex(self, shape: Sequence[int], index_map: Callable[..., Any]) -> TracedTensor:
        """Make a tensor whose element at some coordinates is this one's at `index_map` of them."""
        lengths = Shaped.of(shape, self.dtype).shape
        axes = [Var(f"d{axis}", length) for axis, length in enumerate(lengths)]
        found = index_map(*(axis.expr for axis in axes))
        indices = found if isinstance(found, Sequence) else [found]
        attributes = mx.ReindexOp.describe(axes, (ZERO + index for index in indices))
        return self.apply(mx.ReindexOp, shape=shape, **attributes)

    def _lift(self, other: Any) -> TracedTensor:
        if not isinstance(other, TracedTensor):
            return self.constant(other)
        if other._trace is not self._trace:
            raise Error("this tensor was kept from the decomposition of another op")
        return other


def replace_op(
    rewriter: PatternRewriter, op: Operation, function: Callable[..., Any], *values: SSAValue
) -> None:
    """Replace an op by what a function builds from some values. The new ops take its location."""
    if not isinstance(op, TensorOp):
        raise Error(f"replace_op takes an op of a graph, not {op.name}")
    trace = Trace()
    result = trace.run(function, values, op.type)
    for new in trace.ops:
        new.location = op.location
    rewriter.replace(op, trace.ops, [result])


def _broadcast_all(*tensors: TracedTensor) -> list[TracedTensor]:
    try:
        shape = broadcast_shapes([shaped(x._value) for x in tensors])
    except VerifyException as error:
        raise Error(str(error)) from None
    return [x.broadcast(*shape) for x in tensors]


def _to_plain(value: Any) -> Any:
    """Turn NumPy's numbers and arrays into Python's, from which attributes are made."""
    if isinstance(value, Attribute | Size):
        return value
    if isinstance(value, tuple | list) and is_symbolic(*value):
        return list(map(_to_plain, value))
    return np.asarray(value).tolist()
