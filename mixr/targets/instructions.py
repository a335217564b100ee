"""Matrix instructions that one warp runs from its registers: D = A B + C, with their lane layouts."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from mixr.dtypes import DTYPES, DType, bf16, f16, f32, i8, i32


class Step(NamedTuple):
    axis: str
    by: int


def _steps(text: str) -> tuple[Step, ...]:
    return tuple(Step(word[0], int(word[1:] or 0)) for word in text.split())


@dataclass(frozen=True)
class Fragment:
    """Which entries of a matrix each lane holds.

    Each step is taken when one bit of the element's or the lane's number is set, lowest bit first.
    In "k1 m8 -", bit 0 adds 1 to k, bit 1 adds 8 to m, and bit 2 changes nothing: it is a copy.
    """

    element: tuple[Step, ...]
    lane: tuple[Step, ...]

    @staticmethod
    def of(element: str, lane: str) -> "Fragment":
        return Fragment(_steps(element), _steps(lane))

    @property
    def elements(self) -> int:
        return 1 << len(self.element)

    def along(self, axis: str, lane: Any, element: Any) -> Any:
        """The coordinate that a lane's element has. They may be arrays or index expressions."""
        numbered = (lane, self.lane), (element, self.element)
        return sum(
            number // (1 << bit) % 2 * step.by
            for number, steps in numbered
            for bit, step in enumerate(steps)
            if step.axis == axis
        )

    def steps(self, axis: str) -> tuple[list[int], list[int]]:
        """Those along one axis: of the element's bits, and of the lane's."""
        element, lane = (
            [s.by for s in bits if s.axis == axis] for bits in (self.element, self.lane)
        )
        return element, lane

    def extent(self, axis: str) -> int:
        steps = sorted(sum(self.steps(axis), []))
        assert steps == [1 << i for i in range(len(steps))], f"{self} does not cover {axis} once"
        return 1 << len(steps)


@dataclass(frozen=True)
class Instruction:
    """`name` is the PTX instruction, or the LLVM intrinsic after `llvm.amdgcn.`."""

    name: str
    inputs: DType
    a: Fragment
    b: Fragment
    d: Fragment
    tf32: bool = False
    """Whether it reads only 10 bits of the fraction of an f32."""
    flushes: bool = False
    """Whether subnormal inputs and outputs become zero."""
    sums: str = "fused"
    """`fused` rounds once, `chained` after each term, and `floored` also drops low bits downward."""

    def __post_init__(self) -> None:
        assert (self.a.extent("m"), self.b.extent("n")) == self.shape[:2]
        assert self.a.steps("k") == self.b.steps("k"), "a schedule may reorder k alike in both"

    @property
    def accumulator(self) -> DType:
        return f32 if self.inputs.is_float else i32

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.d.extent("m"), self.d.extent("n"), self.a.extent("k")


def _run(axis: str, first: int, end: int) -> str:
    """The steps of the bits that count from `first` up to `end`."""
    return " ".join(
        f"{axis}{1 << bit}" for bit in range(int(math.log2(first)), int(math.log2(end)))
    )


def _mma_sync(inputs: DType, name: str) -> Instruction:
    """PTX ISA, "Matrix Fragments for mma.m16n8k8", "k16" and "k32"."""
    word, total = 4 // inputs.bytes, "f32" if inputs.is_float else "s32"
    run, lanes = _run("k", 1, word), _run("k", word, 4 * word)
    return Instruction(
        f"mma.sync.aligned.m16n8k{8 * word}.row.col.{total}.{name}.{name}.{total}",
        inputs,
        a=Fragment.of(f"{run} m8 k{4 * word}", f"{lanes} m1 m2 m4"),
        b=Fragment.of(f"{run} k{4 * word}", f"{lanes} n1 n2 n4"),
        d=Fragment.of("n1 m8", "n2 n4 m1 m2 m4"),
        tf32=inputs is f32,
    )


def _mfma(name: str, inputs: DType, depth: int, **numerics: Any) -> Instruction:
    """The CDNA ISA guides, "Matrix Arithmetic Instructions", for 16 x 16 x depth."""
    run, lanes = _run("k", 1, depth // 4), _run("k", depth // 4, depth)
    a, b = (Fragment.of(run, f"{_run(axis, 1, 16)} {lanes}") for axis in "mn")
    d = Fragment.of("m1 m2", "n1 n2 n4 n8 m4 m8")
    return Instruction(f"mfma.{name}", inputs, a, b, d, **numerics)


def _wmma(name: str, inputs: DType, elements: str, half: str, d: Fragment) -> Instruction:
    """The RDNA ISA guides, "Wave Matrix Multiply Accumulate", for 32 lanes."""
    a, b = (Fragment.of(elements, f"{_run(axis, 1, 16)} {half}") for axis in "mn")
    return Instruction(f"wmma.{name}", inputs, a, b, d)


AMPERE = _mma_sync(f16, "f16"), _mma_sync(bf16, "bf16"), _mma_sync(i8, "s8"), _mma_sync(f32, "tf32")

_MFMA_F32 = _mfma("f32.16x16x4f32", f32, 4, sums="chained")
CDNA2 = (
    _mfma("f32.16x16x16f16", f16, 16, flushes=True),
    _mfma("f32.16x16x16bf16.1k", bf16, 16, flushes=True),
    _mfma("i32.16x16x16i8", i8, 16),
    _MFMA_F32,
)
CDNA3 = (
    _mfma("f32.16x16x16f16", f16, 16, sums="floored"),
    _mfma("f32.16x16x16bf16.1k", bf16, 16, sums="floored"),
    _mfma("i32.16x16x32.i8", i8, 32),
    _mfma("f32.16x16x32.fp8.fp8", DTYPES["f8E4M3FNUZ"], 32, sums="floored"),
    _mfma("f32.16x16x32.bf8.bf8", DTYPES["f8E5M2FNUZ"], 32, sums="floored"),
    _mfma("f32.16x16x8.xf32", f32, 8, tf32=True, sums="floored"),
    _MFMA_F32,
)
CDNA4 = (
    _mfma("f32.16x16x32.f16", f16, 32),
    _mfma("f32.16x16x32.bf16", bf16, 32),
    _mfma("i32.16x16x64.i8", i8, 64),
    _MFMA_F32,
)

_WMMAS = ("f32.16x16x16.f16", f16), ("f32.16x16x16.bf16", bf16), ("i32.16x16x16.iu8", i8)
RDNA3 = tuple(
    _wmma(name, inputs, "k1 k2 k4 k8", "-", Fragment.of("m2 m4 m8", "n1 n2 n4 n8 m1"))
    for name, inputs in _WMMAS
)
RDNA4 = tuple(
    _wmma(
        name,
        inputs,
        *(("k1 k2 k8", "k4") if inputs.is_float else ("k1 k2 k4", "k8")),
        Fragment.of("m1 m2 m4", "n1 n2 n4 n8 m8"),
    )
    for name, inputs in _WMMAS
)
