"""Our linker's code objects, as LLVM's own tools see them, and beside what ld.lld makes."""

import re
import shutil
import struct
import subprocess

import llvmlite.binding as llvm
import pytest
from programs import ROOT

import mixr
from mixr.backends.llvm.code_object import link

MACHINES = {"gfx90a": 0x53F, "gfx942": 0x54C, "gfx1100": 0x41}
WITH_A_TABLE = """
@table = internal addrspace(4) constant [4 x i32] [i32 11, i32 22, i32 33, i32 47]
define amdgpu_kernel void @k(ptr addrspace(1) %out, i32 %i) {
  %at = getelementptr i32, ptr addrspace(4) @table, i32 %i
  %x = load i32, ptr addrspace(4) %at
  store i32 %x, ptr addrspace(1) %out
  ret void
}
"""


def tool(name, *arguments):
    """LLVM 19 or later, as Debian names its programs."""
    found = next(filter(None, (shutil.which(f"{name}-{n}") for n in range(25, 18, -1))), None)
    done = subprocess.run(
        [found or pytest.skip(f"needs {name}-19"), *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def unlinked(text, chip):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(
        chip, opt=3, reloc="pic"
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_object(module)


def sections(path):
    """Each one's address and contents."""
    rows = re.findall(r"\] (\.\S+) +\w+ +(\w+) (\w+) (\w+)", tool("llvm-readelf", "-S", "-W", path))
    numbers = {name: [int(x, 16) for x in row] for name, *row in rows}
    return {
        name: (at, path.read_bytes()[start : start + size])
        for name, (at, start, size) in numbers.items()
    }


@pytest.mark.quick(2)
@pytest.mark.parametrize("chip", MACHINES)
@pytest.mark.parametrize("example", ["attention", "resize"])
def test_a_kernel_is_a_loadable_shared_object(example, chip, tmp_path):
    (kernel,) = mixr.compile(ROOT / "examples" / f"{example}.mlir", chip).kernels
    (path := tmp_path / "k.so").write_bytes(kernel.binary)

    report = tool(
        "llvm-readelf", "-h", "-l", "-d", "-r", "-s", "--notes", "--hash-symbols", "-W", path
    )
    for fact in (
        "DYN (Shared object file)",
        "AMDGPU - HSA",
        "no relocations",
        f"amdgcn-amd-amdhsa--{chip}",
    ):
        assert fact in report
    assert re.search(rf"ABI Version: +3\n(?s:.*)Flags: +0x{MACHINES[chip]:X}\b", report)
    assert re.findall(r"LOAD .* (R[ WE]+) 0x1000", report) == ["R  ", "R E", "RW "]
    # In .dynsym, in .symtab, and by way of the hash table.
    entries = re.findall(rf"(\w{{16}}) +\d+ FUNC +GLOBAL .* {kernel.name}\n", report)
    descriptors = re.findall(rf"(\w{{16}}) +64 OBJECT +GLOBAL .* {kernel.name}\.kd\n", report)
    assert (len(entries), len(set(entries)), len(descriptors), len(set(descriptors))) == (
        3,
        1,
        3,
        1,
    )
    entry, descriptor = int(entries[0], 16), int(descriptors[0], 16)
    assert (entry % 256, descriptor % 64) == (0, 0)
    assert descriptor + struct.unpack_from("<q", kernel.binary, descriptor + 16)[0] == entry

    def instructions(listing):
        return re.findall(
            r"(?m)^\t([vs]_\w+|ds_\w+|global_\w+|buffer_\w+)", listing.split("s_endpgm")[0]
        )

    listing = tool("llvm-objdump", "-d", f"--mcpu={chip}", path)
    assert ".long" not in listing and len(instructions(listing)) == len(
        instructions(kernel.assembly)
    )
    assert ".amdhsa_kernel" in tool(
        "llvm-objdump", "-D", f"--disassemble-symbols={kernel.name}.kd", path
    )


@pytest.mark.parametrize("chip", MACHINES)
def test_the_same_code_as_lld_makes(chip, tmp_path):
    (kernel,) = mixr.compile(ROOT / "examples" / "attention.mlir", chip).kernels
    (tmp_path / "k.o").write_bytes(image := unlinked(kernel._llvm, chip))
    (tmp_path / "ours.so").write_bytes(link(image))
    tool("ld.lld", "-shared", "--no-undefined", tmp_path / "k.o", "-o", tmp_path / "lld.so")

    ours, theirs = (sections(tmp_path / name) for name in ("ours.so", "lld.so"))

    assert [ours[name][1] for name in (".text", ".note")] == [
        theirs[name][1] for name in (".text", ".note")
    ]
    for each in ours, theirs:  # The descriptors differ only in the way to the code.
        (at, descriptor), code = each[".rodata"], each[".text"][0]
        assert (
            descriptor
            == theirs[".rodata"][1][:16] + struct.pack("<q", code - at) + theirs[".rodata"][1][24:]
        )


def test_a_constant_table_is_reached(tmp_path):
    (path := tmp_path / "k.so").write_bytes(link(unlinked(WITH_A_TABLE, "gfx90a")))
    listing = tool("llvm-objdump", "-d", "--mcpu=gfx90a", path)
    found = re.search(r"s_add_u32 .* // (\w+): \w+ (\w+)\n.*s_addc_u32 .*: \w+ (\w+)", listing)
    after_getpc, low, high = (int(x, 16) for x in found.groups())
    at = (after_getpc + (high << 32 | low)) % 2**64
    assert struct.unpack_from("<4i", path.read_bytes(), at) == (11, 22, 33, 47)


def test_an_undefined_symbol_is_refused():
    text = "declare void @gone()\ndefine amdgpu_kernel void @k() {\ncall void @gone()\nret void\n}"
    with pytest.raises(RuntimeError, match="gone is undefined"):
        link(unlinked(text, "gfx90a"))
