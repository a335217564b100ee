"""These are Hopper's GEMM and flash attention, with wgmma, TMA and warp specialization.

Each has four files. `*_tiling` is one point of the search space, `*_space` lists those points,
`*_cost` estimates their times, and `gemm` or `attention` builds the kernel for one of them.
"""
