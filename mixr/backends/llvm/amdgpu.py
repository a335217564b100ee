"""Print a simt function as LLVM IR for AMD GPUs."""

from collections.abc import Callable

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra.sizes import is_symbolic
from mixr.backends.llvm.gpu_printer import GpuPrinter
from mixr.backends.llvm.printer import Parts, emit_distinct
from mixr.dialects import simt
from mixr.dialects.syntax import dtype_of, get_attr, length_of
from mixr.dtypes import DType, bf16, i8
from mixr.targets import Gpu
from mixr.targets.instructions import MmaInstruction

CODE_OBJECT_VERSION = 500
"""Loaders before ROCm 6.3 refuse LLVM's default, which is version 6."""
RESOURCE_FLAGS = {64: 0x00020000, 32: 0x31004000}
"""The last word of a raw buffer's description: for CDNA, which has 64 lanes, and for RDNA."""
ONLY_ARITHMETIC_CROSSES = 0b110
OUT_OF_RANGE = 1 << 31
"""A buffer instruction at this offset loads zeros and stores nothing, if its buffer is smaller."""


def emit_llvm(kernel: FuncOp, target: Gpu) -> str:
    printer, parameters = AmdgpuPrinter(kernel, target), []
    # LLVM sinks a load of invariant memory to its use, which would undo a pipeline's prefetch.
    prefetches = bool(get_attr(kernel, simt.SCRATCH_BYTES))
    for i, argument in enumerate(kernel.args):
        printer.parts[argument] = [f"%argument{i}"]
        if argument.type == simt.SIZE_TYPE:
            parameters.append(f"i64 %argument{i}")
        else:
            parameters.append(f"ptr addrspace(1) {'' if prefetches else 'noalias '}%argument{i}")
    printer.emit_block(kernel.body.block)
    threads, size = get_attr(kernel, simt.THREADS), get_attr(kernel, simt.SCRATCH_BYTES)
    lds = f"@scratch = internal addrspace(3) global [{size} x i8] poison, align 128"
    return "\n".join([
        *([lds] if size else []),
        f'define amdgpu_kernel void @"{kernel.sym_name.data}"({", ".join(parameters)}) #0 {{',
        *printer.lines, "ret void", "}",
        f'attributes #0 = {{ convergent nounwind "amdgpu-flat-work-group-size"="{threads},{threads}" }}',
        "!llvm.module.flags = !{!0}",
        f'!0 = !{{i32 1, !"amdhsa_code_object_version", i32 {CODE_OBJECT_VERSION}}}',
    ])  # fmt: skip


class AmdgpuPrinter(GpuPrinter):
    def call_intrinsic(self, type: str, name: str, *operands: str) -> str:
        text = f"call {type} @llvm.amdgcn.{name}({', '.join(operands)})"
        if type == "void":
            self.lines.append(text)
            return ""
        return self.emit(text)

    def make_vector(self, items: Parts) -> str:
        """Join typed scalars into one typed value."""
        if len(items) == 1:
            return items[0]
        type, whole = f"<{len(items)} x {items[0].split()[0]}>", "poison"
        for i, item in enumerate(items):
            whole = self.emit(f"insertelement {type} {whole}, {item}, i32 {i}")
        return f"{type} {whole}"

    def split_vector(self, type: str, value: str, count: int) -> Parts:
        if count == 1:
            return [value]
        return [self.emit(f"extractelement {type} {value}, i32 {i}") for i in range(count)]

    def math_exp2(self, op: Operation) -> Parts:
        return emit_distinct(
            self.typed(op.operands[0]), lambda x: self.call_intrinsic("float", "exp2", x)
        )

    # ---- Threads

    def simt_thread_id(self, op: Operation) -> Parts:
        return [self.call_intrinsic("i32", "workitem.id.x")]

    def simt_block_id(self, op: Operation) -> Parts:
        return [self.call_intrinsic("i32", "workgroup.id.x")]

    def emit_shuffle_xor(self, word: str, lane_mask: int) -> str:
        lane = self.emit(
            f"and i32 {self.call_intrinsic('i32', 'workitem.id.x')}, {self.gpu.warp_size - 1}"
        )
        address = self.emit(f"shl i32 {self.emit(f'xor i32 {lane}, {lane_mask}')}, 2")
        return self.call_intrinsic("i32", "ds.bpermute", f"i32 {address}", word)

    def simt_read_first_lane(self, op: simt.ReadFirstLaneOp) -> Parts:
        return [self.call_intrinsic("i32", "readfirstlane", self.typed_scalar(op.value))]

    def simt_vote_any(self, op: simt.VoteAnyOp) -> Parts:
        mask = f"i{self.gpu.warp_size}"
        return [
            self.emit(
                f"icmp ne {mask} {self.call_intrinsic(mask, 'ballot', self.typed_scalar(op.value))}, 0"
            )
        ]

    def _synchronize(self, scope: str, barrier: str) -> None:
        self.lines.append(f'fence syncscope("{scope}") release')
        self.call_intrinsic("void", barrier)
        self.lines.append(f'fence syncscope("{scope}") acquire')

    def simt_barrier(self, op: simt.BarrierOp) -> None:
        # These chips have only the whole block's barrier.
        assert not op.arrive and op.threads == get_attr(self.kernel, simt.THREADS)
        self._synchronize("workgroup", "s.barrier")

    def simt_sync_warp(self, op: Operation) -> None:
        self._synchronize("wavefront", "wave.barrier")

    # ---- Memory

    @staticmethod
    def _choose_access_type(size: int) -> tuple[str, int]:
        """Return the type in which so many bytes move, and its number of words."""
        return (f"<{size // 4} x i32>", size // 4) if size > 4 else (f"i{8 * size}", 1)

    def _make_buffer_operands(
        self, buffer: SSAValue, indices: tuple[str, str], mask: str
    ) -> Parts | None:
        """Return the operands of a buffer instruction, which masks a lane without a branch."""
        size = dtype_of(buffer.type).bytes
        if is_symbolic(total := length_of(buffer.type) * size):
            total = OUT_OF_RANGE - 1  # The launch requires that it is no larger.
        if simt.is_scratch(buffer) or total >= OUT_OF_RANGE:
            return None
        base, flags = (
            f"ptr addrspace(1) {self.parts[buffer][0]}",
            RESOURCE_FLAGS[self.gpu.warp_size],
        )
        described = base, "i16 0", f"i64 {total}", f"i32 {flags}"
        resource = self.call_intrinsic("ptr addrspace(8)", "make.buffer.rsrc", *described)
        index, more = (x[4:] if x[:3] == "i32" else self.emit(f"trunc {x} to i32") for x in indices)
        offset = self.emit(f"mul i32 {self.emit(f'add i32 {index}, {more}')}, {size}")
        chosen = self.emit(f"select {mask}, i32 {offset}, i32 {-OUT_OF_RANGE}")
        return [f"ptr addrspace(8) {resource}", f"i32 {chosen}", "i32 0", "i32 0"]

    def _emit_if(self, mask: str | None, access: Callable[[], str | None], type: str = "") -> str:
        """Emit an access under a branch. With a `type`, its result is zero where the mask is false."""
        if mask is None:
            return access() or ""
        before, then, after = self.label, self.new_name("then"), self.new_name("after")
        self.lines.append(f"br {mask}, label %{then}, label %{after}")
        self.start_block(then)
        value = access()
        self.lines.append(f"br label %{after}")
        self.start_block(after)
        if not type:
            return ""
        return self.emit(f"phi {type} [{value}, %{then}], [zeroinitializer, %{before}]")

    def _load(
        self, buffer: SSAValue, indices: tuple[str, str], mask: str | None, run: int
    ) -> Parts:
        dtype = dtype_of(buffer.type)
        type, words = self._choose_access_type(size := run * dtype.bytes)
        if mask and (operands := self._make_buffer_operands(buffer, indices, mask)):
            loaded = self.call_intrinsic(type, "raw.ptr.buffer.load", *operands)
        else:
            text = f"load {type}, {self.pointer(buffer, *indices)}, align {size}"
            loaded = self._emit_if(mask, lambda: self.emit(text), type)
        return (
            [loaded]
            if size == 1
            else self.unpack(dtype, self.split_vector(type, loaded, words), run)
        )

    def simt_load(self, op: simt.LoadOp) -> Parts:
        run = op.run_length
        return [part for each in self.list_runs(op) for part in self._load(op.buffer, *each, run)]

    def simt_store(self, op: simt.StoreOp) -> None:
        dtype, run = dtype_of(op.value.type), op.run_length
        for r, (indices, mask) in enumerate(self.list_runs(op)):
            parts, size = self.parts[op.value][r * run : (r + 1) * run], run * dtype.bytes
            value = f"i8 {parts[0]}" if size == 1 else self.make_vector(self.pack(dtype, parts))
            if mask and (operands := self._make_buffer_operands(op.buffer, indices, mask)):
                self.call_intrinsic("void", "raw.ptr.buffer.store", value, *operands)
            else:
                text = f"store {value}, {self.pointer(op.buffer, *indices)}, align {size}"
                self._emit_if(mask, lambda text=text: self.lines.append(text))

    # ---- Matrix cores

    def _cast_operand(self, dtype: DType, words: Parts, wmma: bool) -> str:
        """Cast an operand to the type that the intrinsic declares for it."""
        count, scalar = 4 * len(words) // dtype.bytes, self.scalar_type(dtype)
        if dtype.bytes == 1:
            type = "i64" if len(words) == 2 and not wmma else self._choose_access_type(count)[0]
        else:
            scalar = "i16" if dtype is bf16 and (wmma or count <= 4) else scalar
            type = f"<{count} x {scalar}>" if count > 1 else scalar
        return f"{type} {self.emit(f'bitcast {self.make_vector(words)} to {type}')}"

    def simt_mma(self, op: simt.MmaOp) -> Parts:
        # Left alone, the scheduler reads fragments so far ahead that it spills.
        self.call_intrinsic("void", "sched.barrier", f"i32 {ONLY_ARITHMETIC_CROSSES}")
        return super().simt_mma(op)

    def emit_mma(self, instruction: MmaInstruction, a: Parts, b: Parts, c: Parts) -> Parts:
        wmma, scalar = (
            instruction.name.startswith("wmma"),
            self.scalar_type(instruction.accumulator),
        )
        left, right = (self._cast_operand(instruction.inputs, words, wmma) for words in (a, b))
        total, type = self.make_vector([f"{scalar} {x}" for x in c]), f"<{len(c)} x {scalar}>"
        if not wmma:  # No broadcasts between blocks or lanes.
            operands = left, right, total, "i32 0", "i32 0", "i32 0"
        elif instruction.inputs is i8:  # Both are signed, and the sum wraps.
            operands = "i1 true", left, "i1 true", right, total, "i1 false"
        else:
            operands = left, right, total
        return self.split_vector(
            type, self.call_intrinsic(type, instruction.name, *operands), len(c)
        )
