"""Print a simt function as LLVM IR for AMD GPUs."""

import itertools
from collections.abc import Callable, Sequence

from xdsl.dialects import arith
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from mixr.algebra.sizes import is_symbolic
from mixr.backends.llvm.gpu_printer import GpuPrinter
from mixr.backends.llvm.printer import Parts, emit_distinct
from mixr.backends.llvm.uniformity import IndexFacts
from mixr.dialects import fast_ir, simt
from mixr.dialects.syntax import dtype_of, get_attr, length_of
from mixr.dtypes import DType, bf16, f32, i8, i32, i64
from mixr.targets import Gpu
from mixr.targets.instructions import MmaInstruction

CODE_OBJECT_VERSION = 500
"""Loaders before ROCm 6.3 refuse LLVM's default, which is version 6."""
RESOURCE_FLAGS = {64: 0x00020000, 32: 0x31004000}
"""The last word of a raw buffer's description: for CDNA, which has 64 lanes, and for RDNA."""
ONLY_ARITHMETIC_CROSSES = 0b110
MATRIX, GLOBAL_READ, LDS_READ, LDS_WRITE = 0x8, 0x20, 0x100, 0x200
"""The scheduler's barriers name kinds of instruction by these bits."""
SIMDS = 4
"""A multiprocessor divides its waves and its registers among so many SIMDs."""
FORMATS = {"fp8": 0, "bf8": 1, "fp4": 4}
"""An f8f6f4 instruction names the types of its operands by these codes."""
ONLY_LDS = ', !mmra !{!"amdgpu-synchronize-as", !"local"}'
DIRECT_SCOPES = (
    '!1 = !{!"lds"}',
    '!2 = !{!"direct", !1}',
    '!3 = !{!"other", !1}',
    "!4 = !{!2}",
    "!5 = !{!3}",
)
"""LLVM would wait for all direct loads before each access to LDS. These scopes tell it that the two
never meet, and the kernel's own waits and barriers order them."""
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
    limits = f'"amdgpu-flat-work-group-size"="{threads},{threads}"'
    if (waves := get_attr(kernel, simt.MIN_BLOCKS, 0) * threads // target.warp_size // SIMDS) > 1:
        limits += f' "amdgpu-waves-per-eu"="{waves}"'
    if printer.has_plain_max and not target.has_nan_max:
        # In IEEE mode each operand would first be made quiet, by a further instruction.
        limits += ' "amdgpu-ieee"="false"'
    return "\n".join([
        *([lds] if size else []),
        f'define amdgpu_kernel void @"{kernel.sym_name.data}"({", ".join(parameters)}) #0 {{',
        *printer.lines, "ret void", "}",
        f"attributes #0 = {{ convergent nounwind {limits} }}",
        "!llvm.module.flags = !{!0}",
        f'!0 = !{{i32 1, !"amdhsa_code_object_version", i32 {CODE_OBJECT_VERSION}}}',
        *(DIRECT_SCOPES if printer.loads_directly else ()),
    ])  # fmt: skip


def _interleave(kinds: Sequence[int]) -> list[int]:
    """Return these kinds of instruction with the accesses spread among the products.

    Each read of LDS goes alone. A refill of a stage stays together, so that its loads have as long
    as can be. The last quarter of the products covers the time that the last reads take.
    """
    bursts: list[list[int]] = []
    for kind in kinds:
        if kind != MATRIX:
            if kind == LDS_READ or not bursts or bursts[-1] == [LDS_READ]:
                bursts.append([])
            bursts[-1].append(kind)
    products, order = kinds.count(MATRIX), list[int]()
    for i, burst in enumerate(bursts):
        order += [MATRIX] * (products * 3 // 4 * i // len(bursts) - order.count(MATRIX)) + burst
    return order + [MATRIX] * (products - order.count(MATRIX))


class AmdgpuPrinter(GpuPrinter):
    def __init__(self, kernel: FuncOp, target: Gpu):
        super().__init__(kernel, target)
        kinds = {type(op) for op in fast_ir.list_nested_ops(kernel.body.block)}
        self.loads_directly = simt.DirectLoadOp in kinds
        self.has_plain_max = arith.MaxnumfOp in kinds
        self._is_pinned = simt.SchedBarrierOp in kinds
        self._lds_scopes = ", !alias.scope !5, !noalias !4" if self.loads_directly else ""
        self._facts = IndexFacts()
        self._loop_depth = 0
        self._unscheduled: list[int] = []
        """This has the kind of each access and product since the last barrier for the scheduler."""
        for i in range(len(kernel.args)):
            self._facts.note_uniform(f"%argument{i}")

    def call_intrinsic(self, type: str, name: str, *operands: str, metadata: str = "") -> str:
        text = f"call {type} @llvm.amdgcn.{name}({', '.join(operands)}){metadata}"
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

    def arith_mulf(self, op: arith.MulfOp) -> Parts:
        """Scale an accumulator two elements at a time, since those lie in pairs of registers.

        Other packed arithmetic would need moves, and cannot overlap with a matrix instruction.
        """
        lhs, rhs = self.typed(op.lhs), self.typed(op.rhs)
        is_scaled_accumulator = isinstance(op.lhs, BlockArgument) and rhs[::2] == rhs[1::2]
        if not (self._is_pinned and is_scaled_accumulator) or dtype_of(op.lhs.type) is not f32:
            return self.emit_arithmetic(op)
        parts: Parts = []
        for i in range(0, len(lhs), 2):
            x, y = self.make_vector(lhs[i : i + 2]), self.make_vector(rhs[i : i + 2]).split()[-1]
            parts += self.split_vector("<2 x float>", self.emit(f"fmul {x}, {y}"), 2)
        return parts

    # ---- What the lanes of a wave share

    def emit_arithmetic(self, op: Operation) -> Parts:
        results = super().emit_arithmetic(op)
        dtype = dtype_of(op.results[0].type)
        if self._is_pinned and not dtype.is_float:
            # A narrower integer may wrap, so nothing but its uniformity is derived.
            is_index = {dtype, dtype_of(op.operands[0].type)} <= {i32, i64}
            kind = op.name.partition(".")[2] if is_index else ""
            operands = (itertools.cycle(self.parts[each]) for each in op.operands)
            for result, *parts in zip(results, *operands):
                self._facts.note_op(kind, result, parts)
        return results

    def emit_loop(
        self,
        type: str,
        start: str,
        stop: str,
        step: str,
        initial: list[tuple[str, Parts]],
        body: Callable[[str, list[Parts]], list[Parts]],
    ) -> list[Parts]:
        def emit_body(counter: str, carried: list[Parts]) -> list[Parts]:
            if self._facts.is_uniform(start) and self._facts.is_uniform(step):
                self._facts.note_uniform(counter)
            self._loop_depth += 1
            final = body(counter, carried)
            self._loop_depth -= 1
            return final

        return super().emit_loop(type, start, stop, step, initial, emit_body)

    def start_block(self, label: str) -> None:
        super().start_block(label)
        self._unscheduled.clear()

    # ---- Threads

    def simt_thread_id(self, op: Operation) -> Parts:
        thread = self.call_intrinsic("i32", "workitem.id.x")
        self._facts.note_limit(thread, get_attr(self.kernel, simt.THREADS) - 1)
        return [thread]

    def simt_block_id(self, op: Operation) -> Parts:
        self._facts.note_uniform(block := self.call_intrinsic("i32", "workgroup.id.x"))
        return [block]

    def emit_shuffle_xor(self, word: str, lane_mask: int) -> str:
        lane = self.emit(
            f"and i32 {self.call_intrinsic('i32', 'workitem.id.x')}, {self.gpu.warp_size - 1}"
        )
        address = self.emit(f"shl i32 {self.emit(f'xor i32 {lane}, {lane_mask}')}, 2")
        return self.call_intrinsic("i32", "ds.bpermute", f"i32 {address}", word)

    def simt_read_first_lane(self, op: simt.ReadFirstLaneOp) -> Parts:
        first = self.call_intrinsic("i32", "readfirstlane", self.typed_scalar(op.value))
        self._facts.note_uniform(first)
        self._facts.note_limit(first, self._facts.find_limit(self.parts[op.value][0]))
        return [first]

    def simt_vote_any(self, op: simt.VoteAnyOp) -> Parts:
        mask = f"i{self.gpu.warp_size}"
        return [
            self.emit(
                f"icmp ne {mask} {self.call_intrinsic(mask, 'ballot', self.typed_scalar(op.value))}, 0"
            )
        ]

    def _synchronize(self, scope: str, barrier: str, metadata: str = "") -> None:
        self.lines.append(f'fence syncscope("{scope}") release{metadata}')
        self.call_intrinsic("void", barrier)
        self.lines.append(f'fence syncscope("{scope}") acquire{metadata}')

    def simt_barrier(self, op: simt.BarrierOp) -> None:
        # These chips have only the whole block's barrier.
        assert not op.arrive and op.threads == get_attr(self.kernel, simt.THREADS)
        if self.loads_directly:
            # A workgroup's fence would wait for the direct loads too. Its waves share one L1 cache,
            # so only their accesses to LDS must have ended.
            self._wait(lds=0)
            self._synchronize("wavefront", "s.barrier")
        else:
            self._synchronize("workgroup", "s.barrier", ONLY_LDS * op.shared_only)

    def _wait(self, loads: int = simt.MAX_PENDING_LOADS, lds: int = 15) -> None:
        """Wait until at most so many accesses are in flight. The fields are those of gfx9."""
        counts = loads >> 4 << 14 | lds << 8 | 7 << 4 | loads & 15
        self.lines.append('fence syncscope("wavefront") acq_rel')
        self.call_intrinsic("void", "s.waitcnt", f"i32 {counts}")
        self._unscheduled.clear()

    def simt_sched_barrier(self, op: simt.SchedBarrierOp) -> None:
        if op.interleave and MATRIX in self._unscheduled:
            for kind, group in itertools.groupby(_interleave(self._unscheduled)):
                operands = f"i32 {kind}", f"i32 {len([*group])}", "i32 0"
                self.call_intrinsic("void", "sched.group.barrier", *operands)
        elif GLOBAL_READ in self._unscheduled:
            # The barrier holds only within a basic block, and LLVM would sink these to a later one.
            self.lines.append('call void asm sideeffect "", "~{memory}"()')
        self.call_intrinsic("void", "sched.barrier", "i32 0")
        self._unscheduled.clear()

    def simt_sync_warp(self, op: Operation) -> None:
        self._synchronize("wavefront", "wave.barrier")

    # ---- Memory

    @staticmethod
    def _choose_access_type(size: int) -> tuple[str, int]:
        """Return the type in which so many bytes move, and its number of words."""
        return (f"<{size // 4} x i32>", size // 4) if size > 4 else (f"i{8 * size}", 1)

    def _describe_buffer(self, base: str, size: int) -> str:
        described = base, "i16 0", f"i64 {size}", f"i32 {RESOURCE_FLAGS[self.gpu.warp_size]}"
        resource = self.call_intrinsic("ptr addrspace(8)", "make.buffer.rsrc", *described)
        return f"ptr addrspace(8) {resource}"

    def _mask_offset(self, offset: str, mask: str | None) -> str:
        if mask:
            offset = self.emit(f"select {mask}, i32 {offset}, i32 {-OUT_OF_RANGE}")
        return f"i32 {offset}"

    def _narrow(self, index: str) -> str:
        return index[4:] if index[:3] == "i32" else self.emit(f"trunc {index} to i32")

    def _make_buffer_operands(
        self, buffer: SSAValue, indices: tuple[str, str], mask: str | None
    ) -> Parts | None:
        """Return a buffer instruction's descriptor and offsets. It masks a lane without a branch."""
        size = dtype_of(buffer.type).bytes
        if is_symbolic(total := length_of(buffer.type) * size):
            total = OUT_OF_RANGE - 1  # The launch requires that it is no larger.
        if simt.is_scratch(buffer) or total >= OUT_OF_RANGE:
            return None
        resource = self._describe_buffer(self.pointer(buffer), total)
        index, more = map(self._narrow, indices)
        offset = self.emit(f"mul i32 {self.emit(f'add i32 {index}, {more}')}, {size}")
        return [resource, self._mask_offset(offset, mask), "i32 0"]

    def _make_moving_operands(
        self, op: simt.LoadOp | simt.DirectLoadOp, indices: tuple[str, str], mask: str | None
    ) -> Parts | None:
        """Return a descriptor whose base has all that the lanes share of an index, and the offsets.

        A loop then moves the base in scalar registers, and computes nothing for each lane.
        """
        (type, index), size = indices[0].split(), dtype_of(op.buffer.type).bytes
        first, terms = min(op.offsets), self._facts.split(index)
        more = (int(indices[1].split()[1]) - first) * size
        if not terms or not terms.divergent or terms.limit * size + more + 16 >= OUT_OF_RANGE:
            return None

        def add_up(addends: Parts) -> str:
            total = "0"
            for addend in addends:
                total = self.emit(f"add {type} {total}, {addend}")
            return f"{type} {total}"

        base = self.pointer(op.buffer, add_up(terms.uniform), f"i64 {first}")
        # Chips differ in how they check a scalar offset, so only a load with no mask has one.
        scalar = 0 if mask else more
        own = self.emit(f"mul nuw i32 {self._narrow(add_up(terms.divergent))}, {size}")
        offset = self._mask_offset(self.emit(f"add nuw i32 {own}, {more - scalar}"), mask)
        return [self._describe_buffer(base, OUT_OF_RANGE - 1), offset, f"i32 {scalar}"]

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

    def _load(self, op: simt.LoadOp, indices: tuple[str, str], mask: str | None) -> Parts:
        buffer, run, dtype = op.buffer, op.run_length, dtype_of(op.buffer.type)
        type, words = self._choose_access_type(size := run * dtype.bytes)
        is_shared = simt.is_scratch(buffer)
        is_uniform = not mask and self._facts.is_uniform(indices[0].split()[1])
        operands = None
        if self._is_pinned and self._loop_depth and not is_shared and not is_uniform:
            operands = self._make_moving_operands(op, indices, mask)
            operands = operands or self._make_buffer_operands(buffer, indices, mask)
        elif mask:
            operands = self._make_buffer_operands(buffer, indices, mask)
        if operands:
            loaded = self.call_intrinsic(type, "raw.ptr.buffer.load", *operands, "i32 0")
        else:
            text = f"load {type}, {self.pointer(buffer, *indices)}, align {size}"
            loaded = self._emit_if(
                mask, lambda: self.emit(text + self._lds_scopes * is_shared), type
            )
        self._unscheduled.append(LDS_READ if is_shared else GLOBAL_READ)
        parts = [loaded]
        if size > 1:
            parts = self.unpack(dtype, self.split_vector(type, loaded, words), run)
        for part in parts if is_uniform else ():
            self._facts.note_uniform(part)
        return parts

    def simt_load(self, op: simt.LoadOp) -> Parts:
        return [part for each in self.list_runs(op) for part in self._load(op, *each)]

    def simt_direct_load(self, op: simt.DirectLoadOp) -> None:
        places = zip(itertools.cycle(self.typed(op.tile_index)), op.tile_offsets)
        for (indices, mask), (place, more) in zip(self.list_runs(op), places):
            source = self._make_moving_operands(op, indices, mask)
            source = source or self._make_buffer_operands(op.buffer, indices, mask)
            assert source
            tile = self.pointer(op.tile, place, f"i32 {more}")
            operands = source[0], tile, "i32 16", *source[1:], "i32 0", "i32 0"
            scopes = ", !alias.scope !4"
            self.call_intrinsic("void", "raw.ptr.buffer.load.lds", *operands, metadata=scopes)
            self._unscheduled.append(GLOBAL_READ)

    def simt_direct_load_wait(self, op: simt.DirectLoadWaitOp) -> None:
        """Other loads share the counter, and all finish in order, so this never waits too little."""
        self._wait(loads=op.pending)

    def simt_load_transposed(self, op: simt.LoadTransposedOp) -> Parts:
        type, parts = f"<{simt.TRANSPOSED_RUN} x i16>", []
        for index, more in zip(itertools.cycle(self.typed(op.index)), op.offsets):
            address = self.pointer(op.tile, index, f"i32 {more}")
            read = self.call_intrinsic(type, "ds.read.tr16.b64", address, metadata=self._lds_scopes)
            words = self.split_vector(
                "<2 x i32>", self.emit(f"bitcast {type} {read} to <2 x i32>"), 2
            )
            parts += self.unpack(dtype_of(op.tile.type), words, simt.TRANSPOSED_RUN)
            self._unscheduled.append(LDS_READ)
        return parts

    def simt_store(self, op: simt.StoreOp) -> None:
        dtype, run = dtype_of(op.value.type), op.run_length
        for r, (indices, mask) in enumerate(self.list_runs(op)):
            parts, size = self.parts[op.value][r * run : (r + 1) * run], run * dtype.bytes
            value = f"i8 {parts[0]}" if size == 1 else self.make_vector(self.pack(dtype, parts))
            if mask and (operands := self._make_buffer_operands(op.buffer, indices, mask)):
                self.call_intrinsic("void", "raw.ptr.buffer.store", value, *operands, "i32 0")
            else:
                text = f"store {value}, {self.pointer(op.buffer, *indices)}, align {size}"
                if simt.is_scratch(op.buffer):
                    text += self._lds_scopes
                    self._unscheduled.append(LDS_WRITE)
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
        if not self._is_pinned:  # Left alone, the scheduler reads so far ahead that it spills.
            self.call_intrinsic("void", "sched.barrier", f"i32 {ONLY_ARITHMETIC_CROSSES}")
        return super().simt_mma(op)

    def simt_scaled_mma(self, op: simt.ScaledMmaOp) -> Parts:
        instruction = self.gpu.find_instruction(op.instruction)
        assert instruction is not None

        def list_fragments(value: SSAValue, scales: SSAValue) -> list[tuple[Parts, str]]:
            words = self._pack_nibbles(self.pack(instruction.inputs, self.parts[value]))
            each = len(words) // length_of(scales.type)
            return [
                (words[i * each : (i + 1) * each], self.emit(f"zext {scale} to i32"))
                for i, scale in enumerate(self.typed(scales))
            ]

        pairs = itertools.product(
            list_fragments(op.a, op.a_scales), list_fragments(op.b, op.b_scales)
        )
        sums = zip(*[iter(self.parts[op.accumulator])] * instruction.d.elements)
        return [
            part
            for ((a, a_scale), (b, b_scale)), c in zip(pairs, sums)
            for part in self.emit_mma(instruction, a, b, [*c], (a_scale, b_scale))
        ]

    def _pack_nibbles(self, words: Parts) -> Parts:
        """Merge each two words of 4-bit floats, which have a byte each. That reorders k within them."""
        packed: Parts = []
        for first, second in zip(words[::2], words[1::2]):
            low = self.emit(f"and {first}, {0x0F0F0F0F}")
            high = self.emit(f"and i32 {self.emit(f'shl {second}, 4')}, {~0x0F0F0F0F}")
            packed.append(f"i32 {self.emit(f'or i32 {low}, {high}')}")
        return packed

    def emit_mma(
        self,
        instruction: MmaInstruction,
        a: Parts,
        b: Parts,
        c: Parts,
        scales: Sequence[str] = ("0", "0"),
    ) -> Parts:
        """LLVM takes scales that are the constant 0 for none."""
        self._unscheduled.append(MATRIX)
        name = instruction.name
        wmma, scalar = (
            instruction.name.startswith("wmma"),
            self.scalar_type(instruction.accumulator),
        )
        left, right = (self._cast_operand(instruction.inputs, words, wmma) for words in (a, b))
        total, type = self.make_vector([f"{scalar} {x}" for x in c]), f"<{len(c)} x {scalar}>"
        if name.startswith("mfma.scale"):
            name, _, format = name.rpartition(".")
            code, (a_scale, b_scale) = f"i32 {FORMATS[format]}", scales
            operands = (
                left,
                right,
                total,
                code,
                code,
                "i32 0",
                f"i32 {a_scale}",
                "i32 0",
                f"i32 {b_scale}",
            )
        elif not wmma:  # No broadcasts between blocks or lanes.
            operands = left, right, total, "i32 0", "i32 0", "i32 0"
        elif instruction.inputs is i8:  # Both are signed, and the sum wraps.
            operands = "i1 true", left, "i1 true", right, total, "i1 false"
        else:
            operands = left, right, total
        return self.split_vector(type, self.call_intrinsic(type, name, *operands), len(c))
