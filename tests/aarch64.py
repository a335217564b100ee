"""Run a program's AArch64 objects under qemu-user, on any host.

The kernels are linked into a static executable with no C library. It reads an image of all memory
from standard input, runs the launches that the image lists, and writes the image back.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from mixr.runtime.binding import FIRST_TENSOR_BASE, WORKSPACE_BASE
from mixr.runtime.device import POISON, Device
from mixr.runtime.plan import FIRST_PARAMETER

TOOLS = "qemu-aarch64", "llvm-mc-19", "ld.lld-19"
MISSING_TOOLS = [name for name in TOOLS if not shutil.which(name)]
MODELS = {"neon": "cortex-a53", "neondot": "cortex-a76"}
"""The first has only ARMv8.0, so it traps on an instruction that `neon` must not use."""
BASE, CAPACITY = 0x1000_0000, 1 << 28

# The image starts with the addresses of its scratch memory and its steps. A step is a kernel's number, its
# words and its tasks, and a negative number ends them.
START = """
    .globl _start, memset, memcpy
_start:
    ldr x19, ={base}
    mov x20, x19
1:  mov x0, #0; mov x1, x20; mov x2, #0x100000; mov x8, #63; svc #0  // read
    add x20, x20, x0
    cbnz x0, 1b
    ldp x21, x22, [x19]
2:  ldp x9, x0, [x22], #16
    tbnz x9, #63, 3f
    ldr x3, [x22], #8
    ldr x10, =kernels
    ldr x10, [x10, x9, lsl #3]
    mov x1, x21; mov x2, #0
    blr x10
    b 2b
3:  mov x0, #1; mov x1, x19; sub x2, x20, x19; mov x8, #64; svc #0  // write
    add x19, x19, x0
    cmp x19, x20
    b.lo 3b
    mov x0, #0; mov x8, #93; svc #0  // exit
memset:
    cbz x2, 4f
    sub x2, x2, #1; strb w1, [x0, x2]
    b memset
memcpy:
    cbz x2, 4f
    sub x2, x2, #1; ldrb w9, [x1, x2]; strb w9, [x0, x2]
    b memcpy
4:  ret
    .balign 8
kernels:
    .quad {kernels}
    .section .image, "aw", @nobits
    .skip {capacity}
"""


class EmulatedDevice(Device):
    name = "qemu-aarch64"

    def __init__(self, binder, kernels, resources):
        self.model, self.folder = MODELS[kernels[0]._target.name], tempfile.TemporaryDirectory()
        folder, distinct = Path(self.folder.name), {kernel.name: kernel for kernel in kernels}
        listed = ", ".join(f'"{kernel.name}"' for kernel in kernels)
        source = START.format(base=BASE, capacity=CAPACITY, kernels=listed).replace("; ", "\n")
        assemble = "llvm-mc-19", "-triple=aarch64-linux-gnu", "-filetype=obj", "-o", "start.o"
        subprocess.run(assemble, input=source.encode(), cwd=folder, check=True)
        for number, kernel in enumerate(distinct.values()):
            (folder / f"{number}.o").write_bytes(kernel.binary)
        link = "ld.lld-19", "-static", f"--section-start=.image={BASE:#x}", "-o", "program"
        subprocess.run([*link, *sorted(folder.glob("*.o"))], cwd=folder, check=True)
        super().__init__(binder)

    def run(self, inputs, outputs):
        self._copy_overwritten(inputs, outputs)
        binder, binding, image = self.binder, self.binding, bytearray(4096)

        def place(array):
            image.extend(bytes(-len(image) % 64))
            address = BASE + len(image)
            image.extend(np.ascontiguousarray(array).tobytes())
            return address

        def reserve(size):
            return place(np.full(size, POISON, np.uint8))

        constants = [*map(place, binder.plan.constants)]
        packed = [reserve(packing.bytes) for packing in binder.packings]
        steps, scratch_bytes = [], binding.scratch_bytes
        for packing, address in zip(binder.packings, packed):
            for number, launch in packing.launches.items():
                words = packing.list_words(launch, constants, address)[FIRST_PARAMETER:]
                steps += number, place(np.array(words, np.int64)), launch.blocks
                scratch_bytes = max(scratch_bytes, launch.scratch_bytes)
        tensors, bases = [*map(place, (*inputs, *outputs))], binder.list_bases(constants, packed)
        bases[FIRST_TENSOR_BASE : FIRST_TENSOR_BASE + len(tensors)] = tensors
        bases[WORKSPACE_BASE] = reserve(binding.memory_bytes)
        first_word = place(words := binding.resolve(bases))
        for number, start in zip(binding.launches, binding.starts):
            steps += number, first_word + 8 * (start + FIRST_PARAMETER), words[start]
        header = reserve(scratch_bytes), place(np.array([*steps, -1, 0], np.int64))
        image[:16] = np.array(header, np.int64).tobytes()
        assert len(image) <= CAPACITY

        command = "qemu-aarch64", "-cpu", self.model, Path(self.folder.name) / "program"
        done = subprocess.run(command, input=image, capture_output=True, cwd=self.folder.name)
        assert done.returncode == 0, done.stderr.decode()
        for output, address in zip(outputs, tensors[len(inputs) :]):
            output[:] = np.frombuffer(done.stdout, output.dtype, output.size, address - BASE)
