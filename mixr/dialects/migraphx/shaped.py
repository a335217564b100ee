"""The type `!migraphx.shaped<2x3xf32, 3x1>`: lengths, element type, and strides in elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from xdsl.dialects.builtin import ArrayAttr, IntAttr
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mixr.algebra.index import packed_strides
from mixr.dialects.syntax import dtype_of, type_of
from mixr.dtypes import DTYPES, DType, dtype_named
from mixr.support import limits
from mixr.support.errors import Error


@irdl_attr_definition
class Shaped(ParametrizedAttribute, TypeAttribute):
    name = "migraphx.shaped"

    lengths: ArrayAttr[IntAttr]
    element: Attribute
    steps: ArrayAttr[IntAttr]

    @staticmethod
    def of(
        shape: Sequence[int], dtype: DType | str, strides: Sequence[int] | None = None
    ) -> Shaped:
        """Return the type. Without strides it is the standard shape: packed and row-major."""
        return _build_shaped(
            tuple(shape),
            dtype_named(dtype),
            packed_strides(shape) if strides is None else tuple(strides),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n.data for n in self.lengths.data)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(n.data for n in self.steps.data)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.element)

    @property
    def rank(self) -> int:
        return len(self.lengths)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """The length of the flat buffer. As in rocMLIR, the gap after the last row counts."""
        if not self.count:
            return 0
        axes = list(zip(self.strides, self.shape))
        last = sum(stride * (n - 1) for stride, n in axes)
        return max(last + 1, math.prod(max(axes, default=(1, 1))))

    @property
    def overlaps(self) -> bool:
        """This says whether two elements may share an address, other than along a stride of 0."""
        reach = 0
        for stride, n in sorted(zip(self.strides, self.shape)):
            if stride and n > 1:
                if stride <= reach:
                    return True
                reach += stride * (n - 1)
        return False

    @property
    def brief(self) -> str:
        """The lengths and the element type, such as 2x3xf32."""
        return "".join(f"{n}x" for n in self.shape) + str(self.element)

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        start = parser.pos
        with parser.in_angle_brackets():
            shape, element = parser.parse_ranked_shape()
            strides = (
                parser.parse_dimension_list() if parser.parse_optional_punctuation(",") else []
            )
        if len(shape) != len(strides):
            parser.raise_error(
                f"a shaped type needs one stride an axis, but has {len(shape)} lengths "
                f"and {len(strides)} strides",
                start,
            )
        if str(element) not in DTYPES or str(element) == "i1":
            parser.raise_error(f"{element} is not an element type of the migraphx dialect", start)
        try:
            return _build_shaped(tuple(shape), DTYPES[str(element)], tuple(strides)).parameters
        except Error as error:
            parser.raise_error(error.message, start)

    @property
    def is_dynamic(self) -> bool:
        return any(n < 0 for n in self.shape + self.strides)

    def print_parameters(self, printer: Printer) -> None:
        def text(n: int) -> str:
            return "?" if n < 0 else str(n)

        lengths = "".join(f"{text(n)}x" for n in self.shape)
        strides = "x".join(map(text, self.strides))
        layout = f", {strides}" if strides else ""
        printer.print_string(f"<{lengths}{self.element}{layout}>")


@lru_cache(maxsize=4096)
def _build_shaped(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> Shaped:
    limits.RANK.check(len(shape), "a tensor")
    count = math.prod(max(int(n), 1) for n in shape)
    span = max((int(stride) * max(int(n), 1) for stride, n in zip(strides, shape)), default=0)
    limits.ELEMENTS.check(max(count, span), f"a tensor of shape {list(shape)}, with any gaps,")
    lengths, steps = (ArrayAttr(IntAttr(int(n)) for n in values) for values in (shape, strides))
    return Shaped(lengths, type_of(dtype), steps)


def shaped(value: SSAValue) -> Shaped:
    assert isinstance(value.type, Shaped)
    return value.type
