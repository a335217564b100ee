"""Turn --int8, --fp8 or --int4 and their calibration files into a recipe."""

from argparse import Namespace
from collections.abc import Iterator

from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.compiler import api as compiler
from mixr.dtypes import DTYPES
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program
from mixr.support.errors import note
from mixr.tools.cli.array_files import read_arrays
from mixr.transforms.graph.precision import QUANTIZED, Precision
from mixr.transforms.pipeline_parser import resolve_passes

BY_NUMPY = {dtype.numpy_name: dtype for dtype in DTYPES.values()}


def fit_precision(
    given: Namespace, target: targets.Target, function: FuncOp | None = None
) -> Precision | None:
    """Return the precision that the flags ask for, for the file or for one function of it."""
    if given.precision not in QUANTIZED:
        return given.precision
    from mixr.compiler.quantizing import find_recipe

    def read_calls(program: Program) -> Iterator[dict[str, Array]]:
        dtypes = {x.name: BY_NUMPY[x.dtype.name] for x in program.inputs if x.dtype is not None}
        for path in given.calibration:
            yield {name: x for name, (x, _) in read_arrays([path], dtypes, "input").items()}

    compile_with = compiler.defer_compile(
        function or given.file, given.keep, resolve_passes(given.passes)
    )
    reader = read_calls if given.calibration else None
    recipe = find_recipe(given.precision, target, compile_with, reader, given.max_error).recipe
    if recipe.error is not None:
        note(recipe.summarize())
    return recipe
