"""Turn a file and the flags of `mixr` into compiled programs, each with its inputs."""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.backends import machine_code
from mixr.compiler import api as compiler
from mixr.compiler import loading
from mixr.dialects import dims, functions, products, signature
from mixr.dialects.control import has_control_flow
from mixr.dtypes import DType
from mixr.frontend import formats, mlir
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.runtime.program import Program, plan_of
from mixr.runtime.resources import Resources
from mixr.runtime.staged.program import StagedProgram
from mixr.runtime.staged.saved import SavedStages
from mixr.schedules.common.space import parse_perf_configs
from mixr.support.errors import Error, note
from mixr.tools.cli.array_files import (
    FlatBuffer,
    SourcedArrays,
    list_shapes,
    read_arrays,
    write_arrays,
)
from mixr.tools.cli.calibrating import fit_precision
from mixr.tools.cli.paths import is_saved_program
from mixr.tools.rocmlir import configs
from mixr.tools.running import needs_simulator
from mixr.transforms.harness import read_given_values
from mixr.transforms.pipeline_parser import resolve_passes
from mixr.verification import subjects
from mixr.verification.compiled_subjects import open_program
from mixr.verification.foreign_results import restore_shape
from mixr.verification.size_requests import SizeRequest
from mixr.verification.staged_subject import StagedSubject, Subject
from mixr.verification.subjects import CompileSettings
from mixr.verification.under_test import ProgramUnderTest

if TYPE_CHECKING:
    from mixr.frontend.onnx import Model
    from mixr.verification.exported_subjects import ExportedImporter
    from mixr.verification.model_subjects import ModelImporter

SIZELESS_ACTIONS = "compile", "translate", "opt"
"""These write a program or its IR, and use it at no size."""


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

    def at(self, subject: ProgramUnderTest) -> "Task":
        """Return the same task for its program at other sizes."""
        return replace(self, subject=subject)

    def sample_ranges(self) -> list["Task"]:
        """Return the task at a few rising sizes if the flags give a range, and otherwise as it is."""
        if not (origin := self.subject.origin) or not origin.request.ranges:
            return [self]
        own = self.subject.sizes
        return [self if x == own else self.at(origin.bind(x)) for x in origin.sample_ranges(own)]

    def is_given(self, name: str, given: Namespace) -> bool:
        return name in self.given_arrays or _find_fill(given, name) is not None

    def make_inputs(self, given: Namespace, tried: bool = False) -> tuple[list[Array], str]:
        """Return every input, drawing those that are not given, and a note on how they were scaled."""
        return self.subject.complete_inputs(self.collect_given_inputs(given), given.seed, tried)

    def collect_given_inputs(self, given: Namespace) -> dict[str, Array]:
        return _collect_inputs(plan_of(self.program).arguments, self.given_arrays, given)


@dataclass(frozen=True)
class StagedTask:
    """This is the task of a function with control flow."""

    subject: StagedSubject
    given_arrays: SourcedArrays
    number: int = 0

    @property
    def program(self) -> StagedProgram:
        return self.subject.program

    def make_inputs(self, given: Namespace) -> list[Array]:
        return self.subject.complete_inputs(self.collect_given_inputs(given), given.seed)

    def collect_given_inputs(self, given: Namespace) -> dict[str, Array]:
        return _collect_inputs(self.subject.arguments, self.given_arrays, given)


def _make_task(subject: Subject, given_arrays: SourcedArrays, number: int = 0) -> Task | StagedTask:
    if isinstance(subject, StagedSubject):
        return StagedTask(subject, given_arrays, number)
    return Task(subject, given_arrays, number)


def _collect_inputs(
    tensors: Sequence[TensorSpec], given_arrays: SourcedArrays, given: Namespace
) -> dict[str, Array]:
    """Return the inputs that the flags give."""
    known = {}
    for tensor in tensors:
        if (fill := _find_fill(given, tensor.name)) is not None:
            known[tensor.name] = np.full(tensor.shape, fill).astype(tensor.dtype.numpy)
        elif tensor.name in given_arrays:
            known[tensor.name], path = given_arrays[tensor.name]
            try:
                if isinstance(known[tensor.name], FlatBuffer):
                    label = f"argument {tensor.name}"
                    known[tensor.name] = restore_shape(known[tensor.name], tensor, label)
                arrays.to_flat(known[tensor.name], tensor)
            except Error as error:
                raise error.at(path) from None
    return known


def save_inputs(program: Program, inputs: Sequence[Array], given: Namespace) -> list[str]:
    """Write the inputs where --save-inputs says, and return the lines that describe the files."""
    if not given.save_inputs:
        return []
    tensors = () if isinstance(program, StagedProgram) else plan_of(program).arguments
    return write_arrays(given.save_inputs, dict(zip(program.input_names, inputs)), "input", tensors)


def _find_fill(given: Namespace, name: str) -> int | None:
    return 1 if name in given.fill1 else 0 if name in given.fill0 else None


def _read_given_arrays(
    given: Namespace, declared: Mapping[str, tuple[DType, Sized | None]]
) -> SourcedArrays:
    """Read the inputs that are given. Each is `declared` with its type, and its shape if that is known."""
    dtypes = {name: dtype for name, (dtype, _) in declared.items()}
    for name in given.fill0 + given.fill1:
        if name not in dtypes:
            raise Error(
                f"there is no input '{name}' to fill; the inputs are {', '.join(dtypes) or 'none'}",
                given.file,
            )
    found = read_arrays(given.inputs, dtypes, "input")
    for name, (array, path) in found.items():
        if array.ndim == 1 and (shape := declared[name][1]) is not None and len(shape) != 1:
            found[name] = array.view(FlatBuffer), path
    return found


def read_request(given: Namespace, arrays: SourcedArrays, fixes_lengths: bool) -> SizeRequest:
    """Return what --dim and --inputs say of the sizes.

    For a command that uses no sizes, one length `fixes_lengths`: it puts a number in the axis's place.
    """
    ranges, lengths = dict[str, Sequence[int]](), dict[str, int]()
    for name, numbers in given.dim:
        if name in (ranges if numbers[1:] else lengths):
            raise Error(f"--dim gives '{name}' more than one {'range' if numbers[1:] else 'size'}")
        if numbers[1:]:
            ranges[name] = numbers
        else:
            (lengths[name],) = numbers
    shapes = list_shapes(arrays)
    if fixes_lengths:
        return SizeRequest(ranges, shapes=shapes, fixed=lengths)
    return SizeRequest(ranges, lengths, shapes)


def compile_tasks(
    given: Namespace, every_function: bool, runs: bool
) -> Iterator[Task | StagedTask]:
    """Compile the functions of a file. One that `runs` goes to the simulator if its chip is absent."""
    for task in _compile_file(given, every_function, runs):
        for text in task.subject.notes if given.action != "verify" else ():  # Its report has them.
            note(text)
        yield task


def _compile_file(
    given: Namespace, every_function: bool, runs: bool
) -> Iterator[Task | StagedTask]:
    if given.function and (is_saved_program(given.file) or formats.is_imported(given.file)):
        note(f"--function has no effect on {given.file}, which holds one function")
    if is_saved_program(given.file):
        yield _open_saved(given, runs)
        return
    target = compiler.resolve_target(given.target or "auto")
    passes = resolve_passes(given.passes)
    machine_code.warm_up()

    def read_settings(target: targets.Target, function: FuncOp | None = None) -> CompileSettings:
        pin = _check_perf_config(given.perf_config, target)
        simulate = runs and needs_simulator(target, given.simulate)
        return CompileSettings(
            target, simulate, fit_precision(given, target, function), passes, pin
        )

    if formats.is_exported(given.file):
        importer, given_arrays = make_exported_importer(given)
        yield _make_task(importer.compile(read_settings(target)), given_arrays)
        return
    if formats.is_model(given.file):
        yield _compile_model(given, read_settings(target))
        return
    if given.problem:
        module = configs.generate(given.problem, target.name)
    else:
        module = mlir.parse(*given.text) if given.text else mlir.read(given.file)
    products.keep_in_module(module, given.keep)
    entries = functions.entry_points(module) if every_function and not given.function else []
    entries = entries or [functions.select(module, given.function)]
    if entries[1:] and (given.save_inputs or given.save_reference):
        raise Error("only one function's arrays can be saved; give --function", given.file)
    symbols = [dims.find_symbols(functions.find_compiled_function(each)) for each in entries]
    for number, function in enumerate(entries):
        settings = read_settings(compiler.choose_target(function, given.target or "auto"), function)
        meaning = functions.find_reference(functions.find_compiled_function(function))
        types = zip(signature.argument_names(meaning), functions.argument_types(meaning))
        given_arrays = _read_given_arrays(given, {name: (x.dtype, x.shape) for name, x in types})
        if given.problem:
            given_arrays = _read_stated_arrays(meaning, given.file) | given_arrays
        request = read_request(given, given_arrays, given.action in SIZELESS_ACTIONS)
        request = request.drop({name for each in symbols for name in each} - symbols[number].keys())
        subject = subjects.compile_graph(function, settings, request, dict(given.input_dim))
        yield _make_task(subject, given_arrays, number)


def _read_stated_arrays(function: FuncOp, file: str) -> SourcedArrays:
    """Return the inputs that a generated problem states, such as its lengths and its tables of pages."""
    names, types = signature.argument_names(function), functions.argument_types(function)
    return {
        names[i]: (np.array(values, types[i].dtype.numpy).reshape(types[i].shape), file)
        for i, values in read_given_values(function).items()
    }


def _compile_model(given: Namespace, settings: CompileSettings) -> Task | StagedTask:
    from mixr.frontend.onnx import Model

    model = Model(given.file)
    # One run gains nothing from open axes, and a static compile is quicker.
    is_static = given.action in ("run", "translate") or (given.action == "compile" and given.inputs)
    if is_static and not given.dim:
        function, weights, given_arrays = import_with_flags(model, given)
        if has_control_flow(function):
            program = settings.compile_stages(function, weights)
            return StagedTask(StagedSubject.of(program, SizeRequest()), given_arrays)
        return Task(settings.compile(function, weights, model), given_arrays)
    importer, given_arrays = make_importer(model, given)
    subject = importer.compile(settings)
    if isinstance(subject, StagedSubject):
        tensors, is_open = subject.arguments, bool(subject.sizes)
    else:
        tensors, is_open = plan_of(subject.program).arguments, bool(subject.origin)
    if not given.dim and (given.action != "compile" or not is_open):
        known = {**importer.request.shapes, **dict(given.input_dim)}
        for tensor in tensors:
            if tensor.name not in known and model.resolve(known).get(tensor.name) != tensor.shape:
                known[tensor.name] = tensor.shape
                _announce(tensor.name, tensor.shape, is_open)
    return _make_task(subject, given_arrays)


def _check_perf_config(text: str | None, target: targets.Target) -> str | None:
    if text and re.fullmatch(r"(attn:)?(v\d+:)?[\d,]+", text):
        note("--perf-config lists rocMLIR's tile sizes, which mean nothing here")
    elif text and target.name not in [
        targets.get_target(c.target).name for c in parse_perf_configs(text, True)
    ]:
        raise Error(f"--perf-config is not for {target.name}, which is the target")
    return text


def _open_saved(given: Namespace, runs: bool) -> Task | StagedTask:
    found = loading.read_saved(given.file, not runs or given.simulate)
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
    tensors = (found.driver if isinstance(found, SavedStages) else found.plan).arguments
    given_arrays = _read_given_arrays(given, {x.name: (x.dtype, x.shape) for x in tensors})
    program = loading.open_executable(
        found, runs and needs_simulator(found.target, given.simulate), Resources()
    )
    if given.dim and given.action in SIZELESS_ACTIONS:
        raise Error("it is compiled already, so its ranges are fixed", given.file)
    try:
        inputs = {name: given_arrays[name][0] for name in list_shapes(given_arrays)}
        request = read_request(given, given_arrays, False)
        if isinstance(program, StagedProgram):
            return StagedTask(StagedSubject.of(program, request), given_arrays)
        subject = open_program(program, request, inputs)
    except Error as error:
        raise error.at(given.file) from None
    return Task(subject, given_arrays)


def import_with_flags(
    model: "Model", given: Namespace
) -> tuple[FuncOp, list[Array], SourcedArrays]:
    """Return a model's static function and weights, for the shapes and values that the flags give."""
    from mixr.frontend.onnx.default_shapes import import_with_default_shapes

    given_arrays, get_value = _read_model_inputs(model, given)
    shapes = list_shapes(given_arrays) | dict(given.input_dim)
    return *import_with_default_shapes(
        model, shapes, get_value, given.keep, _announce
    ), given_arrays


def make_importer(model: "Model", given: Namespace) -> tuple["ModelImporter", SourcedArrays]:
    """Return the importer of a model, which leaves open each axis that --input-dim does not fix."""
    from mixr.verification.model_subjects import ModelImporter

    given_arrays, get_value = _read_model_inputs(model, given)
    request = read_request(given, given_arrays, given.action in SIZELESS_ACTIONS)
    return ModelImporter(model, request, dict(given.input_dim), get_value, given.keep), given_arrays


def make_exported_importer(given: Namespace) -> tuple["ExportedImporter", SourcedArrays]:
    """Do as `make_importer`, for a file of `torch.export`."""
    model = formats.read_exported(given.file)
    from mixr.frontend.torch.values import dtype_for, example_of
    from mixr.verification.exported_subjects import ExportedImporter

    examples = {name: example_of(x) for name, x in model.graph.inputs.items()}
    declared = {name: (dtype_for(x.dtype), x.shape) for name, x in examples.items()}
    given_arrays = _read_given_arrays(given, declared)
    request = read_request(given, given_arrays, given.action in SIZELESS_ACTIONS)
    return ExportedImporter(model, request, dict(given.input_dim), given.keep), given_arrays


def _read_model_inputs(
    model: "Model", given: Namespace
) -> tuple[SourcedArrays, Callable[[str, Sequence[int]], Array]]:
    """Return the given arrays, and the function that gives the values of an input that decides a shape."""
    inputs = {each.name: each for each in model.inputs}
    given_arrays = _read_given_arrays(
        given, {name: (x.dtype, x.shape) for name, x in inputs.items()}
    )
    for name, each in inputs.items():
        if each.shape is None and name not in {*list_shapes(given_arrays), *dict(given.input_dim)}:
            message = f"input '{name}' has no declared shape; give --input-dim {name}=..."
            raise Error(message, model.name)

    def get_value(name: str, shape: Sequence[int]) -> Array:
        if (fill := _find_fill(given, name)) is None and name not in given_arrays:
            raise Error(
                f"the values of '{name}' decide a shape; give them with --inputs", model.name
            )
        array = given_arrays[name][0] if fill is None else np.full([*map(int, shape)], fill)
        if isinstance(array, FlatBuffer) and array.size == math.prod(shape):
            array = np.asarray(array).reshape([*map(int, shape)])
        return array.astype(inputs[name].dtype.numpy)

    return given_arrays, get_value


def _announce(name: str, shape: Sequence[int], is_open: bool = False) -> None:
    caveat = ", but leaving its axes open" if is_open else ""
    note(f"taking --input-dim {name}={'x'.join(map(str, shape))}{caveat}")
