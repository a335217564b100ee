"""Passes and analyses on graphs of `migraphx` ops."""
