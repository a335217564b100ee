"""The `kernel` dialect: one op for each launch, with its arithmetic in scalar regions."""

from mixr.dialects.kernel.ops import AttentionOp, Kernel, KernelOp, StoreOp

__all__ = ["AttentionOp", "Kernel", "KernelOp", "StoreOp"]
