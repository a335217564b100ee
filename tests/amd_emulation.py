"""Run an AMD kernel's LLVM IR on the host, so that a slip below the simulator shows.

The text is the compiler's own, but for its address spaces, its fences and its `amdgcn` intrinsics.
Each of those becomes a call into amd_lanes.c.
"""

import ctypes
import itertools
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import pytest

TYPES = "f16", "bf16", "f32", "xf32", "i8", "fp8", "bf8", "ocp fp8", "ocp bf8", "fp4"
RESOURCE = "{ptr, i64}"
HELPERS = """
declare i32 @emulated_thread()
declare i32 @emulated_block()
declare void @emulated_barrier()
declare void @emulated_wave_barrier()
declare i32 @emulated_permute(i32, i32)
declare i64 @emulated_ballot(i32)
declare float @emulated_exp2(float)
declare void @emulated_buffer(ptr, i64, i32, ptr, i32, i32)
declare void @emulated_direct_load(ptr, i64, i32, ptr)
declare i64 @emulated_transposed_load(ptr)
declare void @emulated_product(i32, i32, i32, ptr, ptr)
"""
PLAIN = {
    "workitem.id.x": "%r = call i32 @emulated_thread()",
    "workgroup.id.x": "%r = call i32 @emulated_block()",
    "s.barrier": "call void @emulated_barrier()",
    "wave.barrier": "call void @emulated_wave_barrier()",
    "sched.barrier": "",
    "sched.group.barrier": "",
    "s.waitcnt": "",
    "raw.ptr.buffer.load.lds": f"%p = extractvalue {RESOURCE} %0, 0\n"
    f"%n = extractvalue {RESOURCE} %0, 1\n%o = add i32 %3, %4\n"
    "call void @emulated_direct_load(ptr %p, i64 %n, i32 %o, ptr %1)",
    "ds.read.tr16.b64": "%x = call i64 @emulated_transposed_load(ptr %0)\n"
    "%r = bitcast i64 %x to <4 x i16>",
    "ds.bpermute": "%r = call i32 @emulated_permute(i32 %0, i32 %1)",
    "readfirstlane": "%r = call i32 @emulated_permute(i32 0, i32 %0)",
    "exp2": "%r = call float @emulated_exp2(float %0)",
    "make.buffer.rsrc": f"%p = insertvalue {RESOURCE} poison, ptr %0, 0\n"
    f"%r = insertvalue {RESOURCE} %p, i64 %2, 1",
}


_folder = cache(tempfile.TemporaryDirectory)


@cache
def build_library(name):
    """Compile a C file beside this one, and return the path of the shared library."""
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    source, library = Path(__file__).with_name(f"{name}.c"), Path(_folder().name, f"{name}.so")
    subprocess.run(
        [compiler, "-O2", "-shared", "-fPIC", "-pthread", source, "-o", library, "-lm"], check=True
    )
    return library


@cache
def _lanes():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return ctypes.CDLL(build_library("amd_lanes"), ctypes.RTLD_GLOBAL), llvm.create_lljit_compiler()


def _bytes(type):
    count, scalar = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", type).groups()
    return int(count or 1) * int(scalar[1:]) // 8


def _body(name, result, types):
    if name in PLAIN:
        return PLAIN[name]
    if name == "ballot":
        cast = f"{'bitcast' if result == 'i64' else 'trunc'} i64 %m to {result}"
        return f"%x = zext i1 %0 to i32\n%m = call i64 @emulated_ballot(i32 %x)\n%r = {cast}"
    if name.startswith("raw.ptr.buffer"):
        stores = int(name.endswith("store"))
        type = types[0] if stores else result
        return "\n".join([
            f"%d = alloca {type}, align 16", *[f"store {type} %0, ptr %d"] * stores,
            f"%p = extractvalue {RESOURCE} %{stores}, 0", f"%n = extractvalue {RESOURCE} %{stores}, 1",
            f"%o = add i32 %{stores + 1}, %{stores + 2}",
            f"call void @emulated_buffer(ptr %p, i64 %n, i32 %o, ptr %d, i32 {_bytes(type)}, i32 {stores})",
            f"%r = load {type}, ptr %d",
        ])  # fmt: skip
    a, b, c = [i for i, type in enumerate(types) if type != "i1"][:3]
    if name.startswith("mfma.scale"):  # Its formats are numbered 0, 1 and 4.
        setup = (
            f"%f = call i32 @llvm.umin(i32 %3, i32 2)\n%t = add i32 %f, {TYPES.index('ocp fp8')}"
        )
        numbers, scales = "i32 0, i32 %t, i32 128", ("%6", "%8")
    else:
        kind, depth, inputs = re.fullmatch(
            r"(mfma|wmma)\.[fi]32\.16x16x(\d+)\.?([a-z]+\d+).*", name
        ).groups()
        family = 0 if kind == "mfma" else 1 if types[a].startswith(("<16", "<4")) else 2
        inputs = (
            f"ocp {inputs}" if family and inputs in ("fp8", "bf8") else inputs.replace("iu8", "i8")
        )
        setup, numbers, scales = "", f"i32 {family}, i32 {TYPES.index(inputs)}, i32 {depth}", (0, 0)
    return "\n".join([
        setup, "%a = alloca [72 x i8], align 32", "%b = getelementptr i8, ptr %a, i32 32",
        f"%c = alloca {result}",
        "%sa = getelementptr i8, ptr %a, i32 64", "%sb = getelementptr i8, ptr %a, i32 68",
        f"store i32 {scales[0]}, ptr %sa", f"store i32 {scales[1]}, ptr %sb",
        f"store {types[a]} %{a}, ptr %a", f"store {types[b]} %{b}, ptr %b", f"store {result} %{c}, ptr %c",
        f"call void @emulated_product({numbers}, ptr %a, ptr %c)", f"%r = load {result}, ptr %c",
    ])  # fmt: skip


def retarget_to_host(text):
    """Return the module for the host, with `void entry(void **parameters)` to start one thread."""
    text = re.sub(r" addrspace\([13]\)", "", text.replace("ptr addrspace(8)", RESOURCE))
    text = re.sub(r"(?m)^(fence .*|attributes .*|!.*)$", "", text).replace("noalias ", "")
    text = re.sub(r", !alias\.scope.*", "", text)
    # Shared memory starts as NaN, so that a read of what nothing wrote shows.
    text = re.sub(
        r"\[(\d+) x i8\] poison", lambda m: f'[{m[1]} x i8] c"' + r"\FF" * int(m[1]) + '"', text
    )
    definitions = {}

    def emulated(call):
        result, name, operands = call.groups()
        types = [x.rpartition(" ")[0] for x in re.split(r", (?!i64\})", operands) if x]
        key = name, result, *types
        symbol = definitions.setdefault(key, f"@intrinsic{len(definitions)}")
        return f"call {result} {symbol}({operands})"

    text = re.sub(r"call (.+?) @llvm\.amdgcn\.([\w.]+)\((.*)\)", emulated, text)
    for (name, result, *types), symbol in definitions.items():
        parameters = ", ".join(f"{type} %{i}" for i, type in enumerate(types))
        returned = "void" if result == "void" else f"{result} %r"
        text += f"\ndefine internal {result} {symbol}({parameters}) noinline {{"
        text += f"\nentry:\n{_body(name, result, types)}\nret {returned}\n}}"
    head = re.search(r'define amdgpu_kernel void @"[^"]*"\((.*)\) #0', text)
    types = [parameter.split()[0] for parameter in head[1].split(",") if parameter]
    loads = (
        f"%at{i} = getelementptr ptr, ptr %all, i32 {i}\n%in{i} = load ptr, ptr %at{i}\n"
        f"%argument{i} = load {type}, ptr %in{i}"
        for i, type in enumerate(types)
    )
    entry = "\n".join(
        ["define void @entry(ptr %all) {", *loads, f"call void @kernel({head[1]})", "ret void", "}"]
    )
    return "\n".join(
        [
            text.replace(head[0], f"define internal void @kernel({head[1]})"),
            entry,
            HELPERS,
        ]
    )


_numbers = itertools.count()


class Emulated:
    def __init__(self, kernel):
        self.lanes, (self.library, jit) = kernel._target.warp_size, _lanes()
        host = llvm.Target.from_triple(llvm.get_process_triple())
        features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        machine = host.create_target_machine(*features, opt=1, reloc="pic", codemodel="small")
        module = llvm.parse_assembly(retarget_to_host(kernel._llvm))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module))
        self.code = (
            builder.add_current_process().export_symbol("entry").link(jit, f"amd{next(_numbers)}")
        )

    def launch(self, parameters, blocks, threads):
        """`parameters` is the address of the array that HIP is given. Returns the faults so far."""
        pointers = map(ctypes.c_void_p, (self.code["entry"], parameters))
        self.library.launch(*pointers, blocks, threads, self.lanes)
        return ctypes.c_int.in_dll(self.library, "faults").value
