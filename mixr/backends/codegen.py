"""Print simt functions as LLVM text, and compile those side by side."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from xdsl.dialects.func import FuncOp

from mixr.backends.llvm import amdgpu, cpu, nvptx
from mixr.backends.machine_code import Kernel, platform_of, run_llvm
from mixr.dialects import simt
from mixr.dialects.syntax import get_attr, location_of
from mixr.support.errors import Error
from mixr.support.progress import with_progress
from mixr.targets import Cpu, Gpu, Target, count_cores

MAX_WORKERS = 8
"""One thread that emits LLVM text keeps about so many processes busy."""


def _emit_llvm(function: FuncOp, target: Target) -> str:
    if (own := get_attr(function, simt.TARGET)) != target.name:
        message = f"@{function.sym_name.data} is already scheduled for {own}, not {target.name}"
        raise Error(message, location_of(function))
    if isinstance(target, Gpu):
        return {"cuda": nvptx, "hip": amdgpu}[target.platform].emit_llvm(function, target)
    assert isinstance(target, Cpu)
    return cpu.emit_llvm(function, target)


def defer_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    """Emit each kernel's LLVM text, and leave LLVM until its code is asked for."""
    kernels = {
        function: Kernel(function.sym_name.data, None, target, _emit_llvm(function, target))
        for function in dict.fromkeys(functions)
    }
    return [kernels[function] for function in functions]


def compile_kernels(functions: Sequence[FuncOp], target: Target) -> list[Kernel]:
    """Compile the kernels in parallel. A function that is listed several times is compiled once."""

    def compile_one(function: FuncOp) -> Kernel:
        text = _emit_llvm(function, target)
        name, kept = function.sym_name.data, "" if platform_of(target) == "cuda" else text
        try:
            return Kernel(name, run_llvm(name, text, target, False), target, kept)
        except Error as error:
            raise error.at(location_of(function)) from None

    distinct = list(dict.fromkeys(functions))
    if len(distinct) <= 1:
        return list(map(compile_one, distinct)) * len(functions)
    with ThreadPoolExecutor(min(count_cores(), MAX_WORKERS)) as pool:
        done = list(with_progress(pool.map(compile_one, distinct), len(distinct), "Compiling"))
    kernels = dict(zip(distinct, done))
    return [kernels[function] for function in functions]
