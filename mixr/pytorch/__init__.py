"""This package is the back end of `torch.compile`, which finds it by its entry point. See docs/torch.md."""
