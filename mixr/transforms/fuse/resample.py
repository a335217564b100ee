"""Build the `kernel.resample` for a resize, with each axis's taps and weights worked out in advance."""

from mixr.algebra.index import RangeCheck, simplify_predicate
from mixr.algebra.kernel_spec import Resample, Taps
from mixr.algebra.scalar import InRange, Scalar, apply, cast, constant
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.resize import SamplingLine
from mixr.dialects.migraphx.scalars import convert, select
from mixr.dtypes import DType, f64, i1, i32, i64
from mixr.transforms.fuse.buffers import TapTable
from mixr.transforms.fuse.elements import Elements, axes_of, coordinates
from mixr.transforms.fuse.graph import Anchor, Graph


def build_resample(graph: Graph, op: mx.ResizeOp) -> Anchor:
    dtype, lines = op.type.dtype, op.lower_axes()
    # Integers round at a half, where f32 would often come down on the other side.
    working = dtype.computed if op.is_nearest or dtype.is_float else f64
    outputs, sources = axes_of(op.type.shape), axes_of(op.inputs[0].shape, "s")
    at = list(coordinates(outputs))
    for axis, line in lines.items():
        position = sources[axis].expr
        at[axis] = line.stretch.old - 1 - position if line.backwards else position
    spec = Resample(
        (),
        kept=tuple(output for axis, output in enumerate(outputs) if axis not in lines),
        outputs=tuple(outputs[axis] for axis in lines),
        sources=tuple(sources[axis] for axis in lines),
        source=cast(Elements(graph).of(op.input, tuple(at)), working, dtype.is_unsigned),
        taps=tuple(_build_taps(line, working) for line in lines.values()),
    )
    result: Scalar = spec.acc
    if working is not dtype.computed:
        result = convert(apply("math.roundeven", result), working, dtype)
    if op.crops:
        spans = ((outputs[axis], line.inside) for axis, line in lines.items())
        inside = simplify_predicate(
            RangeCheck(output.expr - span.start, len(span)) for output, span in spans
        )
        if inside:
            result = select(
                InRange(i1, inside), result, convert(constant(f64, op.fill), f64, dtype)
            )
    return Anchor(op, spec, {op.result: (result, coordinates(outputs), ())})


def _build_taps(line: SamplingLine, dtype: DType) -> Taps:
    first, weights = line.tabulate_taps()
    table = TapTable.build("first", first, i32 if line.stretch.old <= 2**30 else i64)
    if len(weights) == 1:
        return Taps(1, table, None)
    return Taps(len(weights), table, TapTable.build("weights", weights, dtype))
