"""Print a problem's key in the format of rocMLIR's tuning databases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr import targets
from mixr.algebra.index import Var, num_points
from mixr.algebra.kernel_spec import Attention, measure_step
from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.syntax import get_attr, location_of
from mixr.dtypes import DType
from mixr.support.errors import Error
from mixr.tools.rocmlir.attention_key import find_attention_key, format_bool
from mixr.tools.rocmlir.layouts import is_transposed, trace_strides
from mixr.transforms import pipelines
from mixr.transforms.fuse.planning import plan_fusion
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.harness import require_static

CONVOLUTIONS = {"f16": "convfp16", "bf16": "convbfp16", "i8": "convint8"}
EIGHT_BIT_FLOATS = {"f8E4M3FN": "fp8", "f8E4M3FNUZ": "fp8", "f8E5M2": "bf8", "f8E5M2FNUZ": "bf8"}
FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT = 1, 2, 4
STATED_PROBLEM = "mixr.problem"
"""This attribute of a generated function holds the problem that its flags stated."""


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


def _format_gemm(op: mx.AnyDotOp) -> str:
    *batch, m, n = op.type.shape
    g = math.prod(batch)
    # A batch that one operand only repeats is more rows, or more columns, of a single product.
    if not any(trace_strides(op.rhs)[:-2]):
        g, m = 1, g * m
    elif not any(trace_strides(op.lhs)[:-2]):
        g, n = 1, g * n
    operands = [(shaped(x).dtype, is_transposed(x)) for x in op.operands]
    return format_gemm_key(operands, op.type.dtype, (g, m, n, op.inputs[0].shape[-1]))


def format_gemm_key(
    operands: Sequence[tuple[DType, bool]], result: DType, sizes: Sequence[int]
) -> str:
    """A, B and any scales each have a type, and may be transposed. The sizes are g, m, n and k."""
    types, transposes = [x for x, _ in operands], [format_bool(x) for _, x in operands]
    key = f"-t {_name_types(*types[:2])} -out_datatype {_name_type(result)}"
    key += f" -transA {transposes[0]} -transB {transposes[1]}"
    if operands[2:]:
        key += f" -scaledGemm -scale_a_dtype {types[2]} -scale_b_dtype {types[3]}"
        key += f" -transScaleA {transposes[2]} -transScaleB {transposes[3]}"
    return key + "".join(f" -{name} {size}" for name, size in zip("gmnk", sizes))


def _find_first_contraction(second: mx.AnyDotOp) -> mx.ContractionOp:
    frontier = [second.lhs.owner]
    for op in frontier:
        if isinstance(op, mx.ContractionOp):
            return op
        if isinstance(op, mx.TensorOp):
            frontier += [v.owner for v in op.operands if v.owner not in frontier]
    raise AssertionError("an attention has two contractions")


def _is_result_transposed(form: Attention) -> bool:
    def find_least_stride(axes: Sequence[Var]) -> int:
        return min(filter(None, (measure_step(form.stores[-1].offset, a) for a in axes)), default=0)

    return 0 < find_least_stride(form.seq_q) < find_least_stride(form.head_dim_v)


def _format_two_gemms(second: mx.AnyDotOp, form: Attention) -> str:
    first = _find_first_contraction(second)
    *batch, rows, columns = second.type.shape
    keys, depth = second.inputs[0].shape[-1], num_points(form.head_dim)
    # rocMLIR's attention keys leave axes of equal stride in their order.
    transposes = [
        is_transposed(x, ties_by_length=False) for x in (first.lhs, first.rhs, second.rhs)
    ]
    transposes.append(_is_result_transposed(form))
    a, b, c, o = map(format_bool, transposes)
    if isinstance(first, mx.AnyConvolutionOp):
        return f"{_format_convolution(first)} -transC {c} -transO {o} -gemmO {columns}"
    if form.softmax:
        return str(find_attention_key(first, second, form, transposes))
    return (
        f"-t {first.inputs[0].dtype.stored} -transA {a} -transB {b} -transC {c} -transO {o}"
        f" -g {math.prod(batch)} -m {rows} -n {keys} -k {depth} -gemmO {columns}"
    )


def _format_convolution(op: mx.AnyConvolutionOp) -> str:
    def format_layout(value: SSAValue, outer: str, inner: str) -> str:
        type = shaped(value)
        names = [outer, inner, *map(str, range(type.rank - 2))]
        strides = type.strides if value is op.result else [n or 1 for n in trace_strides(value)]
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
        second = min(1, len(image) - 1)
        (y, p, u, l), (x, q, v, j) = self.windows[0], self.windows[second]  # noqa: E741
        depth = ""
        if image[2:] and (values := (image[2], *self.windows[2])) != (1, 1, 0, 1, 1):
            names = "in_d", "fil_d", "pad_d", "conv_stride_d", "dilation_d"  # As MIOpenDriver's.
            depth = "".join(f" --{flag} {value}" for flag, value in zip(names, values))
        layouts = " ".join(f"-{flag} {text}" for flag, text in zip("fIO", self.layouts))
        return (
            f"{name} -F {self.direction} {layouts}"
            f" -n {n} -c {c} -H {image[0]} -W {image[second]} -k {self.output_channels}"
            f" -y {y} -x {x} -p {p} -q {q} -u {u} -v {v} -l {l} -j {j} -g {self.groups}{depth}"
        )
