"""This package serves the convolutions that make poor GEMMs as they are written.

`groups.py` and `phases.py` rewrite grouped and transposed convolutions into good ones. A depthwise
convolution has no GEMM in it, and `direct.py` computes it by multiply-adds.
"""
