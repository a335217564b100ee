"""The `kernel` dialect: one op for each launch, with its arithmetic in scalar regions."""

from xdsl.ir import Dialect

from mixr.dialects.kernel.attributes import ATTRIBUTES
from mixr.dialects.kernel.ops import (
    AttentionOp,
    ContractionOp,
    ContractOp,
    KernelOp,
    MapReduceOp,
    ResampleOp,
)
from mixr.dialects.kernel.order_ops import OrderedOp, ScanOp, ScatterOp, TopKOp
from mixr.dialects.kernel.scalar_ops import (
    AtOp,
    IndexOp,
    LoadOp,
    ReduceOp,
    StoreOp,
    WithinOp,
    YieldOp,
)

Kernel = Dialect(
    "kernel",
    [
        MapReduceOp,
        ContractOp,
        AttentionOp,
        ResampleOp,
        TopKOp,
        ScanOp,
        ScatterOp,
        LoadOp,
        StoreOp,
        IndexOp,
        WithinOp,
        ReduceOp,
        AtOp,
        YieldOp,
    ],
    ATTRIBUTES,
)

__all__ = [
    "AtOp",
    "AttentionOp",
    "ContractOp",
    "ContractionOp",
    "IndexOp",
    "Kernel",
    "KernelOp",
    "LoadOp",
    "MapReduceOp",
    "OrderedOp",
    "ReduceOp",
    "ResampleOp",
    "ScanOp",
    "ScatterOp",
    "StoreOp",
    "TopKOp",
    "WithinOp",
    "YieldOp",
]
