"""Print a simt function as LLVM IR for NVIDIA GPUs. Instructions that LLVM lacks are inline PTX."""

import struct
from collections.abc import Sequence
from functools import cache
from math import frexp

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.backends.llvm.gpu_printer import GpuPrinter
from mixr.backends.llvm.printer import Parts, emit_distinct
from mixr.dialects import arithmetic, fast_ir, simt
from mixr.dialects.syntax import dtype_of, get_attr, length_of
from mixr.dtypes import DTYPES, f32, i32
from mixr.targets import Gpu
from mixr.targets.instructions import MmaInstruction

CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "ptr": "l"}
PTX_TYPES = {"f16": "f16", "bf16": "bf16", "i8": "s8", "f32": "f32", "i32": "s32"}
PTX_TYPES |= {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
EVICT_FIRST = 0x12F0000000000000
"""The cache policy that `createpolicy.fractional.L2::evict_first` makes."""


def emit_llvm(kernel: FuncOp, target: Gpu) -> str:
    printer, parameters = NvptxPrinter(kernel, target), []
    for i, argument in enumerate(kernel.args):
        printer.parts[argument] = [f"%argument{i}"]
        if isinstance(argument.type, MemRefType):
            marks = ""
            if printer.loads_are_invariant:
                marks = "noalias " if _is_written(argument) else "noalias readonly "
            parameters.append(f"ptr addrspace(1) {marks}%argument{i}")
        elif argument.type == simt.SIZE_TYPE:
            parameters.append(f"i64 %argument{i}")
        else:  # Without grid_constant, LLVM would copy a tensor map to local memory.
            parameters.append(f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %argument{i}')
    waits = (op for op in printer.ops if type(op) is simt.GridDependencyWaitOp)
    if any(not op.holds_next for op in waits) and simt.LaunchDependentsOp not in printer.kinds:
        # The next launch waits for this one in its turn.
        printer.asm("griddepcontrol.launch_dependents;")
    printer.emit_block(kernel.body.block)
    limits = f'"nvvm.reqntid"="{get_attr(kernel, simt.THREADS)}"'
    is_alone = simt.MbarrierInitOp in printer.kinds  # Such a block may use all the registers.
    if min_blocks := get_attr(kernel, simt.MIN_BLOCKS, int(is_alone)):
        limits += f' "nvvm.minctasm"="{min_blocks}"'
    if simt.ClusterBarrierOp in printer.kinds and (blocks := simt.cluster_size(kernel)) > 1:
        limits += f' "nvvm.cluster_dim"="{blocks},1,1"'
    return "\n".join([
        "@scratch = external addrspace(3) global [0 x i8], align 1024",
        f'define ptx_kernel void @"{kernel.sym_name.data}"({", ".join(parameters)}) #0 {{',
        *printer.lines, "ret void", "}",
        f"attributes #0 = {{ convergent nounwind {limits} }}",
    ])  # fmt: skip


def _is_written(buffer: SSAValue) -> bool:
    return any(isinstance(use.operation, simt.StoreOp) for use in buffer.uses)


def _needs_no_rescale(dividend: SSAValue, divisor: SSAValue) -> bool:
    """Tell whether a division is by 1 + exp2(x), and is right even if a huge divisor gives 0.

    So it is for a dividend of at most 2, and for x <= 0, as in a sigmoid.
    """
    if not isinstance(total := divisor.owner, arith.AddfOp):
        return False
    powers = [x.owner for x in total.operands if arithmetic.find_splat(x) != 1]
    if len(powers) != 1 or not isinstance(decay := powers[0], math.Exp2Op):
        return False
    if 0 < (arithmetic.find_splat(dividend) or 0) <= 2:
        return True
    if not isinstance(scaled := decay.operand.owner, arith.MulfOp):
        return False
    is_negative = isinstance(negated := scaled.lhs.owner, arith.NegfOp) and isinstance(
        negated.operand.owner, math.AbsFOp
    )
    return is_negative and (arithmetic.find_splat(scaled.rhs) or 0) > 0


def _is_only_quantized(quotient: SSAValue) -> bool:
    """Tell whether an f32 is only rounded, shifted and clamped, on its way to an 8-bit type."""
    steps = math.RoundEvenOp | arith.AddfOp | arith.MaximumfOp | arith.MinimumfOp
    user, is_rounded = quotient.get_user_of_unique_use(), False
    while user is not None and isinstance(user, steps):
        if (
            isinstance(user, arith.AddfOp)
            and not is_rounded
            and arithmetic.find_splat(user.rhs) != 0
        ):
            return False
        step, user = user, user.results[0].get_user_of_unique_use()
        is_rounded |= isinstance(step, math.RoundEvenOp)
    if user is None or user.name not in ("arith.fptosi", "arith.fptoui", "arith.truncf"):
        return False
    return dtype_of(quotient.type) is f32 and dtype_of(user.results[0].type).bits == 8


def _is_continued(op: simt.WgmmaOp) -> bool:
    """Tell whether only the next op with an effect uses a product, as its own accumulator."""
    later = op.next_op
    while later and (later.name in arithmetic.OPS or later.name == simt.WgmmaDescriptorOp.name):
        later = later.next_op
    is_chained = isinstance(later, simt.WgmmaOp) and later.accumulator is op.result
    return is_chained and op.result.has_one_use()


@cache
def _format_registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


class NvptxPrinter(GpuPrinter):
    def __init__(self, kernel: FuncOp, target: Gpu):
        super().__init__(kernel, target)
        self._chain, self._chain_inputs, self._chain_start = list[str](), list[str](), list[str]()
        """These are the wgmmas that await their statement, their inputs, and their accumulator."""
        self.ops = fast_ir.list_nested_ops(kernel.body.block)
        self.kinds = set(map(type, self.ops))
        self.loads_are_invariant = (
            simt.GridDependencyWaitOp not in self.kinds or simt.MbarrierInitOp in self.kinds
        )
        """Whether loads may say that their memory never changes. LLVM and ptxas move such loads
        freely, even above the wait for earlier launches, but not out of a warp's branch to its role."""

    def asm(
        self,
        text: str,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        tied: Sequence[str] = (),
        pure: bool = False,
    ) -> Parts:
        """Emit inline PTX. Its operands are numbered: `outputs` (types), then `tied`, then `inputs`."""
        types = [*outputs, *(value.split()[0] for value in tied)]
        constraints = [f"={CONSTRAINTS[type]}" for type in types]
        constraints += [CONSTRAINTS[value.split()[0]] for value in inputs]
        constraints += [str(len(outputs) + i) for i in range(len(tied))]
        if not pure:
            constraints.append("~{memory}")
        result = f"{{{', '.join(types)}}}" if len(types) > 1 else next(iter(types), "void")
        effects, marks = ("", "memory(none)") if pure else ("sideeffect ", "convergent")
        call = f'call {result} asm {effects}"{text}", "{",".join(constraints)}"'
        call += f"({', '.join([*inputs, *tied])}) nounwind {marks}"
        if not types:
            self.lines.append(call)
            return []
        made = self.emit(call)
        if len(types) == 1:
            return [made]
        return [self.emit(f"extractvalue {result} {made}, {i}") for i in range(len(types))]

    # ---- Arithmetic

    def _emit_for_each(self, text: str, op: Operation) -> Parts:
        each = zip(*map(self.typed, op.operands))
        return emit_distinct(each, lambda inputs: self.asm(text, inputs, ["float"], pure=True)[0])

    def math_exp2(self, op: Operation) -> Parts:
        return self._emit_for_each("ex2.approx.ftz.f32 $0, $1;", op)

    def arith_select(self, op: Operation) -> Parts:
        # LLVM would select once for each test of a mask, where ptxas folds their logic into the tests.
        is_logic = isinstance(op.operands[0].owner, arith.AndIOp | arith.OrIOp)
        is_mask = arithmetic.find_splat(op.operands[2]) == float("-inf")
        if is_logic and is_mask and dtype_of(op.results[0].type) is f32:
            return self._emit_for_each("selp.f32 $0, $2, $3, $1;", op)
        return self.emit_arithmetic(op)

    def arith_subf(self, op: Operation) -> Parts:
        """Floats of 16 bits go two to an instruction."""
        result = op.results[0].type
        if not self.fills_words(result):
            return self.emit_arithmetic(op)
        type, words = f"<2 x {self.part_type(result)}>", []
        for pair in zip(*map(self.registers, op.operands)):
            a, b = (self.emit(f"bitcast {word} to {type}") for word in pair)
            made = self.emit(f"f{op.name.removeprefix('arith.')[:-1]} {type} {a}, {b}")
            words.append(self.emit(f"bitcast {type} {made} to i32"))
        return self.from_iter_arg(result, words)

    arith_mulf = arith_subf

    def arith_xori(self, op: arith.XOrIOp) -> Parts:
        """ptxas takes two instructions for (x & mask) ^ pattern if it sees that both are numbers."""
        masked = op.lhs.owner
        is_float = isinstance(op.result.get_user_of_unique_use(), simt.ReinterpretOp)
        if not is_float or not isinstance(masked, arith.AndIOp) or dtype_of(op.lhs.type) is not i32:
            return self.emit_arithmetic(op)
        each = zip(*map(self.typed, (masked.lhs, masked.rhs, op.rhs)))
        return [self.asm("lop3.b32 $0, $1, $2, $3, 0x6A;", x, ["i32"], pure=True)[0] for x in each]

    def simt_permute_bytes(self, op: simt.PermuteBytesOp) -> Parts:
        selector, text = self.typed_scalar(op.selector), "prmt.b32 $0, $1, $2, $3;"
        pairs = zip(self.typed(op.low), self.typed(op.high))
        return [self.asm(text, [*pair, selector], ["i32"], pure=True)[0] for pair in pairs]

    def arith_divf(self, op: Operation) -> Parts:
        if arithmetic.flag_of(op) and dtype_of(op.results[0].type) is f32:
            # div.full rescales a divisor that is tiny or huge, which takes five more instructions.
            kind = "approx.ftz" if _needs_no_rescale(*op.operands) else "full"
            return self._emit_for_each(f"div.{kind}.f32 $0, $1, $2;", op)
        divisor = arithmetic.find_splat(op.operands[1])
        is_plain = divisor and 2**-60 < divisor < 2**60 and frexp(divisor)[0] != 0.5
        if divisor and is_plain and _is_only_quantized(op.results[0]):
            return self._divide_by_constant(op.operands[0], divisor)
        return self.emit_arithmetic(op)

    def _divide_by_constant(self, dividend: SSAValue, divisor: float) -> Parts:
        """Correct a product with the reciprocal by its remainder, where div.rn would branch.

        That rounds correctly unless the remainder underflows, when a quantizer gives 0 in any case.
        """
        c, reciprocal, infinity = (
            f"0f{struct.pack('>f', x).hex()}" for x in (divisor, 1 / divisor, float("inf"))
        )
        text = (
            f"{{ .reg .f32 q, e, t; .reg .pred p; mul.rn.f32 q, $1, {reciprocal}; neg.f32 t, $1; "
            f"fma.rn.f32 e, q, {c}, t; neg.f32 e, e; abs.f32 t, e; setp.lt.f32 p, t, {infinity}; "
            f"@p fma.rn.f32 q, e, {reciprocal}, q; mov.f32 $0, q; }}"
        )
        return emit_distinct(
            self.typed(dividend), lambda x: self.asm(text, [x], ["float"], pure=True)[0]
        )

    def _convert_pairs(self, text: str, op: Operation, source: SSAValue) -> Parts:
        """Emit an instruction that makes the two bytes $0 of $1 and $2, of which $1 is the high one."""
        parts, dtype = self.typed(source), dtype_of(op.results[0].type)
        pairs = zip([*parts[1::2], parts[-1]], parts[::2])
        halves = emit_distinct(pairs, lambda pair: self.asm(text, pair, ["i16"], pure=True)[0])
        return [byte for half in halves for byte in self.unpack(dtype, [half], 2)][: len(parts)]

    def arith_fptosi(self, op: Operation) -> Parts:
        """One instruction rounds two floats, saturates them and packs their bytes."""
        source, bits = op.operands[0], dtype_of(op.results[0].type).bits
        if bits != 8 or dtype_of(source.type) is not f32:
            return self.emit_arithmetic(op)
        is_signed, mode = op.name == "arith.fptosi", "rzi"
        source = (
            arithmetic.find_clamped(source, *DTYPES["i8" if is_signed else "ui8"].limits) or source
        )
        if isinstance(source.owner, math.RoundEvenOp):
            source, mode = source.owner.operand, "rni"
        text = f"{{ .reg .s32 a, b; cvt.{mode}.s32.f32 a, $1; cvt.{mode}.s32.f32 b, $2; "
        text += (
            f"cvt.pack.sat.{'s8' if is_signed else 'u8'}.s32.b32 a, a, b, 0; cvt.u16.u32 $0, a; }}"
        )
        return self._convert_pairs(text, op, source)

    arith_fptoui = arith_fptosi

    def arith_truncf(self, op: Operation) -> Parts:
        result, source = op.results[0].type, self.typed(op.operands[0])
        if (to := dtype_of(result)).bits == 8:  # `expand-math` leaves only those that saturate.
            clamped = arithmetic.find_clamped(op.operands[0], *to.limits)
            assert clamped is not None
            text = f"cvt.rn.satfinite.{PTX_TYPES[to.name]}x2.f32 $0, $1, $2;"
            return self._convert_pairs(text, op, clamped)
        if (
            not self.gpu.has_paired_cvt
            or not self.fills_words(result)
            or dtype_of(result).bits != 16
            or dtype_of(op.operands[0].type) is not f32
        ):
            return self.emit_arithmetic(op)
        text = f"cvt.rn.{dtype_of(result)}x2.f32 $0, $1, $2;"  # It takes the high half first.
        pairs = zip(source[1::2], source[::2])
        return self.from_iter_arg(
            result, [self.asm(text, pair, ["i32"], pure=True)[0] for pair in pairs]
        )

    # ---- Threads

    def simt_thread_id(self, op: Operation) -> Parts:
        return [self.emit("call i32 @llvm.nvvm.read.ptx.sreg.tid.x()")]

    def simt_block_id(self, op: Operation) -> Parts:
        return [self.emit("call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()")]

    def emit_shuffle_xor(self, word: str, lane_mask: int) -> str:
        return self.asm(f"shfl.sync.bfly.b32 $0, $1, {lane_mask}, 31, -1;", [word], ["i32"])[0]

    def simt_read_first_lane(self, op: simt.ReadFirstLaneOp) -> Parts:
        return self.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", self.typed(op.value), ["i32"])

    def simt_vote_any(self, op: simt.VoteAnyOp) -> Parts:
        return self.asm("vote.sync.any.pred $0, $1, -1;", self.typed(op.value), ["i1"])

    def simt_elect(self, op: Operation) -> Parts:
        return self.asm("elect.sync _|$0, -1;", outputs=["i1"])

    def simt_barrier(self, op: simt.BarrierOp) -> None:
        number = self.parts[op.number][0]
        text = f"bar.{'arrive' if op.arrive else 'sync'} {{}}, {op.threads};"
        # ptxas reserves all sixteen barriers unless it sees which one is meant.
        if number.isdecimal():
            self.asm(text.format(number))
        else:
            self.asm(text.format("$0"), self.typed(op.number))

    def simt_cluster_barrier(self, op: simt.ClusterBarrierOp) -> None:
        arrive = "@$0 barrier.cluster.arrive; @!$0 barrier.cluster.arrive.relaxed;"
        release = self.typed_scalar(op.release) if op.release else "i1 true"
        self.asm(f"{arrive} barrier.cluster.wait;", [release])

    def simt_sync_warp(self, op: Operation) -> None:
        self.asm("bar.warp.sync -1;")

    def simt_set_max_registers(self, op: simt.SetMaxRegistersOp) -> None:
        self.asm(f"setmaxnreg.{'inc' if op.increase else 'dec'}.sync.aligned.u32 {op.count};")

    def simt_grid_dependency_wait(self, op: simt.GridDependencyWaitOp) -> None:
        self.asm("griddepcontrol.wait;")
        if op.holds_next and simt.LaunchDependentsOp not in self.kinds:
            self.asm("griddepcontrol.launch_dependents;")

    def simt_launch_dependents(self, op: Operation) -> None:
        self.asm("griddepcontrol.launch_dependents;")

    # ---- Memory

    def address(self, buffer: SSAValue, *indices: str) -> str:
        type = "i32" if simt.is_scratch(buffer) else "i64"
        return f"{type} {self.emit(f'ptrtoint {self.pointer(buffer, *indices)} to {type}')}"

    @staticmethod
    def _describe_access(size: int) -> tuple[int, str, str]:
        """Return the registers that a run of so many bytes takes, their type, and the PTX suffix."""
        count = max(1, size // 4)
        vector = f".v{count}" if count > 1 else ""
        return count, "i32" if size >= 4 else "i16", f"{vector}.b{min(32, 8 * size)}"

    def simt_load(self, op: simt.LoadOp) -> Parts:
        dtype, run, parts = dtype_of(op.result.type), op.run_length, []
        size = run * dtype.bytes
        space = "global.nc" if self.loads_are_invariant and not _is_written(op.buffer) else "global"
        if simt.is_scratch(op.buffer):
            space = "shared"
        count, word, suffix = self._describe_access(size)
        for indices, mask in self.list_runs(op):
            if mask:
                zeros = "".join(f"mov.b{word[1:]} ${i}, 0; " for i in range(count))
                text = f"{zeros}@${count} ld.{space}{suffix} {_format_registers(0, count)}, [${count + 1}];"
                inputs = mask, self.address(op.buffer, *indices)
                words = self.asm(text, inputs, [word] * count, pure=space == "global.nc")
            elif size == 1:
                parts.append(self.emit(f"load i8, {self.pointer(op.buffer, *indices)}"))
                continue
            else:
                type = f"<{count} x {word}>"
                loaded = self.emit(
                    f"load {type}, {self.pointer(op.buffer, *indices)}, align {size}"
                )
                words = [
                    self.emit(f"extractelement {type} {loaded}, i32 {i}") for i in range(count)
                ]
            parts += self.unpack(dtype, words, run)
        return parts

    def simt_store(self, op: simt.StoreOp) -> None:
        dtype, run = dtype_of(op.value.type), op.run_length
        count, _, suffix = self._describe_access(run * dtype.bytes)
        space = "shared" if simt.is_scratch(op.buffer) else "global"
        for r, (indices, mask) in enumerate(self.list_runs(op)):
            words = self.pack(dtype, self.parts[op.value][r * run : (r + 1) * run])
            text = f"st.{space}{suffix} [$0], {_format_registers(1, count)};"
            inputs = [self.address(op.buffer, *indices), *words]
            if mask:
                text, inputs = f"@${count + 1} {text}", [*inputs, mask]
            self.asm(text, inputs)

    def simt_async_copy(self, op: simt.AsyncCopyOp) -> None:
        tile_indices = self.typed(op.tile_index)
        for r, (indices, mask) in enumerate(self.list_runs(op)):
            into = self.address(
                op.tile, tile_indices[r % len(tile_indices)], f"i32 {op.tile_offsets[r]}"
            )
            read = f"i32 {self.emit(f'select {mask}, i32 16, i32 0')}" if mask else "i32 16"
            inputs = into, self.address(op.buffer, *indices), read
            self.asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", inputs)

    def simt_async_copy_commit(self, op: Operation) -> None:
        self.asm("cp.async.commit_group;")

    def simt_async_copy_wait(self, op: simt.AsyncCopyWaitOp) -> None:
        self.asm(f"cp.async.wait_group {op.pending};")

    def simt_bulk_prefetch(self, op: simt.BulkPrefetchOp) -> None:
        size = op.count * dtype_of(op.buffer.type).bytes
        at = self.address(op.buffer, self.typed_scalar(op.index))
        text = f"@$0 cp.async.bulk.prefetch.L2.global [$1], {size};"
        self.asm(text, [self.typed_scalar(op.predicate), at])

    def _shared_address(self, buffer: SSAValue, index: SSAValue) -> str:
        return self.address(buffer, self.typed_scalar(index))

    def _remote_address(self, buffer: SSAValue, index: SSAValue, rank: SSAValue) -> str:
        inputs = self._shared_address(buffer, index), self.typed_scalar(rank)
        (at,) = self.asm("mapa.shared::cluster.u32 $0, $1, $2;", inputs, ["i32"], pure=True)
        return f"i32 {at}"

    def simt_cluster_load(self, op: simt.ClusterLoadOp) -> Parts:
        text = f"ld.shared::cluster.v4.b32 {_format_registers(0, 4)}, [$4];"
        words = self.asm(text, [self._remote_address(op.buffer, op.index, op.rank)], ["i32"] * 4)
        return self.unpack(dtype_of(op.result.type), words, length_of(op.result.type))

    def simt_store_matrix(self, op: simt.StoreMatrixOp) -> None:
        text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {_format_registers(1, 4)};"
        self.asm(text, [self._shared_address(op.tile, op.index), *self.registers(op.value)])

    def simt_load_matrix(self, op: simt.LoadMatrixOp) -> Parts:
        count, dtype = length_of(op.result.type), dtype_of(op.result.type)
        shape = "m8n8.x4.trans" if op.transposed else "m8n8.x4"
        text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {_format_registers(0, 4)}, [$4];"
        return self.unpack(
            dtype, self.asm(text, [self._shared_address(op.tile, op.index)], ["i32"] * 4), count
        )

    # ---- mbarriers and TMA

    def simt_mbarrier_init(self, op: simt.MbarrierInitOp) -> None:
        text = f"mbarrier.init.shared::cta.b64 [$0], {op.arrivals};"
        self.asm(text, [self._shared_address(op.barriers, op.index)])

    def simt_mbarrier_arrive(self, op: simt.MbarrierArriveOp) -> None:
        expect, count = (".expect_tx", f", {op.expect_bytes}") if op.expect_bytes else ("", "")
        where = op.barriers, op.index
        space, at = (
            ("cluster", self._remote_address(*where, op.rank))
            if op.rank
            else ("cta", self._shared_address(*where))
        )
        text = f"@$0 mbarrier.arrive{expect}.shared::{space}.b64 _, [$1]{count};"
        self.asm(text, [self.typed_scalar(op.predicate), at])

    def simt_mbarrier_arrive_expect(self, op: simt.MbarrierArriveExpectOp) -> None:
        at = self._shared_address(op.barriers, op.index)
        text = "@$0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;"
        self.asm(text, [self.typed_scalar(op.predicate), at, self.typed_scalar(op.bytes)])

    def simt_mbarrier_wait(self, op: simt.MbarrierWaitOp) -> None:
        # The braces make the label local, so that the text may stand many times.
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
        text = f"{{ .reg .pred done; RETRY: {attempt} @!done bra RETRY; }}"
        self.asm(text, [self._shared_address(op.barriers, op.index), self.typed_scalar(op.parity)])

    def simt_proxy_fence(self, op: Operation) -> None:
        self.asm("fence.proxy.async.shared::cta;")

    def _emit_tma(self, op: simt.TmaLoadOp | simt.TmaStoreOp, text: str, *more: str) -> None:
        """Emit a TMA copy. In `text`, $1 is the tile and TENSOR the map with its coordinates."""
        rank = op.rank
        text = text.replace("TENSOR", f"[$2, {_format_registers(3, rank)}]")
        inputs = [
            self.typed_scalar(op.predicate),
            self._shared_address(op.tile, op.index),
            self.typed_scalar(op.tensor_map),
        ]
        self.asm(
            f"@$0 cp.async.bulk.tensor.{rank}d.{text};",
            [*inputs, *map(self.typed_scalar, op.coordinates[:rank]), *more],
        )

    def simt_tma_load(self, op: simt.TmaLoadOp) -> None:
        rank = op.rank
        offsets = [
            f"i16 {self.emit(f'trunc {self.typed_scalar(x)} to i16')}"
            for x in op.coordinates[rank:]
        ]
        mode, window = (
            (".im2col", f", {_format_registers(4 + rank, len(offsets))}") if offsets else ("", "")
        )
        kind = f"shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
        barrier = self._shared_address(op.barriers, op.barrier)
        hint, policy = (".L2::cache_hint", f", {EVICT_FIRST:#x}") if op.evict_first else ("", "")
        cast, blocks = (".multicast::cluster", ", 3") if op.multicast else ("", "")
        text = f"{kind}{cast}{hint} [$1], TENSOR, [${3 + rank}]{window}{blocks}{policy}"
        self._emit_tma(op, text, barrier, *offsets)

    def simt_tma_prefetch(self, op: simt.TmaPrefetchOp) -> None:
        self.asm("prefetch.tensormap [$0];", [self.typed_scalar(op.tensor_map)])

    def simt_tma_store(self, op: simt.TmaStoreOp) -> None:
        self._emit_tma(op, "global.shared::cta.bulk_group TENSOR, [$1]")

    def simt_tma_commit(self, op: Operation) -> None:
        self.asm("cp.async.bulk.commit_group;")

    def simt_tma_wait(self, op: simt.TmaWaitOp) -> None:
        self.asm(f"cp.async.bulk.wait_group.read {op.pending};")

    # ---- Tensor cores

    def emit_mma(self, instruction: MmaInstruction, a: Parts, b: Parts, c: Parts) -> Parts:
        acc = _format_registers(0, len(c))
        operands = (
            acc,
            _format_registers(len(c), len(a)),
            _format_registers(len(c) + len(a), len(b)),
            acc,
        )
        tied = [f"{self.scalar_type(instruction.accumulator)} {x}" for x in c]
        return self.asm(f"{instruction.name} {', '.join(operands)};", [*a, *b], tied=tied)

    def simt_wgmma_descriptor(self, op: simt.WgmmaDescriptorOp) -> Parts:
        """Encode a descriptor, whose bit 62 selects the 128-byte swizzle.

        Bits 0-13 are the address, 16-29 the LBO and 32-45 the SBO, each in units of 16 bytes.
        """
        within = self.emit(f"and {self._shared_address(op.tile, op.index)}, {0x3FFFF}")
        chunk = self.emit(f"lshr i32 {within}, 4")
        low = self.emit(
            f"add i32 {chunk}, {op.offset // 16 + (op.leading_byte_offset // 16 << 16)}"
        )
        wide = self.emit(f"zext i32 {low} to i64")
        return [self.emit(f"or i64 {wide}, {8 * simt.SWIZZLE_BYTES // 16 << 32 | 1 << 62}")]

    def simt_wgmma(self, op: simt.WgmmaOp) -> Parts:
        """Print a product. Those that follow each other on one accumulator are one statement.

        LLVM takes time for each register that passes through a statement, and these have up to 128.
        """
        acc, held = dtype_of(op.result.type), length_of(op.result.type)
        if not self._chain:
            self._chain_start = self.typed(op.accumulator) if op.accumulator else []
        first = held + len(self._chain_inputs)
        self._chain_inputs += [*self.registers(op.a), self.typed_scalar(op.b)]
        self._chain.append(self._format_wgmma(op, first))
        self._chain_inputs.append(f"i1 {'true' if op.accumulator else 'false'}")
        if _is_continued(op):
            return []
        text, inputs, tied = "\\0A\\09".join(self._chain), self._chain_inputs, self._chain_start
        self._chain, self._chain_inputs = [], []
        return self.asm(text, inputs, [] if tied else [self.scalar_type(acc)] * held, tied)

    def _format_wgmma(self, op: simt.WgmmaOp, first: int) -> str:
        """Return the instruction, whose operands after the accumulator are numbered from `first`."""
        inputs, acc, held = op.input_dtype, dtype_of(op.result.type), length_of(op.result.type)
        in_registers = op.a_is_in_registers
        b = first + (4 if in_registers else 1)
        shape = f"m64n{op.n}k{32 // inputs.bytes}"
        input_name = "tf32" if inputs is f32 else PTX_TYPES[inputs.name]
        types = f"{PTX_TYPES[acc.name]}.{input_name}.{input_name}"
        operands = [
            _format_registers(0, held),
            _format_registers(first, 4) if in_registers else f"${first}",
        ]
        operands += [f"${b}", f"${b + 1}"]
        if inputs.is_float:
            flags = [op.transpose_b] if in_registers else [op.transpose_a, op.transpose_b]
            operands += ["1", "1"]
            if inputs.bytes == 2:
                operands += [str(int(flag)) for flag in flags]
        return f"wgmma.mma_async.sync.aligned.{shape}.{types} {', '.join(operands)};"

    def _tie(self, op: simt.TiedOp, text: str) -> None:
        """A memory clobber does not order register values, but passing them through does."""
        plain = [self.part_type(value.type) in CONSTRAINTS for value in op.inputs]
        groups = [
            self.registers(value) if is_plain else self.pack_padded(value)
            for value, is_plain in zip(op.inputs, plain)
        ]
        passed = iter(self.asm(text, tied=[register for group in groups for register in group]))
        for output, group, is_plain in zip(op.outputs, groups, plain):
            restore = self.from_iter_arg if is_plain else self.unpack_padded
            self.parts[output] = restore(output.type, [next(passed) for _ in group])

    def simt_wgmma_fence(self, op: simt.WgmmaFenceOp) -> None:
        self._tie(op, "wgmma.fence.sync.aligned;")

    def simt_wgmma_commit(self, op: Operation) -> None:
        self.asm("wgmma.commit_group.sync.aligned;")

    def simt_wgmma_wait(self, op: simt.WgmmaWaitOp) -> None:
        self._tie(op, f"wgmma.wait_group.sync.aligned {op.pending};")
