"""mixr-opt: run passes over MLIR."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from xdsl.passes import ModulePass, PassPipeline
from xdsl.utils.exceptions import ArgSpecParseError

from mixr.dialects import functions
from mixr.frontend import mlir
from mixr.support.errors import Error
from mixr.tools.command import Flags, command, input_dim, report, write_output
from mixr.transforms import pipelines

SPLIT = "// -----"
# rocMLIR's tests run these on the way to the runner. mixr-runner does its own lowering.
UPSTREAM_PASSES = (
    "convert-linalg-to-loops lower-affine convert-scf-to-cf convert-cf-to-llvm convert-math-to-llvm "
    "convert-arith-to-llvm convert-func-to-llvm finalize-memref-to-llvm reconcile-unrealized-casts "
    "expand-strided-metadata emulate-fp8-ext-trunc convert-linalg-to-affine-loops "
    "convert-vector-to-llvm convert-index-to-llvm migraphx-transform migraphx-realize-int4 "
    "migraphx-to-tosa canonicalize cse"
)


class _Flags(Flags):
    def format_help(self) -> str:
        """A pass describes itself, and is loaded only now."""
        for action in self._actions:
            if (name := action.dest.replace("_", "-")) in pipelines.PASSES:
                action.help = (pipelines.named(name).__doc__ or "").replace("%", "%%")
        return super().format_help()


def _flags() -> Flags:
    flags = _Flags(
        "mixr-opt",
        "Read MLIR or an ONNX model, run passes over it in the order given, and print it.",
    )
    flags.files()
    flags.value(
        "input-dim",
        "fix a shape of an .onnx input, as in x=1x3x8x8",
        type=input_dim,
        action="append",
        default=[],
    )
    flags.value(
        "inputs",
        "arrays for the inputs whose values decide a model's shapes",
        action="append",
        default=[],
    )
    flags.value(
        "p passes",
        "passes between commas, as in 'fuse,schedule{target=cpu}'",
        dest="passes",
        action="append",
    )
    for name in pipelines.PASSES:
        flags.switch(name, "a pass")
    flags.switch("split-input-file", f"treat the parts between '{SPLIT}' lines apart", dest="split")
    flags.switch(
        "verify-diagnostics", "print errors; each must be on a line that an expected-error marks"
    )
    flags.switch(
        "mlir-print-op-generic print-op-generic", "print ops in generic form", dest="generic"
    )
    flags.ignored(UPSTREAM_PASSES + " parsing-diagnostics mlir-print-local-scope")
    return flags


def _as_pipeline(argument: str) -> str:
    """`--schedule=target=cpu` is short for `-p schedule{target=cpu}`."""
    name, _, options = argument.lstrip("-").partition("=")
    is_pass = argument.startswith("-") and name in pipelines.PASSES
    return f"-p={name}{f'{{{options}}}' if options else ''}" if is_pass else argument


def _passes(specs: list[str]) -> list[ModulePass]:
    available = {name: partial(pipelines.named, name) for name in pipelines.PASSES}
    spec = ",".join(specs)
    for name in re.sub(r"\{[^}]*\}", "", spec).split(",") if spec else ():
        if name not in available:
            raise Error(f"unknown pass '{name}'; the passes are {', '.join(available)}")
    try:
        return list(PassPipeline.parse_spec(available, spec).passes)
    except (ValueError, ArgSpecParseError) as fault:
        raise Error(f"cannot read the passes '{spec}': {' '.join(str(fault).split())}") from None


def _parts(text: str, split: bool) -> Iterator[tuple[int, str]]:
    line = 1
    for part in (
        re.split(rf"^[ \t]*{SPLIT}-*[ \t\r]*$", text, flags=re.MULTILINE) if split else [text]
    ):
        yield line, part
        line += part.count("\n")


def _unmet(text: str, name: str, faults: list[Error]) -> list[Error]:
    """Errors and expected-error comments that do not pair up. Only their lines are compared."""
    expected = set()
    for number, line in enumerate(text.split("\n"), 1):
        if mark := re.search(r"//\s*expected-error(?:-re)?\s*(?:@([+-]\d+|above|below))?", line):
            offset = {None: 0, "above": -1, "below": 1}.get(mark[1])
            expected.add(f"{name}:{number + (int(mark[1]) if offset is None else offset)}")
    if not expected:
        return []
    found = {(fault.location or "").rpartition(":")[0]: fault for fault in faults}
    missing = [
        Error("an error was expected here, and there is none", at)
        for at in sorted(expected - set(found))
    ]
    return missing + [fault for at, fault in found.items() if at not in expected]


def _imported(given: Namespace) -> tuple[str, str]:
    from mixr.frontend.onnx import Model  # Loading onnx takes longer than most runs.
    from mixr.tools.cli.tasks import imported

    if os.path.exists(given.output) and os.path.samefile(given.input, given.output):
        raise Error("this file is an input, so it cannot be written too", given.output)
    given.fill0 = given.fill1 = given.keep = []
    module = functions.top_module(imported(Model(given.input), given)[0])
    return mlir.text_of(module), given.input


@command("mixr-opt")
def main(arguments: list[str]) -> int:
    given = _flags().parse([_as_pipeline(argument) for argument in arguments])
    passes = _passes(given.passes or [])
    text, name = (
        _imported(given) if given.input.lower().endswith(".onnx") else mlir.read_text(given.input)
    )
    outputs, faults = [], []
    for line, part in _parts(text, given.split):
        found: list[Error] = []
        try:
            module = mlir.parse(
                part, name, line, found.append if given.verify_diagnostics else None
            )
            if not found:
                pipelines.run(passes, module, lambda _, module=module: mlir.check(module))
                outputs.append(mlir.text_of(module, given.generic))
        except Error as fault:
            found.append(fault)
        faults += found
        if found and given.verify_diagnostics:
            outputs.append("".join(f"{fault}\n" for fault in found))

    if given.verify_diagnostics:
        faults = _unmet(text, name, faults)
    for fault in faults:
        report("mixr-opt", fault)
    if not faults or given.output == "-":
        write_output(given.output, f"{SPLIT}\n".join(outputs))
    return int(bool(faults))
