"""rocMLIR's graph dialect. Values are logical; strides bind only in function signatures."""

from xdsl.ir import Dialect

from mixr.dialects.migraphx.base import TensorOp
from mixr.dialects.migraphx.contractions import (
    AnyConvolutionOp,
    AnyDotOp,
    BackwardsDataConvolutionOp,
    ContractionOp,
    ConvolutionOp,
    DotOp,
    QuantConvolutionOp,
    QuantDotOp,
)
from mixr.dialects.migraphx.elementwise import (
    PLAIN_OPS,
    BitCastOp,
    ClipOp,
    ConvertOp,
    DequantizeLinearOp,
    ElementwiseOp,
    LiteralOp,
    QuantizeLinearOp,
    WhereOp,
)
from mixr.dialects.migraphx.indexing import ConcatOp, GatherOp, PadOp
from mixr.dialects.migraphx.reductions import (
    ReduceMaxOp,
    ReduceMeanOp,
    ReduceMinOp,
    ReduceOp,
    ReduceProdOp,
    ReduceSumOp,
    SoftmaxOp,
)
from mixr.dialects.migraphx.resize import ResizeOp
from mixr.dialects.migraphx.shaped import Shaped, shaped
from mixr.dialects.migraphx.views import (
    BroadcastOp,
    MultiBroadcastOp,
    RepeatOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    UnpackOp,
    ViewOp,
)

__all__ = [
    "AnyConvolutionOp",
    "AnyDotOp",
    "ContractionOp",
    "ElementwiseOp",
    "MIGraphX",
    "ReduceOp",
    "RepeatOp",
    "TensorOp",
    "ViewOp",
    "shaped",
]

MIGraphX = Dialect(
    "migraphx",
    [
        *PLAIN_OPS,
        BackwardsDataConvolutionOp,
        BitCastOp,
        BroadcastOp,
        ClipOp,
        ConcatOp,
        ConvertOp,
        ConvolutionOp,
        DequantizeLinearOp,
        DotOp,
        GatherOp,
        LiteralOp,
        MultiBroadcastOp,
        PadOp,
        QuantConvolutionOp,
        QuantDotOp,
        QuantizeLinearOp,
        ReduceMaxOp,
        ReduceMeanOp,
        ReduceMinOp,
        ReduceProdOp,
        ReduceSumOp,
        ReshapeOp,
        ResizeOp,
        SliceOp,
        SoftmaxOp,
        TransposeOp,
        UnpackOp,
        WhereOp,
    ],
    [Shaped],
)
