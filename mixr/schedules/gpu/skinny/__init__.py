"""This GPU schedule runs products of few rows, as a decoder's step has, with their neighbours in one launch.

`problem.py` joins the kernels: a norm, the products that read it, and what follows from their results.
`kernel.py` streams weights of 16 bits, and `narrow/streaming.py` quantized ones.
"""
