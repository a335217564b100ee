"""Fuzzers for the readers. Each makes one input from a seed, and gives it to mixr.

From `tests`, `python -m fuzz` runs many, and `python -m fuzz --only KIND --seed N` repeats one.
"""

import os
import random
import tempfile
from contextlib import chdir, redirect_stderr
from io import StringIO

import mixr
from fuzz import flags, kernels, lowered, mlir_text, models, saved

KINDS = {  # With each one's share of a run.
    "mlir-mutation": (mlir_text.mutation, 25),
    "mlir-grammar": (mlir_text.grammar, 15),
    "mlir-symbols": (mlir_text.symbols, 5),
    "lowered-mutation": (lowered.mutation, 10),
    "kernel-mutation": (kernels.mutation, 8),
    "flags-mutation": (flags.mutation, 7),
    "flags-grammar": (flags.grammar, 8),
    "onnx-mutation": (models.mutation, 15),
    "onnx-grammar": (models.grammar, 15),
    "saved-mutation": (saved.mutation, 10),
    "saved-grammar": (saved.grammar, 10),
}
UNFORESEEN = "bug in mixr", "out of memory"
"""Errors that a limit or a check should have come before."""


def is_accepted(kind, seed):
    """False if mixr refuses the input with its own error. Anything else is raised."""
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stderr(StringIO()),
    ):
        try:
            KINDS[kind][0](random.Random(f"{kind} {seed}"))
        except mixr.Error as fault:
            if any(words in str(fault) for words in UNFORESEEN):
                raise
            assert fault.message
            return False
        finally:
            assert not [name for name in os.listdir() if name.startswith(".mixr")]
    return True
