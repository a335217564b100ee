"""These are the parts of a warp-specialized kernel that loads by TMA, the Tensor Memory Accelerator.

`warp_specialization` gives a block's warps their roles. `loaders` fills the stages of a `pipeline`,
from tensors that TMA sees in its `tiled` or `im2col` mode. `tile_scheduler` shares out the tiles.
"""
