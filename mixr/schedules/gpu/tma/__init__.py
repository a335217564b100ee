"""Warp-specialized kernels that load tiles by TMA, the Tensor Memory Accelerator of Hopper."""
