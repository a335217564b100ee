"""This GPU schedule runs products of few rows, as a decoder's step has, with their neighbours in one launch.

`runs.py` joins the kernels into a `problem.py`: a norm, the products that read it, and their `followers.py`.
`kernel.py` streams weights of 16 bits, and `narrow/streaming.py` quantized ones.
"""
