"""These tables describe the matrix instructions that a warp runs from registers: D = A B + C.

They are NVIDIA's mma.sync, and AMD's MFMA and WMMA. A fragment is the part of a matrix that the lanes
hold, and its layout is linear in the bits of the lane's and the element's numbers.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from mixr.dtypes import DTYPES, DType, bf16, f16, f32, i8, i32

BLOCK_SCALE = DTYPES["f8E8M0FNU"]
"""A scaled instruction's scales have this type."""
E4M3, E5M2 = DTYPES["f8E4M3FN"], DTYPES["f8E5M2"]


class BitStep(NamedTuple):
    """Setting one bit of a lane's or an element's number moves so far along an axis."""

    axis: str
    by: int


def _parse_steps(text: str) -> tuple[BitStep, ...]:
    return tuple(BitStep(word[0], int(word[1:] or 0)) for word in text.split())


def extract_bits(number: Any, steps: tuple[BitStep, ...], axis: str) -> Any:
    """Return those bits of a lane's or an element's number that move along an axis, side by side."""
    bits = [bit for bit, step in enumerate(steps) if step.axis == axis]
    return sum((number // (1 << bit) % 2 * (1 << i) for i, bit in enumerate(bits)), number * 0)


@dataclass(frozen=True)
class Fragment:
    """A fragment layout says which entries of a matrix each lane holds.

    Each step is taken when one bit of the element's or the lane's number is set, lowest bit first.
    In "k1 m8 -", bit 0 adds 1 to k, bit 1 adds 8 to m, and bit 2 changes nothing: it is a copy.
    """

    element: tuple[BitStep, ...]
    lane: tuple[BitStep, ...]

    @staticmethod
    def parse(element: str, lane: str) -> "Fragment":
        return Fragment(_parse_steps(element), _parse_steps(lane))

    @property
    def elements(self) -> int:
        return 1 << len(self.element)

    def locate(self, axis: str, lane: Any, element: Any) -> Any:
        """Return a coordinate of a lane's element. The numbers may be arrays or index expressions."""
        numbered = (lane, self.lane), (element, self.element)
        return sum(
            number // (1 << bit) % 2 * step.by
            for number, steps in numbered
            for bit, step in enumerate(steps)
            if step.axis == axis
        )

    def steps(self, axis: str) -> tuple[list[int], list[int]]:
        """Return the steps along one axis that the element's bits take, and those of the lane's."""
        element = [step.by for step in self.element if step.axis == axis]
        lane = [step.by for step in self.lane if step.axis == axis]
        return element, lane

    def extent(self, axis: str) -> int:
        steps = sorted(sum(self.steps(axis), []))
        assert steps == [1 << i for i in range(len(steps))], f"{self} does not cover {axis} once"
        return 1 << len(steps)


@dataclass(frozen=True)
class MmaInstruction:
    """This is one matrix instruction. `name` is that of PTX, or the LLVM intrinsic after `llvm.amdgcn.`.

    Where one intrinsic takes several formats, the name ends with the format.
    """

    name: str
    inputs: DType
    a: Fragment
    b: Fragment
    d: Fragment
    tf32: bool = False
    """A tf32 instruction reads only 10 bits of the fraction of an f32."""
    flushes: bool = False
    """If this is set, subnormal inputs and outputs become zero."""
    rounding: str = "fused"
    """A `fused` sum rounds once, a `chained` one after each term, and a `floored` one also drops
    low bits downward."""
    is_scaled: bool = False
    """If this is set, each lane gives a scale for its elements of A, and one for those of B."""

    def __post_init__(self) -> None:
        assert (self.a.extent("m"), self.b.extent("n")) == self.shape[:2]
        assert self.a.steps("k") == self.b.steps("k"), "a schedule may reorder k alike in both"

    @property
    def accumulator(self) -> DType:
        return f32 if self.inputs.is_float else i32

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.d.extent("m"), self.d.extent("n"), self.a.extent("k")


def _count_up(axis: str, first: int, end: int) -> str:
    """Return the steps of the bits that count from `first` up to `end`."""
    return " ".join(
        f"{axis}{1 << bit}" for bit in range(int(math.log2(first)), int(math.log2(end)))
    )


def _mma_sync(inputs: DType, name: str) -> MmaInstruction:
    """Describe mma.sync, after the PTX ISA: "Matrix Fragments for mma.m16n8k8", "k16" and "k32"."""
    word = 4 // inputs.bytes  # A register holds this many elements.
    acc = "f32" if inputs.is_float else "s32"
    elements, lanes = _count_up("k", 1, word), _count_up("k", word, 4 * word)
    return MmaInstruction(
        f"mma.sync.aligned.m16n8k{8 * word}.row.col.{acc}.{name}.{name}.{acc}",
        inputs,
        a=Fragment.parse(f"{elements} m8 k{4 * word}", f"{lanes} m1 m2 m4"),
        b=Fragment.parse(f"{elements} k{4 * word}", f"{lanes} n1 n2 n4"),
        d=Fragment.parse("n1 m8", "n2 n4 m1 m2 m4"),
        tf32=inputs is f32,
    )


def _mfma(name: str, inputs: DType, k: int, **numerics: Any) -> MmaInstruction:
    """Describe a 16 x 16 x k MFMA, after the CDNA ISA guides: "Matrix Arithmetic Instructions"."""
    elements, lanes = _count_up("k", 1, k // 4), _count_up("k", k // 4, k)
    a, b = (Fragment.parse(elements, f"{_count_up(axis, 1, 16)} {lanes}") for axis in "mn")
    d = Fragment.parse("m1 m2", "n1 n2 n4 n8 m4 m8")
    return MmaInstruction(f"mfma.{name}", inputs, a, b, d, **numerics)


def _wmma(name: str, inputs: DType, elements: str, half: str, d: Fragment) -> MmaInstruction:
    """Describe a WMMA of 32 lanes, after the RDNA ISA guides: "Wave Matrix Multiply Accumulate"."""
    a, b = (Fragment.parse(elements, f"{_count_up(axis, 1, 16)} {half}") for axis in "mn")
    return MmaInstruction(f"wmma.{name}", inputs, a, b, d)


AMPERE = _mma_sync(f16, "f16"), _mma_sync(bf16, "bf16"), _mma_sync(i8, "s8"), _mma_sync(f32, "tf32")
TURING = (
    MmaInstruction(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32",
        f16,
        a=Fragment.parse("k1 m8", "k2 k4 m1 m2 m4"),
        b=Fragment.parse("k1", "k2 k4 n1 n2 n4"),
        d=Fragment.parse("n1 m8", "n2 n4 m1 m2 m4"),
    ),
    MmaInstruction(
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32",
        i8,
        a=Fragment.parse("k1 k2", "k4 k8 m1 m2 m4"),
        b=Fragment.parse("k1 k2", "k4 k8 n1 n2 n4"),
        d=Fragment.parse("n1", "n2 n4 m1 m2 m4"),
    ),
)

_MFMA_F32 = _mfma("f32.16x16x4f32", f32, 4, rounding="chained")
CDNA1 = (
    _mfma("f32.16x16x16f16", f16, 16),
    _mfma("f32.16x16x8bf16", bf16, 8),
    _mfma("i32.16x16x16i8", i8, 16),
    _MFMA_F32,
)
CDNA2 = (
    _mfma("f32.16x16x16f16", f16, 16, flushes=True),
    _mfma("f32.16x16x16bf16.1k", bf16, 16, flushes=True),
    _mfma("i32.16x16x16i8", i8, 16),
    _MFMA_F32,
)
CDNA3 = (
    _mfma("f32.16x16x16f16", f16, 16, rounding="floored"),
    _mfma("f32.16x16x16bf16.1k", bf16, 16, rounding="floored"),
    _mfma("i32.16x16x32.i8", i8, 32),
    _mfma("f32.16x16x32.fp8.fp8", DTYPES["f8E4M3FNUZ"], 32, rounding="floored"),
    _mfma("f32.16x16x32.bf8.bf8", DTYPES["f8E5M2FNUZ"], 32, rounding="floored"),
    _mfma("f32.16x16x8.xf32", f32, 8, tf32=True, rounding="floored"),
    _MFMA_F32,
)
CDNA4 = (
    _mfma("f32.16x16x32.f16", f16, 32),
    _mfma("f32.16x16x32.bf16", bf16, 32),
    _mfma("i32.16x16x64.i8", i8, 64),
    # Without scales, any order of k that both operands share gives the same sum.
    _mfma("scale.f32.16x16x128.f8f6f4.fp8", E4M3, 128),
    _mfma("scale.f32.16x16x128.f8f6f4.bf8", E5M2, 128),
    _mfma("scale.f32.16x16x128.f8f6f4.fp4", DTYPES["f4E2M1FN"], 128, is_scaled=True),
    _MFMA_F32,
)

_WMMAS = ("f32.16x16x16.f16", f16), ("f32.16x16x16.bf16", bf16), ("i32.16x16x16.iu8", i8)
RDNA3 = tuple(
    _wmma(name, inputs, "k1 k2 k4 k8", "-", Fragment.parse("m2 m4 m8", "n1 n2 n4 n8 m1"))
    for name, inputs in _WMMAS
)
RDNA4 = tuple(
    _wmma(
        name,
        inputs,
        *(("k1 k2 k8", "k4") if inputs.bits == 16 else ("k1 k2 k4", "k8")),
        Fragment.parse("m1 m2 m4", "n1 n2 n4 n8 m8"),
    )
    for name, inputs in (*_WMMAS, ("f32.16x16x16.fp8.fp8", E4M3), ("f32.16x16x16.bf8.bf8", E5M2))
)
