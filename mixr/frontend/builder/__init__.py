"""This package builds `migraphx` graphs for any importer, and knows no model format.

`tensors.py` has the NumPy-like `Tensor`. The decompositions of larger operators, such as an attention
or a Fourier transform, take plain arguments, so that an importer only reads its own attributes.
"""
