"""The process that runs LLVM: `python -m mixr.backends.llvm.worker`.

LLVM exits or aborts on what it cannot compile, so it runs apart from the user's program.
"""

import base64
import re
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from mixr.backends.llvm.code_object import link
from mixr.support.workers import serve

PTX_VERSION = "+ptx80"
AMD_FEATURES = "-real-true16"
"""RDNA code then names no half registers, which LLVM 19's disassembler cannot read."""


def _make_cpu_machine(architecture: str, model: str, features: list[str]) -> llvm.TargetMachine:
    """Make a target machine for the host's system.

    A model may have features that this processor lacks, or hides.
    """
    ours, _, system = llvm.get_process_triple().partition("-")
    listed = [f"+{feature}" for feature in features]
    if {"avxvnni", "avx512vnni"} & set(
        features
    ):  # Without this, LLVM takes that instruction apart.
        listed.append("+fast-dpwssd")
    if model == llvm.get_host_cpu_name() != "generic" and ours == "x86_64":
        listed += [f"-{name}" for name in llvm.get_host_cpu_features() if name not in features]
    if architecture == "aarch64" and "sve" not in features:
        listed.append("-sve")
    reloc, codemodel = "pic", "small"
    if architecture == "x86_64" and "windows" in system:
        # llvmlite loads COFF only if its sections happen to be near each other and in order.
        system, reloc, codemodel = f"{system}-elf", "static", "large"
    found = llvm.Target.from_triple(f"{architecture}-{system}")
    return found.create_target_machine(
        model, ",".join(listed), opt=3, reloc=reloc, codemodel=codemodel
    )


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    # The schedule has chosen the vectors and the unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    with builder.getModulePassManager() as passes:
        passes.run(module, builder)
        NewPassManager._dispose(passes)  # pyright: ignore - llvmlite's own close frees nothing.


def _widen_extrema(ptx: str) -> str:
    """Compute each minimum and maximum of 16-bit integers in 32 bits.

    LLVM narrows small indices to 16 bits. CUDA 13.0's assembler can merge such a minimum with a
    comparison of its result, into an instruction that writes both halves' outcomes to one predicate.
    """

    def widen(match: re.Match[str]) -> str:
        operation, sign, result, *operands = match.groups()
        widened = " ".join(
            f"mov.b16 %narrow, {x}; cvt.{sign}32.{sign}16 %wide{i}, %narrow;"
            for i, x in enumerate(operands)
        )
        return (
            f"{{ .reg .b16 %narrow; .reg .b32 %wide<2>; {widened} "
            f"{operation}.{sign}32 %wide0, %wide0, %wide1; cvt.u16.u32 {result}, %wide0; }}"
        )

    return re.sub(r"\b(min|max)\.([us])16\s+(\S+), (\S+), (\S+);", widen, ptx)


def _compile(text: str, platform: str, target: Any, assembly: bool) -> bytes:
    if platform == "cpu":
        machine = _make_cpu_machine(*target)
    elif platform == "hip":
        amdgpu = llvm.Target.from_triple("amdgcn-amd-amdhsa")
        machine = amdgpu.create_target_machine(target, AMD_FEATURES, opt=3, reloc="pic")
    else:
        nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        machine = nvptx.create_target_machine(target, PTX_VERSION, opt=3)
    # A context keeps every constant and type that it has met, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimize(module, machine)
        if platform == "cuda":
            return _widen_extrema(machine.emit_assembly(module)).encode()
        if assembly:
            return machine.emit_assembly(module).encode()
        code = machine.emit_object(module)
    return link(code) if platform == "hip" else code


def main() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # LLVM's search for CRC loops can take exponential time on a short loop around a long formula.
    llvm.set_option("mixr", "-disable-loop-idiom-hashrecognize")
    serve(lambda **request: {"code": base64.b64encode(_compile(**request)).decode()}, RuntimeError)


if __name__ == "__main__":
    main()
