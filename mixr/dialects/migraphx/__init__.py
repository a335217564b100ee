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
    ClipOp,
    ConvertOp,
    DequantizeLinearOp,
    ElementwiseOp,
    LiteralOp,
    QuantizeLinearOp,
    WhereOp,
)
from mixr.dialects.migraphx.reductions import (
    ReduceMaxOp,
    ReduceMeanOp,
    ReduceOp,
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
        BroadcastOp,
        ClipOp,
        ConvertOp,
        ConvolutionOp,
        DequantizeLinearOp,
        DotOp,
        LiteralOp,
        MultiBroadcastOp,
        QuantConvolutionOp,
        QuantDotOp,
        QuantizeLinearOp,
        ReduceMaxOp,
        ReduceMeanOp,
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
