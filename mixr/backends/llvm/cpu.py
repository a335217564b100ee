"""Print a simt function as LLVM IR for a CPU, with vectors as SIMD.

The entry point is `void name(void **buffers, void *scratch, int64 first_task, int64 end_task)`.
"""

from collections.abc import Sequence

from xdsl.dialects import arith, vector
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mixr.backends.llvm.printer import FunctionPrinter, Parts
from mixr.dialects import arithmetic, simt
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dtypes import f32
from mixr.targets import Cpu

TRANSPOSE_8X8 = tuple(8 * (i % 8) + i // 8 for i in range(64))
TRANSPOSE_STEPS = [
    (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
]
"""Each step mixes the pairs of rows at a distance. Of their 16 elements, the first row takes those
at the listed positions, and the second those at the same positions plus a shift."""
PERMUTATIONS = {
    "<8 x float>": ("avx2", "x86.avx2.permps"),
    "<16 x float>": ("avx512f", "x86.avx512.permvar.sf.512"),
}
DOTS = {
    (2, False, 128): [("sse2", "x86.sse2.pmadd.wd"), ("avx", "x86.sse2.pmadd.wd")],
    (2, False, 256): [("avxvnni", "x86.avx512.vpdpwssd.256"), ("avx2", "x86.avx2.pmadd.wd")],
    (2, False, 512): [
        ("avx512vnni", "x86.avx512.vpdpwssd.512"),
        ("avx512bw", "x86.avx512.pmaddw.d.512"),
    ],
    **{
        (4, True, bits): [(f, f"x86.avx512.vpdpbusd.{bits}") for f in ("avx512vnni", "avxvnni")]
        for bits in (128, 256)
    },
    (4, True, 512): [("avx512vnni", "x86.avx512.vpdpbusd.512")],
    **{(4, False, bits): [("dotprod", "aarch64.neon.sdot")] for bits in (64, 128)},
}
"""The intrinsics for `simt.dot` with their features, by factors a lane, unsignedness and bits."""
SHORT_PAIR_DOTS = {
    256: ("avx2", "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    512: ("avx512bw", "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}
"""With `short_pairs`, one intrinsic adds pairs of products, and another adds pairs of those."""


def emit_llvm(kernel: FuncOp, target: Cpu) -> str:
    printer, name = CpuPrinter(kernel, target), kernel.sym_name.data
    buffers = [f"%buffer{i}" for i in range(len(kernel.args))]
    printer.parts |= {argument: [buffer] for argument, buffer in zip(kernel.args, buffers)}
    printer.emit_block(kernel.body.block)
    # A size takes one word in the array of buffers, as an address does.
    types = ["i64" if x.type == simt.SIZE_TYPE else "ptr noalias" for x in kernel.args]
    declared = [f"{type} {p}" for type, p in zip(types, buffers)]
    parameters = ", ".join([*declared, "ptr noalias %scratch, i64 %first, i64 %end"])
    unpack = (
        f"{p}.at = getelementptr ptr, ptr %buffers, i64 {i}\n{p} = load {type[:3]}, ptr {p}.at"
        for i, (type, p) in enumerate(zip(types, buffers))
    )
    return "\n".join([
        f"define internal void @body({parameters}) #0 {{", *printer.lines, "ret void", "}",
        f'define void @"{name}"(ptr %buffers, ptr %scratch, i64 %first, i64 %end) #0 {{',
        *unpack, f"call void @body({parameters})", "ret void", "}",
        f'attributes #0 = {{ nounwind "prefer-vector-width"="{8 * target.vector_bytes}" }}',
    ])  # fmt: skip


def _format_integers(type: str, values: Sequence[int]) -> str:
    return f"<{len(values)} x {type}> <{', '.join(f'{type} {v}' for v in values)}>"


class CpuPrinter(FunctionPrinter):
    target: Cpu

    def part_type(self, type: Attribute) -> str:
        scalar, length = self.scalar_type(dtype_of(type)), length_of(type)
        return scalar if length == 1 else f"<{length} x {scalar}>"

    def _select_elements(self, value: SSAValue, elements: Sequence[int]) -> str:
        """Return some of a value's elements as a typed vector, even if there is just one."""
        scalar, length = self.scalar_type(dtype_of(value.type)), length_of(value.type)
        source, type = self.parts[value][0], f"<{length} x {scalar}>"
        if length == 1:
            source = self.emit(f"insertelement {type} poison, {scalar} {source}, i32 0")
        shuffled = self.emit(
            f"shufflevector {type} {source}, {type} poison, {_format_integers('i32', elements)}"
        )
        return f"<{len(elements)} x {scalar}> {shuffled}"

    def _as_part(self, vector: str, type: Attribute) -> Parts:
        """Return a typed vector as the part of a value."""
        if length_of(type) == 1:
            return [self.emit(f"extractelement {vector}, i32 0")]
        return [vector.rpartition(" ")[2]]

    def vector_broadcast(self, op: Operation) -> Parts:
        type = op.results[0].type
        return self._as_part(self._select_elements(op.operands[0], [0] * length_of(type)), type)

    def arith_fptosi(self, op: Operation) -> Parts:
        """LLVM saturates a vector one element at a time on x86, so this clamps it first."""
        source, result = op.operands[0], op.results[0].type
        bits, is_signed = dtype_of(result).bits, op.name == "arith.fptosi"
        fits_i32 = 8 <= bits < 32 or (bits == 32 and is_signed)
        if dtype_of(source.type) is not f32 or length_of(result) == 1 or not fits_i32:
            return self.emit_arithmetic(op)
        truths, words = (f"<{length_of(result)} x {name}>" for name in ("i1", "i32"))
        low, high = (-(1 << bits - 1), 1 << bits - 1) if is_signed else (0, 1 << bits)
        if bits < 32:
            whole = self.emit(f"fptosi {self._clamp(source, low, high - 1)} to {words}")
            return [self.emit(f"trunc {words} {whole} to {self.part_type(result)}")]

        def replace_if(relation: str, limit: int, value: int, otherwise: str) -> str:
            bound = f"splat (float {self.literal(f32, float(limit))})"
            holds = self.emit(f"fcmp {relation} {self.typed_scalar(source)}, {bound}")
            return self.emit(
                f"select {truths} {holds}, {words} splat (i32 {value}), {words} {otherwise}"
            )

        whole = self.emit(f"fptosi {self.typed_scalar(source)} to {words}")
        whole = replace_if("ole", low, low, replace_if("oge", high, high - 1, whole))
        return [replace_if("uno", 0, 0, whole)]

    arith_fptoui = arith_fptosi

    def _clamp(self, source: SSAValue, low: int, high: int) -> str:
        """Clamp a vector of f32, and make a NaN 0. Each bound takes one instruction on x86."""
        type, truths = self.part_type(source.type), f"<{length_of(source.type)} x i1>"
        value, steps = self.typed_scalar(source), [("ogt", low), ("olt", high)]
        for relation, limit in steps if low == 0 else [("ord", 0), *steps]:
            bound = f"splat (float {self.literal(f32, float(limit))})"
            keeps = self.emit(f"fcmp {relation} {value}, {bound}")
            value = f"{type} {self.emit(f'select {truths} {keeps}, {value}, {type} {bound}')}"
        return value

    def arith_constant(self, op: arith.ConstantOp) -> Parts:
        elements, scalar = super().arith_constant(op), self.scalar_type(dtype_of(op.result.type))
        if len(elements) == 1:
            return elements
        return [f"<{', '.join(f'{scalar} {element}' for element in elements)}>"]

    def vector_extract(self, op: vector.ExtractOp) -> Parts:
        return self._as_part(
            self._select_elements(op.vector, arithmetic.shuffle_mask(op)), op.result.type
        )

    def vector_shuffle(self, op: vector.ShuffleOp) -> Parts:
        mask, split = arithmetic.shuffle_mask(op), length_of(op.v1.type)
        if max(mask) < split:
            is_square = dtype_of(op.v1.type).bits == 32 and split == 64 and mask == TRANSPOSE_8X8
            if is_square and self.target.vector_bytes > 16:
                return self._transpose(op.v1)
            return self._as_part(self._select_elements(op.v1, mask), op.result.type)
        # LLVM shuffles only vectors of one length, so each is first spread over the result.
        first = self._select_elements(op.v1, [min(e, split - 1) for e in mask])
        second = self._select_elements(op.v2, [max(e - split, 0) for e in mask])
        blend = _format_integers(
            "i32", [i if e < split else i + len(mask) for i, e in enumerate(mask)]
        )
        blended = self.emit(f"shufflevector {first}, {second}, {blend}")
        return self._as_part(f"{first.rpartition(' ')[0]} {blended}", op.result.type)

    def _transpose(self, square: SSAValue) -> Parts:
        """Transpose 8x8 words in 24 shuffles that x86 has. LLVM would take 60."""
        scalar = self.scalar_type(dtype_of(square.type))
        rows = [self._select_elements(square, range(8 * i, 8 * i + 8)) for i in range(8)]

        def shuffle(a: str, b: str, positions: Sequence[int]) -> str:
            made = self.emit(f"shufflevector {a}, {b}, {_format_integers('i32', positions)}")
            return f"<{len(positions)} x {scalar}> {made}"

        for distance, low, shift in TRANSPOSE_STEPS:
            for i in (i for i in range(8) if not i & distance):
                pair = rows[i], rows[i + distance]
                rows[i], rows[i + distance] = (
                    shuffle(*pair, [n + s for n in low]) for s in (0, shift)
                )
        rows = [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]
        for length in 16, 32, 64:
            rows = [shuffle(a, b, range(length)) for a, b in zip(rows[::2], rows[1::2])]
        return self._as_part(rows[0], square.type)

    def simt_permute(self, op: simt.PermuteOp) -> Parts:
        type, (value, positions) = (
            self.part_type(op.result.type),
            map(self.typed_scalar, op.operands),
        )
        feature, name = PERMUTATIONS.get(type, ("", ""))
        if feature in self.target.machine.features:
            return [self.emit(f"call {type} @llvm.{name}({value}, {positions})")]
        whole, scalar = "poison", self.scalar_type(dtype_of(op.result.type))
        for i in range(length_of(op.result.type)):
            position = self.emit(f"extractelement {positions}, i32 {i}")
            element = self.emit(f"extractelement {value}, i32 {position}")
            whole = self.emit(f"insertelement {type} {whole}, {scalar} {element}, i32 {i}")
        return [whole]

    def simt_dot(self, op: simt.DotOp) -> Parts:
        lanes, per_lane = length_of(op.accumulator.type), length_of(op.lhs.type)
        sums, factors = self.part_type(op.accumulator.type), self.part_type(op.rhs.type)
        word = self.emit(f"bitcast {self.typed_scalar(op.lhs)} to <1 x i32>")
        words = self.emit(
            f"shufflevector <1 x i32> {word}, <1 x i32> poison, {sums} zeroinitializer"
        )
        lhs = f"{factors} {self.emit(f'bitcast {sums} {words} to {factors}')}"
        acc, rhs = self.typed_scalar(op.accumulator), self.typed_scalar(op.rhs)
        features = self.target.machine.features
        if op.short_pairs and per_lane == 4 and op.unsigned != op.unsigned_rhs:
            feature, *names = SHORT_PAIR_DOTS.get(32 * lanes, ("",))
            if feature in features:
                shorts, (unsigned, signed) = (
                    f"<{2 * lanes} x i16>",
                    (lhs, rhs)[:: 1 if op.unsigned else -1],
                )
                pairs = self.emit(f"call {shorts} @llvm.{names[0]}({unsigned}, {signed})")
                quads = self.emit(
                    f"call {sums} @llvm.{names[1]}({shorts} {pairs}, {shorts} splat (i16 1))"
                )
                return [self.emit(f"add {acc}, {quads}")]
        for feature, name in DOTS.get((per_lane, op.unsigned, 32 * lanes), []):
            if feature in features and not op.unsigned_rhs:
                if "pmadd" not in name:
                    return [self.emit(f"call {sums} @llvm.{name}({acc}, {lhs}, {rhs})")]
                return [
                    self.emit(f"add {acc}, {self.emit(f'call {sums} @llvm.{name}({lhs}, {rhs})')}")
                ]
        wide = f"<{lanes * per_lane} x i32>"
        left = self.emit(f"{'zext' if op.unsigned else 'sext'} {lhs} to {wide}")
        right = self.emit(f"{'zext' if op.unsigned_rhs else 'sext'} {rhs} to {wide}")
        products = self.emit(f"mul {wide} {left}, {right}")
        for i in range(per_lane):
            positions = _format_integers("i32", range(i, lanes * per_lane, per_lane))
            part = self.emit(f"shufflevector {wide} {products}, {wide} poison, {positions}")
            acc = f"{sums} {self.emit(f'add {acc}, {part}')}"
        return [acc.rpartition(" ")[2]]

    def simt_prefetch(self, op: simt.PrefetchOp) -> None:
        scalar, buffer = self.scalar_type(dtype_of(op.buffer.type)), self.parts[op.buffer][0]
        address = self.emit(f"getelementptr {scalar}, ptr {buffer}, {self.typed_scalar(op.index)}")
        self.lines.append(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 2, i32 1)")

    def simt_scratch(self, op: simt.ScratchOp) -> Parts:
        return [self.emit(f"getelementptr i8, ptr %scratch, i64 {op.offset}")]

    def simt_parallel(self, op: simt.ParallelOp) -> None:
        def body(task: str, _: list[Parts]) -> list[Parts]:
            self.parts[op.tasks.block.args[0]] = [task]
            self.emit_block(op.tasks.block)
            return []

        self.emit_loop("i64", "%first", "%end", "1", [], body)

    def _list_accesses(
        self, op: simt.LoadOp | simt.StoreOp, data: SSAValue
    ) -> list[tuple[range, str, str, str]]:
        """Return the elements, kind, typed address and typed mask of each intrinsic that is needed."""
        dtype, offsets, run = dtype_of(data.type), op.offsets, op.run_length
        scalar, buffer, length = (
            self.scalar_type(dtype),
            self.parts[op.buffer][0],
            length_of(data.type),
        )

        def mask(elements: range) -> str:
            if op.mask is None:
                return f"<{len(elements)} x i1> splat (i1 true)"
            return self._select_elements(
                op.mask, [e * length_of(op.mask.type) // length for e in elements]
            )

        def index(runs: range) -> str:
            return self._select_elements(op.index, [r % length_of(op.index.type) for r in runs])

        if run == 1 and length > 1:
            everything, pointers = range(length), f"<{length} x ptr>"
            bases = self.emit(f"getelementptr {scalar}, ptr {buffer}, {index(everything)}")
            moved = self.emit(
                f"getelementptr {scalar}, {pointers} {bases}, {_format_integers('i64', offsets)}"
            )
            return [
                (everything, "gather", f"{pointers} align {dtype.bytes} {moved}", mask(everything))
            ]
        accesses = []
        for r, offset in enumerate(offsets):
            start = self.emit(f"extractelement {index(range(r, r + 1))}, i32 0")
            base = self.emit(
                f"getelementptr {scalar}, ptr {buffer}, {dtype_of(op.index.type)} {start}"
            )
            moved = self.emit(f"getelementptr {scalar}, ptr {base}, i64 {offset}")
            elements = range(r * run, (r + 1) * run)
            accesses.append((elements, "run", f"ptr align {dtype.bytes} {moved}", mask(elements)))
        return accesses

    def simt_load(self, op: simt.LoadOp) -> Parts:
        scalar = self.scalar_type(dtype_of(op.result.type))
        type, whole = f"<{length_of(op.result.type)} x {scalar}>", "poison"
        for elements, kind, address, mask in self._list_accesses(op, op.result):
            piece, name = f"<{len(elements)} x {scalar}>", "gather" if kind == "gather" else "load"
            loaded = self.emit(
                f"call {piece} @llvm.masked.{name}({address}, {mask}, {piece} zeroinitializer)"
            )
            operands = f"{type} {whole}, {piece} {loaded}, i64 {elements.start}"
            whole = self.emit(f"call {type} @llvm.vector.insert({operands})")
        return self._as_part(f"{type} {whole}", op.result.type)

    def simt_store(self, op: simt.StoreOp) -> None:
        for elements, kind, address, mask in self._list_accesses(op, op.value):
            piece, name = (
                self._select_elements(op.value, elements),
                "scatter" if kind == "gather" else "store",
            )
            self.lines.append(f"call void @llvm.masked.{name}({piece}, {address}, {mask})")
