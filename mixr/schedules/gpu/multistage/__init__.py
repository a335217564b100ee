"""These are the GEMM and the flash attention of every chip without wgmma: Ampere and AMD's.

Each warp both loads and multiplies, and a software pipeline of several stages hides the loads. No
code here names a chip: all comes from its record and from the lane layouts of its instructions.
"""
