"""Random arguments on which a check can fail."""

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.reference.arrays import Array, narrow, view


def random_arguments(function: FuncOp, seed: int = 0, count: int | None = None) -> list[Array]:
    """Logical tensors with the function's strides: normal floats, and small integers.

    Without a `count`, there is one for each argument that is not a weight.
    """
    generator = np.random.default_rng(seed)
    positive, exponents = _must_be_positive(function), _exponents(function)
    arguments = []
    of_model = signature.INPUTS in function.attributes
    for argument in function.args[
        : len(signature.input_names(function)) if count is None else count
    ]:
        type = mx.shaped(argument)
        dtype = type.dtype
        if dtype.is_float:
            values = generator.standard_normal(
                type.size, np.float64 if dtype.bits > 32 else np.float32
            )
            if argument in positive or dtype.limits[0] > 0:
                values = np.abs(values) + 0.5
            flat = (values / 4 if argument in exponents else values).astype(dtype.numpy)
        else:
            low, high = _range(argument) or (
                (0, 2) if of_model else (-8 * (not dtype.is_unsigned), 8)
            )
            flat = narrow(
                generator.integers(
                    min(1, high - 1) if argument in positive else low, high, type.size
                ),
                dtype,
            )
        arguments.append(view(flat, type))
    return arguments


def _range(value: SSAValue) -> tuple[int, int] | None:
    """What a mask or an index can be, from how it is used."""
    for use in value.uses:
        op = use.operation
        if isinstance(op, mx.WhereOp) and use.index == 0:
            return 0, 2
        if isinstance(op, mx.GatherOp) and use.index == 1:
            return 0, max(1, min(op.inputs[0].shape[op.along], mx.shaped(value).dtype.limits[1]))
        if isinstance(op, mx.ViewOp) and (found := _range(op.result)):
            return found
    return None


def _exponents(function: FuncOp) -> set[SSAValue]:
    """The values that feed a 16-bit exp with no shift before it. Large ones would overflow."""
    found: set[SSAValue] = set()
    for op in reversed(list(function.body.ops)):
        if op.name == "migraphx.exp" and mx.shaped(op.results[0]).dtype.bits <= 16:
            source = op.operands[0].owner
            if not isinstance(source, mx.TensorOp) or source.name != "migraphx.sub":
                found.update(op.operands)
        elif not found.isdisjoint(op.results):
            found.update(op.operands)
    return found


def _must_be_positive(function: FuncOp) -> set[SSAValue]:
    """The values that feed a root, a logarithm or a divisor through ops that keep signs."""
    operand = {"sqrt": 0, "rsqrt": 0, "log": 0, "recip": 0, "pow": 0, "div": 1, "quantizelinear": 1}
    keeps_sign = ("add", "mul", "div", "convert", "dot", "reduce_sum", "reduce_mean", "reduce_max")
    positive: set[SSAValue] = set()
    for op in reversed(list(function.body.ops)):
        kind = op.name.removeprefix("migraphx.")
        if kind in operand:
            positive.add(op.operands[operand[kind]])
        is_square = kind == "mul" and op.operands[0] is op.operands[1]
        passes_on = (isinstance(op, mx.ViewOp) or kind in keeps_sign) and not is_square
        if passes_on and op.results[0] in positive:
            positive.update(op.operands)
    return positive
