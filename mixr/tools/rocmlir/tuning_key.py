"""Print a problem's key in the format of rocMLIR's tuning databases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, SSAValue

from mixr import targets
from mixr.algebra.index import ZERO, Expr, Var, linearize, num_points
from mixr.algebra.kernel_spec import Attention, measure_step
from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.views import unbroadcast
from mixr.dialects.syntax import get_attr, location_of
from mixr.dtypes import DType
from mixr.support.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.fuse.planning import plan_fusion
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.harness import require_static

CONVOLUTIONS = {"f16": "convfp16", "bf16": "convbfp16", "i8": "convint8"}
EIGHT_BIT_FLOATS = {"f8E4M3FN": "fp8", "f8E4M3FNUZ": "fp8", "f8E5M2": "bf8", "f8E5M2FNUZ": "bf8"}
FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT = 1, 2, 4
STATED_PROBLEM = "mixr.problem"
"""This attribute of a generated convolution's function holds the problem that its flags stated."""


def format_tuning_key(function: FuncOp, units: int | None) -> str:
    """Return the target, its compute units and the first contraction's problem, between tabs."""
    require_static(kernel := functions.find_compiled_function(function), "a tuning key")
    module, graph = isolate_function(functions.find_reference(kernel))
    pipelines.run(pipelines.build_graph_passes(), module)
    arch = functions.arch_of(kernel) or ""
    known = targets.GPUS.get(arch)
    units = units or get_attr(kernel, "num_cu") or get_attr(kernel, "rock.num_cu")
    if not (problem := get_attr(kernel, STATED_PROBLEM) or _find_problem(graph)):
        message = f"@{functions.name_of(function)} has no dot or convolution to tune"
        raise Error(message, location_of(function))
    return f"{arch}\t{units or (known.multiprocessors if known else 1)}\t{problem}"


def _find_problem(graph: FuncOp) -> str | None:
    for op, form in plan_fusion(graph).list_anchors():
        if isinstance(form, Attention) and isinstance(op, mx.AnyDotOp):
            return _format_two_gemms(op, form)
        if isinstance(op, mx.AnyDotOp):
            return _format_gemm(op)
        if isinstance(op, mx.AnyConvolutionOp):
            return _format_convolution(op)
    return None


def _name_type(dtype: DType) -> str:
    return EIGHT_BIT_FLOATS.get(dtype.stored.name, dtype.stored.name)


def _name_types(first: DType, second: DType) -> str:
    """Name both of two 8-bit floats, as in fp8_bf8. Otherwise the first stands for both."""
    both = {first.name, second.name} <= EIGHT_BIT_FLOATS.keys()
    return f"{_name_type(first)}_{_name_type(second)}" if both else _name_type(first)


@lru_cache(maxsize=1 << 10)  # Values that are used twice would take exponential time.
def _trace_offset(value: SSAValue, at: Coordinates) -> Expr:
    """Return an element's offset in the largest argument that reaches it by views and elementwise ops."""
    op = value.owner
    if isinstance(value, BlockArgument):
        return linearize(at, shaped(value).strides)
    if isinstance(op, mx.ViewOp):
        return _trace_offset(op.input, op.to_operand(at))
    if isinstance(op, mx.UnpackOp):
        return _trace_offset(op.input, at)
    if isinstance(op, mx.ElementwiseOp):
        each = (_trace_offset(v, unbroadcast(at, shaped(v).shape)) for v in op.operands)
        return max(each, key=lambda offset: num_points(offset.vars))
    return ZERO


def _trace_strides(matrix: SSAValue) -> list[int]:
    """Return each axis's stride in memory. It is 0 for one that repeats or has length 1."""
    axes = [Var(f"a{i}", n) for i, n in enumerate(shaped(matrix).shape)]
    offset = _trace_offset(matrix, tuple(axis.expr for axis in axes))
    return [measure_step(offset, axis) for axis in axes]


def _format_trans(matrix: SSAValue, ties_by_length: bool = True) -> str:
    """Say whether the last two axes change places when sorted by stride, largest first."""
    type = shaped(matrix)
    if 1 in type.shape[-2:]:  # An index map has no stride for such an axis, but the type has.
        down, across = zip(type.strides[-2:], type.shape[-2:] if ties_by_length else (1, 1))
        return _format_bool(down[0] > 0 and down < across)
    down, across = _trace_strides(matrix)[-2:]
    return _format_bool(0 < down < across)


def _format_bool(value: bool) -> str:
    return str(value).lower()


def _format_gemm(op: mx.AnyDotOp) -> str:
    *batch, m, n = op.type.shape
    g = math.prod(batch)
    # A batch that one operand only repeats is more rows, or more columns, of a single product.
    if not any(_trace_strides(op.rhs)[:-2]):
        g, m = 1, g * m
    elif not any(_trace_strides(op.lhs)[:-2]):
        g, n = 1, g * n
    return (
        f"-t {_name_types(op.inputs[0].dtype, op.inputs[1].dtype)}"
        f" -out_datatype {_name_type(op.type.dtype)}"
        f" -transA {_format_trans(op.lhs)} -transB {_format_trans(op.rhs)}{_format_scales(op)}"
        f" -g {g} -m {m} -n {n} -k {op.inputs[0].shape[-1]}"
    )


def _format_scales(op: mx.AnyDotOp) -> str:
    if len(op.operands) < 4:
        return ""
    a, b = op.operands[2:]
    types = f"-scale_a_dtype {shaped(a).dtype} -scale_b_dtype {shaped(b).dtype}"
    return f" -scaledGemm {types} -transScaleA {_format_trans(a)} -transScaleB {_format_trans(b)}"


def _find_first_contraction(second: mx.AnyDotOp) -> mx.ContractionOp:
    frontier = [second.lhs.owner]
    for op in frontier:
        if isinstance(op, mx.ContractionOp):
            return op
        if isinstance(op, mx.TensorOp):
            frontier += [v.owner for v in op.operands if v.owner not in frontier]
    raise AssertionError("an attention has two contractions")


def _format_result_trans(form: Attention) -> str:
    def find_least_stride(axes: Sequence[Var]) -> int:
        return min(filter(None, (measure_step(form.stores[-1].offset, a) for a in axes)), default=0)

    return _format_bool(0 < find_least_stride(form.seq_q) < find_least_stride(form.head_dim_v))


def _format_two_gemms(second: mx.AnyDotOp, form: Attention) -> str:
    first = _find_first_contraction(second)
    *batch, rows, columns = second.type.shape
    keys, depth = second.inputs[0].shape[-1], num_points(form.head_dim)
    # rocMLIR's attention keys leave axes of equal stride in their order.
    a, b, c = (_format_trans(x, ties_by_length=False) for x in (first.lhs, first.rhs, second.rhs))
    o = _format_result_trans(form)
    if isinstance(first, mx.AnyConvolutionOp):
        return f"{_format_convolution(first)} -transC {c} -transO {o} -gemmO {columns}"
    if form.softmax:
        names = "QKVO"
        sizes = f"-seq_len_q {rows} -seq_len_k {keys} -head_dim_qk {depth} -head_dim_v {columns}"
    else:
        names, sizes = "ABCO", f"-m {rows} -n {keys} -k {depth} -gemmO {columns}"
    flags = " ".join(f"-trans{name} {value}" for name, value in zip(names, (a, b, c, o)))
    return f"-t {first.inputs[0].dtype.stored} {flags} -g {math.prod(batch)} {sizes}"


def _format_convolution(op: mx.AnyConvolutionOp) -> str:
    def format_layout(value: SSAValue, outer: str, inner: str) -> str:
        type = shaped(value)
        names = [outer, inner, *map(str, range(type.rank - 2))]
        strides = type.strides if value is op.result else [n or 1 for n in _trace_strides(value)]
        return "".join(names[i] for i in sorted(range(type.rank), key=lambda i: -strides[i]))

    backwards = isinstance(op, mx.BackwardsDataConvolutionOp)
    x, y = (op.result, op.lhs) if backwards else (op.lhs, op.result)
    layouts = (
        format_layout(op.rhs, "GN", "C"),
        format_layout(x, "N", "GC"),
        format_layout(y, "N", "GC"),
    )
    windows = [(w.taps, w.low, w.stride, w.dilation) for w in op.windows]
    types = shaped(op.lhs).dtype, shaped(op.rhs).dtype
    sizes = shaped(x).shape, shaped(y).shape[1], windows, op.groups
    return str(ConvolutionKey(BACKWARD_DATA if backwards else FORWARD, types, layouts, *sizes))


@dataclass(frozen=True)
class ConvolutionKey:
    """This key names a convolution or one of its gradients, by the sizes of the forward convolution."""

    direction: int
    types: tuple[DType, DType]
    """These are the input's type and then the filter's."""
    layouts: Sequence[str]
    """These are the layouts of the filter, the input and the output."""
    input_shape: Sequence[int]
    output_channels: int
    windows: Sequence[tuple[int, int, int, int]]
    """Each spatial axis has its taps, its low padding, its stride and its dilation."""
    groups: int

    def __str__(self) -> str:
        types, (n, c, *image) = _name_types(*self.types), self.input_shape
        name = f"conv{types}" if "_" in types else CONVOLUTIONS.get(types, "conv")
        (y, p, u, l), (x, q, v, j) = self.windows[0], self.windows[-1]  # noqa: E741
        layouts = " ".join(f"-{flag} {text}" for flag, text in zip("fIO", self.layouts))
        return (
            f"{name} -F {self.direction} {layouts}"
            f" -n {n} -c {c} -H {image[0]} -W {image[-1]} -k {self.output_channels}"
            f" -y {y} -x {x} -p {p} -q {q} -u {u} -v {v} -l {l} -j {j} -g {self.groups}"
        )
