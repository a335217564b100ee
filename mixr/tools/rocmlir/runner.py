"""mixr-runner: run a module's `@main`, finishing whatever lowering is left."""

import time

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue

from mixr.backends import machine_code
from mixr.dialects import functions, host
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.migraphx.values import Array
from mixr.dialects.syntax import location_of
from mixr.frontend import mlir
from mixr.reference import arrays, fills
from mixr.reference.compare import Difference
from mixr.reference.evaluate import evaluate
from mixr.runtime.program import device_of, require_call_memory
from mixr.support import memory
from mixr.support.errors import Error
from mixr.tools.command import Flags, command
from mixr.tools.running import compile_for_running
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.harness import require_static
from mixr.verification.reference_run import require_reference_memory

RATIO_BINS = (0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1)
FILLING_BYTES = 16
"""Each element of a buffer takes this many bytes while it is filled."""


def _build_flags() -> Flags:
    flags = Flags(
        "mixr-runner", "Run the harness that mixr-gen -ph added. A failed check exits with 1."
    )
    flags.add_argument("input", nargs="?", default="-", help="a file, or - for standard input")
    flags.plugins()
    flags.value(
        "e entry-point", "the harness function (default: the one that mixr-gen added)", dest="entry"
    )
    flags.value("arch target", "the target of functions that are not yet scheduled", dest="arch")
    flags.switch("simulate", "use the simulator even where the GPU is present")
    flags.ignored(switches="O0 O1 O2 O3", values="shared-libs entry-point-result")
    return flags


@command("mixr-runner")
def main(arguments: list[str]) -> int:
    given = _build_flags().parse(arguments)
    machine_code.warm_up()
    module = mlir.read(given.input)
    harness = next(filter(functions.is_harness, functions.outer_functions(module)), None)
    if given.entry and not functions.is_harness(harness := functions.find(module, given.entry)):
        raise Error(f"@{given.entry} is not a harness; mixr-gen -ph adds one", location_of(harness))
    if harness is None:
        raise Error("this module has no @main to run; mixr-gen -ph adds one", location_of(module))
    return 0 if _HarnessInterpreter(module, given.arch, given.simulate).run(harness) else 1


class _HarnessInterpreter:
    """This interpreter runs the ops of a harness. Each value is a whole flat buffer."""

    def __init__(self, module: ModuleOp, arch: str | None, simulate: bool):
        self.module, self.arch, self.simulate = module, arch, simulate
        self.buffers: dict[SSAValue, Array] = {}
        self.random = fills.GlibcRandom(1)

    def run(self, function: FuncOp) -> bool:
        passed = True
        self._require_memory(function)
        for op in function.body.ops:
            if isinstance(op, host.SeedOp):
                self.random = fills.GlibcRandom(op.seed or int(time.time()))
            elif isinstance(op, host.FillOp):
                self.buffers[op.result] = fills.make_buffer(op, self.random)
            elif isinstance(op, host.CallOp):
                self.buffers |= zip(op.outputs, self._call(op))
            elif isinstance(op, host.VerifyOp):
                passed &= _verify(op, self.buffers[op.actual], self.buffers[op.expected])
            elif isinstance(op, host.PrintOp):
                _print(self.buffers[op.buffer], shaped(op.buffer).dtype.is_float)
            elif not isinstance(op, ReturnOp):
                raise Error(f"{op.name} cannot be part of a harness", location_of(op))
        return passed

    def _require_memory(self, function: FuncOp) -> None:
        ops, location = list(function.body.ops), location_of(function)
        types = [type for op in ops for type in op.result_types if isinstance(type, Shaped)]
        size = sum(type.size * type.dtype.bytes for type in types)
        filling = FILLING_BYTES * max((type.size for type in types), default=0)
        memory.require(size + filling, "filling the harness's buffers", location)
        for op in ops:
            if isinstance(op, host.ReferenceOp):
                reference = functions.find_reference(functions.find(self.module, op.function, op))
                require_reference_memory(isolate_function(reference)[1], size)

    def _call(self, op: host.CallOp) -> list[Array]:
        function = functions.find(self.module, op.function, op)
        if isinstance(op, host.RunOp):
            function = functions.find_compiled_function(function)
        require_static(function, "mixr-runner")
        arguments, results = functions.argument_types(function), functions.result_types(function)
        if list(op.operand_types) != arguments + results or list(op.result_types) != results:
            raise Error(
                f"the buffers of {op.name} do not fit the signature of @{op.function}",
                location_of(op),
            )
        given = [self.buffers[value] for value in op.buffers[: len(arguments)]]
        outputs = [self.buffers[value].copy() for value in op.buffers[len(arguments) :]]
        if isinstance(op, host.RunOp):
            target = self.arch or functions.arch_of(function) or "auto"
            program = compile_for_running(function, target, self.simulate)
            require_call_memory(program)
            device_of(program).run_poisoned(given, outputs)
            return outputs
        expected = evaluate(function, list(map(arrays.view, given, arguments)))
        return list(map(arrays.write_tensor, expected, outputs, results))


def _verify(op: host.VerifyOp, actual: Array, expected: Array) -> bool:
    diff = Difference(actual, expected)
    if op.allclose:
        size = np.abs(np.where(np.isfinite(diff.expected), diff.expected, 0))
        checks = [bool((diff.gaps <= op.absolute + op.relative * size).all())] * 3
    elif shaped(op.actual).dtype.is_float:
        checks = [diff.rms <= op.rms, diff.absolute <= op.absolute, diff.relative <= op.relative]
    else:
        checks = [diff.absolute == 0] * 3
    if op.report == "always" or (op.report != "off" and not all(checks)):
        _print_statistics(diff)
    print(f"[{' '.join(str(int(check)) for check in checks)}]")
    return all(checks)


def _print_statistics(diff: Difference) -> None:
    count = diff.gaps.size
    print(f"Number of elements: {count}")
    print(f"RMS = {diff.rms:g}, maxAbsDiff = {diff.absolute:g}, maxRelDiff = {diff.relative:g}")
    if diff.absolute:
        actual, expected = diff.actual[diff.worst], diff.expected[diff.worst]
        print(f"The worst is element {diff.worst[0]}: {actual:g}, not {expected:g}")
    print("Histogram of relDiff:")
    labels = ["relDiff = 0", *(f"relDiff < {edge:g}" for edge in RATIO_BINS[1:]), "relDiff >= 1"]
    bins = np.where(diff.equal, 0, np.searchsorted(RATIO_BINS, diff.ratios, side="right"))
    for label, n in zip(labels, np.bincount(bins, minlength=len(labels))):
        print(f"{label:<16}: {n}/{count} ({100 * n / max(count, 1):f}%)")


def _print(buffer: Array, is_float: bool) -> None:
    """Print as MLIR's printMemref does: floats as f32, and integers sign-extended."""
    if is_float:
        with np.errstate(all="ignore"):
            texts = [f"{value:g}" for value in buffer.astype(np.float32).tolist()]
    else:
        signed = (
            buffer.view(f"i{buffer.itemsize}")
            if buffer.dtype.kind == "u"
            else buffer.astype(np.int64)
        )
        texts = list(map(str, signed.tolist()))
    header = (
        f"base@ = {buffer.ctypes.data:#x} rank = 1 offset = 0 sizes = [{len(buffer)}] strides = [1]"
    )
    print(f"Unranked Memref {header} data = \n[{',  '.join(texts)}]")
