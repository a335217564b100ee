"""These GPU schedules multiply by quantized weights, which stay narrow until they are in registers.

`weights.py` recognises such weights, and `decode.py` widens them. `streaming.py` serves a few rows on
any NVIDIA chip, and `wgmma_gemm.py` any number of them on Hopper.
"""
