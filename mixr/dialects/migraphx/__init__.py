"""rocMLIR's graph dialect. Values are logical; strides bind only in function signatures.

Each op's class has its syntax, its shape rule, its traits, its meaning and its lowering. The dialect
is every op that a file in OP_FILES defines. This module names those that other code matches.
"""

# ruff: noqa: F401
# pyright: reportUnusedImport=false

from xdsl.ir import Dialect

from mixr.dialects.migraphx import (
    arithmetic,
    bitwise,
    comparisons,
    conversions,
    convolutions,
    dots,
    elementary,
    indexing,
    iota,
    literal,
    reductions,
    reindex,
    resize,
    scans,
    scatters,
    selections,
    sorting,
    views,
)
from mixr.dialects.migraphx.arithmetic import AddOp, DivOp, FmodOp, MulOp, PowOp, RecipOp, SubOp
from mixr.dialects.migraphx.base import TensorOp
from mixr.dialects.migraphx.comparisons import (
    ComparisonOp,
    EqualOp,
    GreaterOp,
    GreaterOrEqualOp,
    IsNanOp,
    LessOp,
    LessOrEqualOp,
)
from mixr.dialects.migraphx.contractions import ContractionOp
from mixr.dialects.migraphx.conversions import (
    BitCastOp,
    CeilOp,
    ConvertOp,
    DequantizeLinearOp,
    FloorOp,
    NearbyIntOp,
    QuantizeLinearOp,
)
from mixr.dialects.migraphx.convolutions import (
    AnyConvolutionOp,
    BackwardsDataConvolutionOp,
    ConvolutionOp,
    QuantConvolutionOp,
)
from mixr.dialects.migraphx.dots import AnyDotOp, DotOp, QuantDotOp
from mixr.dialects.migraphx.elementary import (
    AtanOp,
    CosOp,
    ErfOp,
    Expm1Op,
    ExpOp,
    Log1pOp,
    LogOp,
    PeriodicOp,
    RsqrtOp,
    SigmoidOp,
    SinOp,
    SqrtOp,
    TanhOp,
)
from mixr.dialects.migraphx.elementwise import ElementwiseOp
from mixr.dialects.migraphx.indexing import ConcatOp, GatherOp, PadOp, UnpackOp
from mixr.dialects.migraphx.iota import DimOp, IotaOp
from mixr.dialects.migraphx.literal import LiteralOp
from mixr.dialects.migraphx.reductions import (
    ReduceMaxOp,
    ReduceMeanOp,
    ReduceMinOp,
    ReduceOp,
    ReduceProdOp,
    ReduceSumOp,
    SoftmaxOp,
)
from mixr.dialects.migraphx.reindex import ReindexOp
from mixr.dialects.migraphx.resize import ResizeOp
from mixr.dialects.migraphx.scans import PrefixScanOp, PrefixScanSumOp
from mixr.dialects.migraphx.scatters import ScatterAddOp, ScatterOp
from mixr.dialects.migraphx.selections import AbsOp, ClipOp, MaxOp, MinOp, NegOp, ReluOp, WhereOp
from mixr.dialects.migraphx.shaped import Shaped, shaped
from mixr.dialects.migraphx.sorting import AnyTopKOp, TopKIndicesOp, TopKOp
from mixr.dialects.migraphx.views import (
    AnyBroadcastOp,
    BroadcastOp,
    MoveOp,
    MultiBroadcastOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    ViewOp,
)
from mixr.dialects.sizes import SymbolicSizeAttr

OP_FILES = (
    arithmetic,
    bitwise,
    comparisons,
    conversions,
    convolutions,
    dots,
    elementary,
    indexing,
    iota,
    literal,
    reductions,
    reindex,
    resize,
    scans,
    scatters,
    selections,
    sorting,
    views,
)

OPS: dict[str, type[TensorOp]] = {
    each.name.removeprefix("migraphx."): each
    for file in OP_FILES
    for each in vars(file).values()
    if isinstance(each, type) and issubclass(each, TensorOp) and "name" in vars(each)
}
"""Each op's class, by its name without the dialect's."""

MIGraphX = Dialect("migraphx", [OPS[name] for name in sorted(OPS)], [Shaped, SymbolicSizeAttr])
