"""mixr-translate prints a program's kernels as LLVM IR or as assembly, and needs no card."""

from argparse import Namespace

from mixr import records, targets
from mixr.backends.machine_code import Kernel
from mixr.runtime.executable import Executable
from mixr.runtime.program import executable_of
from mixr.runtime.staged.program import list_stages
from mixr.runtime.symbolic import template_of
from mixr.support.errors import Error
from mixr.tools.cli import options, paths
from mixr.tools.cli.tasks import StagedTask, Task, compile_tasks
from mixr.tools.command import Flags, command, write_output


def _build_flags() -> Flags:
    flags = Flags(
        "mixr-translate",
        "Lower MLIR of any level, an ONNX model or a saved program, and print its kernels.",
    )
    flags.files()
    flags.switch("mlir-to-llvmir", "print one LLVM module, as it is before LLVM optimizes it")
    flags.switch("mlir-to-asm", "print each kernel's PTX, AMD assembly or host assembly")
    flags.value("kernel", "print only the kernel of this name", metavar="NAME")
    options.add_compile_flags(flags)
    flags.set_defaults(action="translate")
    return flags


@command("mixr-translate")
def main(arguments: list[str]) -> int:
    given = (flags := _build_flags()).parse(arguments)
    if given.mlir_to_llvmir == given.mlir_to_asm:
        flags.error("give either --mlir-to-llvmir or --mlir-to-asm")
    options.check_compile_flags(given)
    paths.refuse_overwriting(
        [given.output], [given.input, *given.inputs, *given.calibration, *given.load]
    )
    # A program for the simulator keeps its LLVM text, and does not run LLVM.
    given.file, given.text, given.simulate = given.input, None, given.mlir_to_llvmir
    with records.use_file(given.tuning):
        tasks = list(compile_tasks(given, every_function=True, runs=given.mlir_to_llvmir))
    executables = [each for task in tasks for each in _list_executables(task)]
    target = executables[0].target
    if others := {each.target.name for each in executables} - {target.name}:
        raise Error(f"this file is for {target.name} and {min(others)}; name one --function")
    kernels = _select_kernels([kernel for each in executables for kernel in each.kernels], given)
    if given.mlir_to_llvmir:
        from mixr.backends.llvm.joined_module import join_modules  # It loads LLVM.

        write_output(given.output, join_modules([kernel._llvm for kernel in kernels], target))
    else:
        write_output(given.output, "\n".join(_print_assembly(kernel, target) for kernel in kernels))
    return 0


def _list_executables(task: Task | StagedTask) -> list[Executable]:
    if isinstance(task, StagedTask):
        return [template_of(stage.program) for stage in list_stages(task.program)]
    origin = task.subject.origin
    return [origin.executable if origin else executable_of(task.program)]


def _select_kernels(launched: list[Kernel], given: Namespace) -> list[Kernel]:
    """Return each kernel once, or only the one that --kernel names."""
    by_name: dict[str, Kernel] = {}
    for kernel in launched:
        if by_name.setdefault(kernel.name, kernel) != kernel:
            raise Error(f"two functions have a kernel '{kernel.name}'; name one --function")
    if given.kernel is None:
        return list(by_name.values())
    if given.kernel not in by_name:
        listed = ", ".join(by_name) or "none"
        raise Error(f"there is no kernel '{given.kernel}'; the kernels are {listed}", given.file)
    return [by_name[given.kernel]]


def _print_assembly(kernel: Kernel, target: targets.Target) -> str:
    return f"// Kernel {kernel.name}, for {target.name}\n{kernel.assembly}"
