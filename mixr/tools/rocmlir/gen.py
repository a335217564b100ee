"""mixr-gen: put a test harness around a function, or around a generated problem."""

import argparse
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from mixr.dialects import functions
from mixr.dialects import migraphx as mx
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error, note
from mixr.tools import printing
from mixr.tools.command import Flags, command, parse_integers, write_output
from mixr.tools.rocmlir import problems
from mixr.tools.rocmlir.tuning_key import format_tuning_key
from mixr.transforms import harness, pipelines
from mixr.transforms.graph.calls import KeepReference

SIDES = ("filter", "input", "output")


def _parse_seed(text: str) -> str:
    if text not in ("fixed", "none") and not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"'{text}' is not fixed, none or a seed")
    return text


def _build_flags() -> Flags:
    flags = Flags("mixr-gen", "Add a test harness to a module. With no input, generate a problem.")
    flags.files(default_input=None)
    flags.plugins()
    flags.value(
        "fut func-under-test", "the function to run (default: each that nothing calls)", dest="fut"
    )
    flags.value("arch target", "the target; it wins over the function's own arch", dest="arch")
    flags.switch("clone-harness", "add a wrapper, and keep the function as its reference")
    flags.switch(
        "ph host-harness", "add @main, which fills buffers and runs the function", dest="harness"
    )
    flags.value(
        "verifier",
        "check against the float64 reference",
        choices=["none", "clone", "mlir", "mlir-strict", "cpu", "cpp", "gpu"],
        default="none",
    )
    flags.switch(
        "pv pv-f64 pv-strict pv_with_mlir pv_with_cpp pv_with_gpu",
        "the same as --verifier clone",
        dest="verify",
    )
    flags.switch("print-results pr", "print each result's buffer", dest="print_results")
    flags.switch("print-inputs pi", "print each argument's buffer", dest="print_inputs")
    flags.switch(
        "print-validation-results pvr", "print the reference's results", dest="print_reference"
    )
    flags.switch("cpu-kernels prc", "the same as -ph -pvr", dest="only_reference")
    reports = ["always", "failure", "summary", "off"]
    flags.value(
        "print-verify-results p_verify",
        "when to print error statistics",
        choices=reports,
        default="summary",
    )
    flags.value(
        "rand", "fixed, none, or a seed; 0 takes the clock", type=_parse_seed, default="fixed"
    )
    flags.value("rand_type", "draw integers or floats", choices=["int", "float"], default="int")
    for name, default in (
        ("rand_min", 0),
        ("rand_max", 1),
        ("rand_min_int", -5),
        ("rand_max_int", 5),
    ):
        flags.value(
            name, f"an end of the range drawn from (default {default})", type=int, default=default
        )
    flags.value(
        "rand_type_int_for_inputs",
        "arguments that draw integers",
        type=parse_integers,
        action="extend",
        default=[],
        metavar="LIST",
    )
    flags.value(
        "rand_side",
        "the one buffer that is drawn; the others hold ones",
        choices=[*SIDES, "both"],
        default="both",
    )
    flags.value("RMS_threshold", "bound on the RMS error over the peak", type=float, dest="rms")
    flags.value("absDiff_threshold atol", "bound on the largest error", type=float, dest="absolute")
    flags.value(
        "relDiff_threshold rtol", "bound on the largest relative error", type=float, dest="relative"
    )
    flags.value(
        "comparator",
        "allclose asks |error| <= atol + rtol |expected|",
        choices=["legacy", "allclose"],
    )
    flags.switch("emit-tuning-key", "print the problem's key and stop")
    flags.value("perf_config", "pin a schedule, on the first dot or convolution")
    flags.value("num_cu", "compute units, for the tuning key", type=int)
    printing.add_format_flags(flags)
    flags.ignored(
        switches="mlir-print-local-scope apply-bufferization-pipeline verifier-keep-perf-config"
        " cpu-timers",
        values="num_chiplets kernel-repeats device dev",
    )
    problems.add_flags(flags)
    return flags


def _find_tested(module: ModuleOp, name: str | None) -> list[FuncOp]:
    if name is None:
        if not (entries := functions.entry_points(module)):
            raise Error("this module has no function to run", location_of(module))
        return entries
    # The newest rocMLIR has no wrappers, so each name stands for the other.
    names = functions.symbols_by_name(module)
    name = name.removeprefix("@")
    bare = name.removesuffix("_wrapper")
    return [functions.find(module, bare if name not in names and bare in names else name)]


def _read_fill(given: argparse.Namespace) -> harness.FillOptions:
    """Read only the flags that count, so that the others are reported."""
    if given.rand == "fixed":
        return harness.FillOptions(given.rand)
    floats = given.rand_type == "float"
    fill = harness.FillOptions(given.rand, floats, given.rand_type_int_for_inputs if floats else ())
    if given.rand == "none":
        return fill
    if floats:
        fill = replace(fill, float_range=(given.rand_min, given.rand_max))
    if not floats or fill.integer_arguments:
        fill = replace(fill, integer_range=(given.rand_min_int, given.rand_max_int))
    if given.rand_side in SIDES:
        order = problems.BUFFER_ORDER.get(given.operation, SIDES)
        fill = replace(fill, only=order.index(given.rand_side))
    return fill


def _is_checked(given: argparse.Namespace) -> bool:
    return any([given.verifier != "none", given.verify])  # Both flags are read, so both count.


def _add_main(module: ModuleOp, tested: list[FuncOp], given: argparse.Namespace) -> None:
    check = None
    if _is_checked(given):
        is_allclose = given.comparator == "allclose"
        bounds = None if is_allclose else given.rms, given.absolute, given.relative
        check = harness.CheckOptions(*bounds, given.print_verify_results, is_allclose)
    reference = any([given.print_reference, given.only_reference])
    printed = harness.PrintOptions(given.print_inputs, given.print_results, reference)
    harness.add_main(module, tested, _read_fill(given), check, printed)


@command("mixr-gen")
def main(arguments: list[str]) -> int:
    given = (flags := _build_flags()).parse(arguments)
    for low, high in (given.rand_min, given.rand_max), (given.rand_min_int, given.rand_max_int):
        if low > high:
            raise Error(f"the range to draw from is empty: {low} is above {high}")
    if not given.comparator and {"atol", "rtol"} & {*flags.written}:
        note(
            "-atol and -rtol set the absDiff and relDiff thresholds; for allclose, add -comparator=allclose"
        )
    with flags.note_unread(given) as watched:
        write_output(watched.output, _generate_text(watched))
    return 0


def _generate_text(given: argparse.Namespace) -> str:
    module = printing.read_module(given.input, given) if given.input else problems.generate(given)
    tested = _find_tested(module, given.fut)

    if given.perf_config:
        compiled = [functions.find_compiled_function(function) for function in tested]
        ops = (op for f in compiled for op in f.body.ops if isinstance(op, mx.ContractionOp))
        next(ops, compiled[0]).attributes[functions.PERF_CONFIG] = StringAttr(given.perf_config)
    names = [functions.name_of(function) for function in tested]
    if given.clone_harness:
        for name in names:
            function = functions.find(module, name)
            arch = given.arch or functions.arch_of(function) or "auto"
            harness.add_wrapper(module, function, arch)
        names = [f"{name}_wrapper" for name in names]
    runs = not given.emit_tuning_key and any(
        [_is_checked(given), given.harness, given.only_reference]
    )
    if runs:
        pipelines.run([KeepReference()], module)
    tested = [functions.find(module, name) for name in names]  # Those steps move and seal them.
    if given.arch:
        for function in tested:
            harness.set_arch(functions.find_compiled_function(function), given.arch)
    if given.emit_tuning_key:
        return "".join(f"{format_tuning_key(f, given.num_cu)}\n" for f in tested)

    if runs:
        _add_main(module, tested, given)
    return printing.print_module(module, given)
