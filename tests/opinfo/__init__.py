"""PyTorch's OpInfo samples are the conformance suite of the `torch.compile` back end.

Run `python -m opinfo --help` in tests/.
"""
