"""A systematic mutation test of `mixr verify`. Run it with `python -m mutants`, in tests/.

Each graph of `graphs` is lowered to the kernel dialect, and `sites` changes one constant, extent,
stride, guard or operator at a time. If `verify` passes a mutant, `witnesses` runs it on inputs of
its own, to see whether it was wrong after all.
"""
