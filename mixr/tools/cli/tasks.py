"""Turn a file and the flags of `mixr` into compiled programs, each with its inputs."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.backends import codegen
from mixr.compiler import api as compiler
from mixr.compiler.lowering import apply_user_passes
from mixr.dialects import functions, products, signature
from mixr.dtypes import DType
from mixr.frontend import mlir
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.program import Program, plan_of
from mixr.schedules.common.space import parse_perf_configs
from mixr.support.errors import Error, note
from mixr.tools.cli.array_files import SourcedArrays, read_arrays
from mixr.tools.cli.paths import is_saved_program
from mixr.tools.running import needs_simulator
from mixr.transforms.pipeline_parser import resolve_passes
from mixr.verification.under_test import ProgramUnderTest

if TYPE_CHECKING:
    from mixr.frontend.onnx import Model


@dataclass(frozen=True)
class Task:
    """A task is one compiled function of a file, with the arrays that the flags give for it."""

    subject: ProgramUnderTest
    given_arrays: SourcedArrays
    number: int = 0
    """This is its position among the functions of its file."""

    @property
    def program(self) -> Program:
        return self.subject.program

    def is_given(self, name: str, given: Namespace) -> bool:
        return name in self.given_arrays or _find_fill(given, name) is not None

    def make_inputs(self, given: Namespace, tried: bool = False) -> tuple[list[Array], str]:
        """Return every input, drawing those that are not given, and a note on how they were scaled."""
        return self.subject.complete_inputs(self.collect_given_inputs(given), given.seed, tried)

    def collect_given_inputs(self, given: Namespace) -> dict[str, Array]:
        """Return the inputs that the flags give."""
        known = {}
        for tensor in plan_of(self.program).arguments:
            if (fill := _find_fill(given, tensor.name)) is not None:
                known[tensor.name] = np.full(tensor.shape, fill).astype(tensor.dtype.numpy)
            elif tensor.name in self.given_arrays:
                known[tensor.name], path = self.given_arrays[tensor.name]
                try:
                    arrays.to_flat(known[tensor.name], tensor)
                except Error as error:
                    raise error.at(path) from None
        return known


def _find_fill(given: Namespace, name: str) -> int | None:
    return 1 if name in given.fill1 else 0 if name in given.fill0 else None


def _read_given_arrays(given: Namespace, dtypes: Mapping[str, DType]) -> SourcedArrays:
    for name in given.fill0 + given.fill1:
        if name not in dtypes:
            raise Error(
                f"there is no input '{name}' to fill; the inputs are {', '.join(dtypes) or 'none'}",
                given.file,
            )
    return read_arrays(given.inputs, dtypes, "input")


def compile_tasks(given: Namespace, every_function: bool, runs: bool) -> Iterator[Task]:
    """Compile the functions of a file. One that `runs` goes to the simulator if its chip is absent."""
    if given.function and (is_saved_program(given.file) or compiler.is_model(given.file)):
        note(f"--function has no effect on {given.file}, which holds one function")
    if is_saved_program(given.file):
        yield _open_saved(given, runs)
        return
    target = compiler.resolve_target(given.target or "auto")
    passes = resolve_passes(given.passes)
    codegen.warm_up()
    if compiler.is_model(given.file):
        from mixr.frontend.onnx import Model

        pin = _check_perf_config(given.perf_config, target)
        function, weights, given_arrays = import_with_flags(model := Model(given.file), given)
        function = apply_user_passes(function, passes, target, pin)
        simulate = runs and needs_simulator(target, given.simulate)
        yield Task(
            ProgramUnderTest.compile(
                function, target, simulate, weights, model, given.precision, pin
            ),
            given_arrays,
        )
        return
    module = mlir.parse(*given.text) if given.text else mlir.read(given.file)
    products.keep_in_module(module, given.keep)
    entries = functions.entry_points(module) if every_function and not given.function else []
    for number, function in enumerate(entries or [functions.select(module, given.function)]):
        target = compiler.choose_target(function, given.target or "auto")
        pin = _check_perf_config(given.perf_config, target)
        compiler.check_shapes(function, dict(given.input_dim))
        meaning = functions.find_reference(functions.find_compiled_function(function))
        types = zip(signature.argument_names(meaning), functions.argument_types(meaning))
        given_arrays = _read_given_arrays(given, {name: type.dtype for name, type in types})
        function = apply_user_passes(function, passes, target, pin)
        simulate = runs and needs_simulator(target, given.simulate)
        yield Task(
            ProgramUnderTest.compile(function, target, simulate, (), None, given.precision, pin),
            given_arrays,
            number,
        )


def _check_perf_config(text: str | None, target: targets.Target) -> str | None:
    if text and re.fullmatch(r"(attn:)?(v\d+:)?[\d,]+", text):
        note("--perf-config lists rocMLIR's tile sizes, which mean nothing here")
    elif text and target.name not in [
        targets.get_target(c.target).name for c in parse_perf_configs(text, True)
    ]:
        raise Error(f"--perf-config is not for {target.name}, which is the target")
    return text


def _open_saved(given: Namespace, runs: bool) -> Task:
    found = compiler.read_saved(given.file, not runs or given.simulate)
    other_target = (
        given.target not in (None, "auto")
        and compiler.resolve_target(given.target).name != found.target.name
    )
    if other_target or given.precision or given.input_dim or given.perf_config or given.passes:
        raise Error(
            f"it was compiled for {found.target.name}, "
            "so its passes, target, precision, shapes and tiles are fixed",
            given.file,
        )
    given_arrays = _read_given_arrays(
        given, {tensor.name: tensor.dtype for tensor in found.plan.arguments}
    )
    program = compiler.open_executable(
        found, runs and needs_simulator(found.target, given.simulate)
    )
    return Task(ProgramUnderTest.from_program(program), given_arrays)


def import_with_flags(
    model: "Model", given: Namespace
) -> tuple[FuncOp, list[Array], SourcedArrays]:
    """Return a model's function and weights, for the shapes and the values that the flags give."""
    from mixr.frontend.onnx.default_shapes import import_with_default_shapes

    inputs = {each.name: each for each in model.inputs}
    given_arrays = _read_given_arrays(given, {name: each.dtype for name, each in inputs.items()})
    shapes = {name: array.shape for name, (array, _) in given_arrays.items()} | dict(
        given.input_dim
    )
    fixed = model.resolve(shapes)
    for name, each in inputs.items():
        if name not in fixed and each.shape is None:
            message = f"input '{name}' has no declared shape; give --input-dim {name}=..."
            raise Error(message, model.name)

    def get_value(name: str, shape: Sequence[int]) -> Array:
        if (fill := _find_fill(given, name)) is None and name not in given_arrays:
            raise Error(
                f"the values of '{name}' decide a shape; give them with --inputs", model.name
            )
        array = given_arrays[name][0] if fill is None else np.full(shape, fill)
        return array.astype(inputs[name].dtype.numpy)

    def announce(name: str, shape: Sequence[int]) -> None:
        note(f"taking --input-dim {name}={'x'.join(map(str, shape))}")

    return *import_with_default_shapes(model, shapes, get_value, given.keep, announce), given_arrays
