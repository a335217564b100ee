"""What runs on the host: a function's launch plan, and a test harness. See docs/host.md."""

from xdsl.ir import Dialect

from mixr.dialects.host.harness import CallOp, FillOp, PrintOp, ReferenceOp, RunOp, SeedOp, VerifyOp
from mixr.dialects.host.plan import (
    AllocOp,
    BufferOp,
    ConstantOp,
    LaunchOp,
    ResultOp,
    TensorMapOp,
    buffer_behind,
    buffer_bytes,
    find_overwritten,
    is_constant,
    is_fused_alloc,
    is_read_only,
)
from mixr.dialects.host.verify import verify_plans

__all__ = [
    "AllocOp",
    "BufferOp",
    "CallOp",
    "ConstantOp",
    "FillOp",
    "Host",
    "LaunchOp",
    "PrintOp",
    "ReferenceOp",
    "ResultOp",
    "RunOp",
    "SeedOp",
    "TensorMapOp",
    "VerifyOp",
    "buffer_behind",
    "buffer_bytes",
    "find_overwritten",
    "is_constant",
    "is_fused_alloc",
    "is_read_only",
    "verify_plans",
]

Host = Dialect(
    "host",
    [
        AllocOp,
        BufferOp,
        ConstantOp,
        FillOp,
        LaunchOp,
        PrintOp,
        ReferenceOp,
        ResultOp,
        RunOp,
        SeedOp,
        TensorMapOp,
        VerifyOp,
    ],
)
