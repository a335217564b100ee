"""What the LLVM IR of all GPUs shares. A value has one part for each element."""

from xdsl.dialects import vector
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mixr.backends.llvm.printer import FunctionPrinter, Parts
from mixr.dialects import arithmetic, simt
from mixr.dialects.syntax import dtype_of, length_of
from mixr.dtypes import DType
from mixr.targets import Gpu
from mixr.targets.instructions import MmaInstruction


class GpuPrinter(FunctionPrinter):
    def __init__(self, kernel: FuncOp, target: Gpu):
        super().__init__(kernel, target)
        self.gpu = target
        self._packed: dict[tuple[str, ...], str] = {}
        """The word that each group of elements came from, so that packing them again is free."""

    def part_type(self, type: Attribute) -> str:
        return "ptr" if type.name == simt.TensorMapType.name else self.scalar_type(dtype_of(type))

    # ---- Elements in 32-bit registers

    def pack(self, dtype: DType, parts: Parts) -> Parts:
        """Pack elements into typed i32 words. Less than a word's worth goes in an i16."""
        scalar, bits = self.scalar_type(dtype), min(32, 8 * dtype.bytes * len(parts))
        if dtype.bytes == 8:
            pairs = [self.emit(f"bitcast {scalar} {part} to <2 x i32>") for part in parts]
            return [
                f"i32 {self.emit(f'extractelement <2 x i32> {p}, i32 {i}')}"
                for p in pairs
                for i in (0, 1)
            ]
        if bits == 8:
            return [f"i16 {self.emit(f'zext i8 {parts[0]} to i16')}"]
        count, words = bits // (8 * dtype.bytes), []
        for group in zip(*[iter(parts)] * count):
            if (word := self._packed.get(group)) is None:
                vector, type = "poison", f"<{count} x {scalar}>"
                for i, part in enumerate(group):
                    vector = self.emit(f"insertelement {type} {vector}, {scalar} {part}, i32 {i}")
                word = self.emit(f"bitcast {type} {vector} to i{bits}")
            words.append(f"i{bits} {word}")
        return words

    def unpack(self, dtype: DType, words: Parts, length: int) -> Parts:
        scalar, bits = self.scalar_type(dtype), min(32, 8 * dtype.bytes * length)
        if dtype.bytes == 8:
            parts = []
            for low, high in zip(words[::2], words[1::2]):
                half = self.emit(f"insertelement <2 x i32> poison, i32 {low}, i32 0")
                pair = self.emit(f"insertelement <2 x i32> {half}, i32 {high}, i32 1")
                parts.append(self.emit(f"bitcast <2 x i32> {pair} to {scalar}"))
            return parts
        if bits == 8:
            return [self.emit(f"trunc i16 {words[0]} to i8")]
        count, parts = bits // (8 * dtype.bytes), []
        for word in words:
            type = f"<{count} x {scalar}>"
            vector = self.emit(f"bitcast i{bits} {word} to {type}")
            group = tuple(
                self.emit(f"extractelement {type} {vector}, i32 {i}") for i in range(count)
            )
            self._packed[group] = word
            parts += group
        return parts

    def pack_padded(self, value: SSAValue) -> Parts:
        """Pack any number of elements into typed i32 words, repeating the first to fill the last."""
        dtype, parts = dtype_of(value.type), self.parts[value]
        return self.pack(dtype, parts + parts[:1] * (-len(parts) % max(1, 4 // dtype.bytes)))

    def unpack_padded(self, type: Attribute, words: Parts) -> Parts:
        dtype = dtype_of(type)
        return self.unpack(dtype, words, 4 * len(words) // dtype.bytes)[: length_of(type)]

    @staticmethod
    def fills_words(type: Attribute) -> bool:
        dtype = dtype_of(type)
        return dtype.bits in (4, 8, 16) and length_of(type) * dtype.bytes % 4 == 0

    def to_iter_arg(self, value: SSAValue) -> tuple[str, Parts]:
        if not self.fills_words(value.type):
            return super().to_iter_arg(value)
        return "i32", [
            word.split()[1] for word in self.pack(dtype_of(value.type), self.parts[value])
        ]

    def from_iter_arg(self, type: Attribute, carried: Parts) -> Parts:
        return (
            self.unpack(dtype_of(type), carried, length_of(type))
            if self.fills_words(type)
            else carried
        )

    def registers(self, value: SSAValue) -> Parts:
        type, parts = self.to_iter_arg(value)
        return [f"{type} {part}" for part in parts]

    def simt_reinterpret(self, op: simt.ReinterpretOp) -> Parts:
        words = self.pack(dtype_of(op.value.type), self.parts[op.value])
        type = op.result.type
        return self.unpack(dtype_of(type), [word.split()[1] for word in words], length_of(type))

    def vector_broadcast(self, op: Operation) -> Parts:
        return self.parts[op.operands[0]] * length_of(op.results[0].type)

    def vector_shuffle(self, op: vector.ShuffleOp | vector.ExtractOp) -> Parts:
        parts = [part for value in op.operands for part in self.parts[value]]
        return [parts[i] for i in arithmetic.shuffle_mask(op)]

    vector_extract = vector_shuffle

    # ---- Across a warp

    def emit_shuffle_xor(self, word: str, lane_mask: int) -> str:
        """Fetch a typed i32 from lane `lane ^ lane_mask`."""
        raise NotImplementedError

    def simt_shuffle_xor(self, op: simt.ShuffleXorOp) -> Parts:
        words = [self.emit_shuffle_xor(word, op.lane_mask) for word in self.pack_padded(op.value)]
        return self.unpack_padded(op.value.type, words)

    def emit_mma(self, instruction: MmaInstruction, a: Parts, b: Parts, c: Parts) -> Parts:
        """Emit one matrix instruction. `a` and `b` are typed words, and `c` is elements."""
        raise NotImplementedError

    def simt_mma(self, op: simt.MmaOp) -> Parts:
        instruction = self.gpu.find_instruction(op.instruction)
        assert instruction is not None

        def split(value: SSAValue, size: int) -> list[Parts]:
            return [self.parts[value][i : i + size] for i in range(0, len(self.parts[value]), size)]

        lefts, rights = (
            [self.pack(instruction.inputs, piece) for piece in split(value, fragment.elements)]
            for value, fragment in ((op.a, instruction.a), (op.b, instruction.b))
        )
        sums = iter(split(op.accumulator, instruction.d.elements))
        return [
            x for a in lefts for b in rights for x in self.emit_mma(instruction, a, b, next(sums))
        ]

    # ---- Memory

    def simt_scratch(self, op: simt.ScratchOp) -> Parts:
        return [self.emit(f"getelementptr i8, ptr addrspace(3) @scratch, i32 {op.offset}")]

    def pointer(self, buffer: SSAValue, *indices: str) -> str:
        type, pointer = (
            f"ptr addrspace({3 if simt.is_scratch(buffer) else 1})",
            self.parts[buffer][0],
        )
        for index in indices:
            pointer = self.emit(
                f"getelementptr {self.part_type(buffer.type)}, {type} {pointer}, {index}"
            )
        return f"{type} {pointer}"

    def list_runs(
        self, op: simt.LoadOp | simt.StoreOp | simt.AsyncCopyOp | simt.DirectLoadOp
    ) -> list[tuple[tuple[str, str], str | None]]:
        """Return each run's indices and its typed mask."""
        indices, masks = self.typed(op.index), self.typed(op.mask) if op.mask else [None]
        return [
            ((indices[r % len(indices)], f"i64 {offset}"), masks[r % len(masks)])
            for r, offset in enumerate(op.offsets)
        ]
