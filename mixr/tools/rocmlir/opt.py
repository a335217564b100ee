"""mixr-opt: run passes over MLIR."""

import inspect
import re
from argparse import Namespace
from collections.abc import Iterator

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr

from mixr.dialects import dims, functions
from mixr.frontend import formats, mlir
from mixr.support.errors import Error
from mixr.tools import printing
from mixr.tools.command import Flags, command, parse_input_dim, print_error, write_output
from mixr.transforms import pipelines
from mixr.transforms.pipeline_parser import parse_passes

SPLIT = "// -----"
# rocMLIR's tests run these on the way to the runner. mixr-runner does its own lowering.
UPSTREAM_PASSES = (
    "convert-linalg-to-loops lower-affine convert-scf-to-cf convert-cf-to-llvm convert-math-to-llvm "
    "convert-arith-to-llvm convert-func-to-llvm finalize-memref-to-llvm reconcile-unrealized-casts "
    "expand-strided-metadata emulate-fp8-ext-trunc convert-linalg-to-affine-loops "
    "convert-vector-to-llvm convert-index-to-llvm migraphx-transform migraphx-realize-int4 "
    "migraphx-to-tosa"
)


class _Flags(Flags):
    """Every pass is a flag too: `--schedule=target=cpu` is short for `-p schedule{target=cpu}`."""

    def spell(self, flag: str, value: str | None) -> str:
        name = flag.lstrip("-")
        is_flag = name in self.valued | self.switches | {"h", "help", "version"}
        if not is_flag and (name in pipelines.PASSES or name in pipelines.list_pass_names()):
            return f"--passes={name}{{{value}}}" if value else f"--passes={name}"
        return super().spell(flag, value)

    def format_help(self) -> str:
        """Add the passes, which describe themselves and are imported only now."""
        group = self.add_argument_group("passes")
        for name in pipelines.list_pass_names():
            if name not in self.valued | self.switches | {"help", "version"}:
                summary = inspect.cleandoc(pipelines.find_pass(name).__doc__ or "").split("\n\n")[0]
                group.add_argument(
                    f"--{name}", action="store_true", help=summary.replace("%", "%%")
                )
        return super().format_help()


def _build_flags() -> Flags:
    flags = _Flags(
        "mixr-opt",
        "Read MLIR or an ONNX model, run passes over it in the order given, and print it.",
    )
    flags.files()
    flags.plugins()
    flags.repeatable(
        "input-dim", "fix a shape of an .onnx input, as in x=1x3x8x8", type=parse_input_dim
    )
    flags.dims()
    flags.repeatable("inputs", "arrays for the inputs whose values decide a model's shapes")
    flags.repeatable(
        "p passes pass-pipeline",
        "passes, as in 'fuse,schedule{target=cpu}' or 'builtin.module(func.func(cse),fuse)'",
        dest="passes",
    )
    flags.switch("split-input-file", f"treat the parts between '{SPLIT}' lines apart", dest="split")
    flags.switch(
        "verify-diagnostics", "print errors; each must be on a line that an expected-error marks"
    )
    printing.add_format_flags(flags)
    printing.add_dump_flags(flags)
    flags.ignored(
        f"{UPSTREAM_PASSES} parsing-diagnostics verify-each mlir-print-local-scope "
        "mlir-print-ir-module-scope mlir-disable-threading"
    )
    return flags


def _split_input(text: str, split: bool) -> Iterator[tuple[int, str]]:
    """Yield each part of a file, with the number of its first line."""
    line = 1
    for part in (
        re.split(rf"^[ \t]*{SPLIT}-*[ \t\r]*$", text, flags=re.MULTILINE) if split else [text]
    ):
        yield line, part
        line += part.count("\n")


def _find_unmatched(text: str, name: str, errors: list[Error]) -> list[Error]:
    """Return the errors and expected-error comments that do not pair up by their lines."""
    expected = set()
    for number, line in enumerate(text.split("\n"), 1):
        if mark := re.search(r"//\s*expected-error(?:-re)?\s*(?:@([+-]\d+|above|below))?", line):
            offset = {None: 0, "above": -1, "below": 1}.get(mark[1])
            expected.add(f"{name}:{number + (int(mark[1]) if offset is None else offset)}")
    if not expected:
        return []
    found = {(error.location or "").rpartition(":")[0]: error for error in errors}
    missing = [
        Error("an error was expected here, and there is none", at)
        for at in sorted(expected - set(found))
    ]
    return missing + [error for at, error in found.items() if at not in expected]


def _import_model(given: Namespace) -> tuple[str, str]:
    from mixr.frontend.onnx import Model  # Loading onnx takes longer than most runs.
    from mixr.tools.cli.paths import refuse_overwriting
    from mixr.tools.cli.tasks import import_with_flags, make_exported_importer, make_importer

    refuse_overwriting([given.output], [given.input])
    given.fill0 = given.fill1 = given.keep = []
    given.action, given.file = "opt", given.input
    if formats.is_exported(given.input):
        imported = make_exported_importer(given)[0].import_function()
    elif given.dim:
        imported = make_importer(Model(given.input), given)[0].import_function()
    else:
        imported = import_with_flags(Model(given.input), given)
    module = functions.top_module(imported[0])
    module.location = FileLineColLoc(
        StringAttr(given.input), IntAttr(0), IntAttr(0)
    )  # It has no lines.
    return mlir.text_of(module, debuginfo=given.debuginfo), given.input


def _apply_dims(module: ModuleOp, given: Namespace) -> None:
    from mixr.tools.cli.tasks import read_request
    from mixr.verification.subjects import apply_sizes

    symbols = {x: x for each in functions.functions(module) for x in dims.find_symbols(each)}
    request = read_request(given, {}, fixes_lengths=True)
    apply_sizes(module, request.read_ranges(symbols), request.fixed)


@command("mixr-opt")
def main(arguments: list[str]) -> int:
    given = _build_flags().parse(arguments)
    ignored = UPSTREAM_PASSES.split()
    passes = [each for text in given.passes for each in parse_passes(text, ignored)]
    runner = printing.DumpingPassRunner(given, verifies_each=True)
    is_model = formats.is_imported(given.input)
    text, name = _import_model(given) if is_model else mlir.read_text(given.input)
    outputs, errors = [], []
    for line, part in _split_input(text, given.split):
        found: list[Error] = []
        collect = found.append if given.verify_diagnostics else None
        try:
            module = mlir.parse(part, name, line, collect, keep_all_locations=given.debuginfo)
            if not found:
                if given.dim and not is_model:
                    _apply_dims(module, given)
                runner.run(passes, module)
                outputs.append(printing.print_module(module, given))
        except Error as error:
            found.append(error)
        errors += found
        if found and given.verify_diagnostics:
            outputs.append("".join(f"{error}\n" for error in found))

    if given.verify_diagnostics:
        errors = _find_unmatched(text, name, errors)
    for error in errors:
        print_error("mixr-opt", error)
    if not errors or given.output == "-":
        write_output(given.output, f"{SPLIT}\n".join(outputs))
    return 1 if errors else 0
