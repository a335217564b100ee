"""Build the `kernel.resample` for a resize, with each axis's taps and weights worked out in advance.

The tables of a static axis are constants. A small kernel fills those of a symbolic one in each call.
"""

from collections.abc import Mapping, Sequence

from mixr.algebra import sizes
from mixr.algebra.index import Expr, RangeCheck, Var, simplify_predicate
from mixr.algebra.kernel_spec import MapReduce, Resample, Taps, order_by_stride
from mixr.algebra.scalar import At, Index, InRange, Reduce, Scalar, apply, cast, constant
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped
from mixr.dialects.migraphx.resize import SamplingLine
from mixr.dialects.migraphx.scalars import compare_floats, convert, select
from mixr.dtypes import DType, f64, i1
from mixr.transforms.fuse import tap_kernels
from mixr.transforms.fuse.buffers import Buffer, TapTable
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
    if picks := _find_picks(graph, op, lines, outputs):
        at, lines = [picks.get(axis, position) for axis, position in enumerate(at)], {}
    source = cast(Elements(graph).of(op.input, tuple(at)), working, dtype.is_unsigned)

    taps = {axis: _build_taps(line, working) for axis, line in lines.items()}
    computed = {taps[axis]: line for axis, line in lines.items() if line.is_symbolic}
    earlier = tap_kernels.build_tap_kernels(computed)
    axes = [sources[axis] if axis in lines else output for axis, output in enumerate(outputs)]
    for axis in [axis for axis in lines if sizes.is_symbolic(taps[axis].count)]:
        axes[axis] = outputs[axis]
        kernel, source = _filter_apart(source, axes, outputs[axis], sources[axis], taps.pop(axis))
        earlier.append(kernel)
    spec = Resample(
        (),
        kept=tuple(output for axis, output in enumerate(outputs) if axis not in taps),
        outputs=tuple(outputs[axis] for axis in taps),
        sources=tuple(sources[axis] for axis in taps),
        source=source,
        taps=tuple(taps.values()),
    )
    result: Scalar = spec.acc
    if working is not dtype.computed:
        result = convert(apply("math.roundeven", result), working, dtype)
    if op.crops:
        result = _fill_outside(op, result, {outputs[axis]: line for axis, line in lines.items()})
    provides = {op.result: (result, coordinates(outputs), ())}
    return Anchor(op, spec, {**provides}, earlier=tuple(earlier))


def _build_taps(line: SamplingLine, dtype: DType) -> Taps:
    if line.is_symbolic:
        return tap_kernels.allocate_taps(line, dtype)
    first, weights = line.tabulate_taps()
    table = TapTable.build("first", first, line.position_type)
    if len(weights) == 1:
        return Taps(1, table, None)
    return Taps(len(weights), table, TapTable.build("weights", weights, dtype))


def _fill_outside(op: mx.ResizeOp, result: Scalar, lines: Mapping[Var, SamplingLine]) -> Scalar:
    """Put a crop's fill in place of the results whose positions are outside the source."""
    fill = convert(constant(f64, op.fill), f64, op.type.dtype)
    checks: list[RangeCheck] = []
    for output, line in lines.items():
        if line.is_symbolic:
            result = select(tap_kernels.test_inside(line, output.expr), result, fill)
        else:
            checks.append(RangeCheck(output.expr - line.inside.start, len(line.inside)))
    inside = simplify_predicate(checks)
    return select(InRange(i1, inside), result, fill) if inside else result


def _find_picks(
    graph: Graph, op: mx.ResizeOp, lines: Mapping[int, SamplingLine], outputs: Sequence[Var]
) -> dict[int, Expr]:
    """Return each axis's position in the source, if a symbolic resize can do without tables.

    It must take the nearest pixels at a fixed scale, and copy whole vectors of their channels.
    """
    real = [axis for axis, output in enumerate(outputs) if output.extent > 1]
    innermost = 1 if graph.images.get(op.result) == 1 and 1 in real else max(real, default=0)
    is_symbolic = any(line.is_symbolic for line in lines.values())
    if not is_symbolic or not op.is_nearest or op.crops or innermost in lines:
        return {}
    picks: dict[int, Expr] = {}
    for axis, line in lines.items():
        if sizes.is_symbolic(line.slope, line.start, line.denominator):
            return {}
        picks[axis] = (outputs[axis].expr * line.slope + line.start + line.bias) // line.denominator
        if not RangeCheck(picks[axis], line.stretch.old).always:
            return {}
    return picks


def _filter_apart(
    source: Scalar, axes: Sequence[Var], output: Var, along: Var, taps: Taps
) -> tuple[MapReduce, Scalar]:
    """Return a kernel that filters one axis, and the element that it stores at each point of `axes`.

    This is for an antialiasing filter whose width is symbolic, which `kernel.resample` cannot hold.
    """
    by_stride = order_by_stride([along if axis == output else axis for axis in axes], source)
    order = [output if axis == along else axis for axis in by_stride]
    order = [axis for axis in axes if axis not in order] + order
    stored = Buffer(Shaped.of([axis.extent for axis in order], source.type))

    tap, first = Var("tap", taps.count), taps.first.load((output.expr,), ())
    position = apply("arith.addi", first, Index(first.type, tap.expr))
    position = apply("arith.maxsi", position, constant(first.type, 0))
    position = apply("arith.minui", position, constant(first.type, along.extent - 1))
    pixel = At(source.type, along, position, source) if along in source.vars else source
    weight = taps.weights.load((tap.expr, output.expr), ())
    is_absent = compare_floats("olt", apply("math.absf", weight), Taps.ZERO)
    term = apply("arith.mulf", select(is_absent, constant(source.type, 0), pixel), weight)
    total = Reduce(source.type, "arith.addf", (tap,), term)

    at = coordinates(tuple(order))
    rows = tuple(axis for axis in order if axis in total.vars)
    columns = tuple(axis for axis in order if axis not in rows)
    return MapReduce((stored.store(total, at, ()),), rows, columns), stored.load(at, ())
