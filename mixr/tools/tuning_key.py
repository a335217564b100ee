"""A problem's key, in the format of rocMLIR's tuning databases."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.algebra.forms import Attention, Contract, main_load, step
from mixr.algebra.index import Expr, Var, volume
from mixr.algebra.scalar import Scalar
from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.syntax import place_of, setting
from mixr.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.calls import isolated
from mixr.transforms.fuse import anchored_forms

CONVOLUTIONS = {"f16": "convfp16", "bf16": "convbfp16", "i8": "convint8"}


def tuning_key(function: FuncOp, units: int | None) -> str:
    """The target, its compute units and the first contraction's problem, between tabs."""
    kernel = functions.compiled_form(function)
    module, graph = isolated(functions.reference_form(kernel))
    pipelines.run(pipelines.canonical(), module)
    arch = functions.arch_of(kernel) or ""
    known = targets.GPUS.get(arch)
    units = units or setting(kernel, "num_cu") or setting(kernel, "rock.num_cu")
    for op, form in anchored_forms(graph):
        if isinstance(op, mx.AnyConvolutionOp):
            problem = _convolution(op)
        elif isinstance(form, Contract | Attention):
            problem = _gemm(op, form) if isinstance(form, Contract) else _attention(op, form)
        else:
            continue
        return f"{arch}\t{units or (known.multiprocessors if known else 1)}\t{problem}"
    raise Error(
        f"@{functions.name_of(function)} has no dot or convolution to tune", place_of(function)
    )


def _swapped(memory: Scalar | Expr, rows: Sequence[Var], columns: Sequence[Var]) -> str:
    """Whether a matrix has its rows' axis inside its columns' in memory."""
    load = main_load(memory) if isinstance(memory, Scalar) else None
    offset = load.offset if load else memory
    if not isinstance(offset, Expr) or not rows or not columns:
        return "false"
    down, across = (
        min(filter(None, (step(offset, a) for a in axes)), default=0) for axes in (rows, columns)
    )
    return str(0 < down < across).lower()


def _gemm(op: mx.TensorOp, form: Contract) -> str:
    return (
        f"-t {op.inputs[0].dtype.stored} -out_datatype {op.type.dtype.stored}"
        f" -transA {_swapped(form.lhs, form.rows, form.depth)}"
        f" -transB {_swapped(form.rhs, form.depth, form.columns)}{_scales(op)}"
        f" -g {volume(form.batch)} -m {volume(form.rows)} -n {volume(form.columns)} -k {volume(form.depth)}"
    )


def _scales(op: mx.TensorOp) -> str:
    if len(op.inputs) < 4:
        return ""
    a, b = op.inputs[2:]
    swapped = [str(0 < scale.strides[-2] < scale.strides[-1]).lower() for scale in (a, b)]
    types = f"-scale_a_dtype {a.dtype} -scale_b_dtype {b.dtype}"
    return f" -scaledGemm {types} -transScaleA {swapped[0]} -transScaleB {swapped[1]}"


def _attention(op: mx.TensorOp, form: Attention) -> str:
    swapped = [
        _swapped(form.query, form.rows, form.depth),
        _swapped(form.key, form.depth, form.keys),
        _swapped(form.value, form.keys, form.columns),
        _swapped(form.stores[0].offset, form.rows, form.columns),
    ]
    rows, keys, depth, columns = (
        volume(a) for a in (form.rows, form.keys, form.depth, form.columns)
    )
    if form.softmax:
        names, sizes = (
            "QKVO",
            f"-seq_len_q {rows} -seq_len_k {keys} -head_dim_qk {depth} -head_dim_v {columns}",
        )
    else:
        names, sizes = "ABCO", f"-m {rows} -n {keys} -k {depth} -gemmO {columns}"
    flags = " ".join(f"-trans{name} {value}" for name, value in zip(names, swapped))
    return f"-t {form.query.type} {flags} -g {volume(form.batch)} {sizes}"


def _convolution(op: mx.AnyConvolutionOp) -> str:
    def layout(type: mx.Shaped, outer: str, inner: str) -> str:
        names = [outer, inner, *map(str, range(type.rank - 2))]
        return "".join(names[i] for i in sorted(range(type.rank), key=lambda i: -type.strides[i]))

    backwards = isinstance(op, mx.BackwardsDataConvolutionOp)
    x, y = (op.type, shaped(op.lhs)) if backwards else (shaped(op.lhs), op.type)
    w, first, last = shaped(op.rhs), op.windows[0], op.windows[-1]
    return (
        f"{CONVOLUTIONS.get(w.dtype.stored.name, 'conv')} -F {2 if backwards else 1}"
        f" -f {layout(w, 'GN', 'C')} -I {layout(x, 'N', 'GC')} -O {layout(y, 'N', 'GC')}"
        f" -n {x.shape[0]} -c {x.shape[1]} -H {x.shape[2]} -W {x.shape[-1]} -k {y.shape[1]}"
        f" -y {first.taps} -x {last.taps} -p {first.low} -q {last.low} -u {first.stride} -v {last.stride}"
        f" -l {first.dilation} -j {last.dilation} -g {op.groups}"
    )
