"""The type `!migraphx.shaped<2x3xf32, 3x1>`: lengths, element type, and strides in elements.

A length or a stride may be a symbolic size, as in `<[batch]x[n]xf32, [n]x1>`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache

from xdsl.dialects.builtin import ArrayAttr, IntAttr
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mixr.algebra import sizes
from mixr.algebra.index import packed_strides
from mixr.algebra.sizes import Size
from mixr.dialects.sizes import parse_optional_bracketed, substitute_loosely
from mixr.dialects.syntax import cache_by_identity, dtype_of, type_of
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
        shape = tuple(map(sizes.as_length, shape))
        return _build_shaped(
            shape,
            dtype_named(dtype),
            packed_strides(shape) if strides is None else tuple(strides),
        )

    @property
    @cache_by_identity
    def shape(self) -> tuple[int, ...]:
        return tuple(n.data for n in self.lengths.data)

    @property
    @cache_by_identity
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
    @cache_by_identity
    def size(self) -> int:
        """The length of the flat buffer. As in rocMLIR, the gap after the last row counts."""
        if self.count == 0:
            return 0
        axes = self._axes_by_stride
        last = sum(stride * (n - 1) for stride, n in axes)
        return sizes.maximum(last + 1, math.prod(axes[-1] if axes else ()))

    @property
    def _axes_by_stride(self) -> list[tuple[int, int]]:
        def measure(size: int) -> tuple[int, int]:
            return sizes.measure_magnitude(size), sizes.find_degree(size)

        return sorted(zip(self.strides, self.shape), key=lambda axis: tuple(map(measure, axis)))

    @property
    def overlaps(self) -> bool:
        """This says whether two elements may share an address, other than along a stride of 0."""
        return not all(map(sizes.is_nonnegative, self.list_gaps()))

    def lies_as(self, other: Shaped) -> bool:
        """Tell whether another type has the same elements at the same offsets."""
        steps = zip(self.shape, self.strides, other.strides)
        is_same_tensor = (self.shape, self.dtype) == (other.shape, other.dtype)
        return is_same_tensor and all(a == b or n == 1 for n, a, b in steps)

    def list_gaps(self) -> Iterator[int]:
        """Yield the elements that each axis skips, beyond those that the smaller strides reach."""
        if self.is_symbolic and self.is_packed:
            return
        reach = 0
        for stride, n in self._axes_by_stride:
            if stride != 0 and n not in (0, 1):
                yield stride - reach - 1
                reach += stride * (n - 1)

    @property
    @cache_by_identity
    def is_packed(self) -> bool:
        return self.strides == packed_strides(self.shape)

    def substitute(self, values: sizes.Values) -> Shaped:
        """Return the type at some values of its symbols. A length may become 0, but not negative."""
        if not self.is_symbolic:
            return self

        def substitute_all(each: Sequence[int], kind: str) -> list[int]:
            found = [substitute_loosely(n, values) for n in each]
            for old, new in zip(each, found):
                if sizes.is_below(new, 0) and not _is_unnamed(old):
                    raise sizes.Unfit(f"the {kind} {old} of {self.brief} would be {new}")
            return found

        shape = substitute_all(self.shape, "length")
        strides = None if self.is_packed else substitute_all(self.strides, "stride")
        return Shaped.of(shape, self.dtype, strides)

    @property
    @cache_by_identity
    def brief(self) -> str:
        """The lengths and the element type, such as 2x3xf32."""
        return "".join(f"{_format_size(n)}x" for n in self.shape) + str(self.element)

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        start = parser.pos
        with parser.in_angle_brackets():
            shape, element = _parse_lengths(parser)
            strides = _parse_strides(parser) if parser.parse_optional_punctuation(",") else []
        if len(shape) != len(strides):
            parser.raise_error(
                f"a shaped type needs one stride an axis, but has {len(shape)} lengths "
                f"and {len(strides)} strides",
                start,
            )
        if str(element) not in DTYPES or str(element) == "i1":
            parser.raise_error(f"{element} is not an element type of the migraphx dialect", start)
        try:
            return Shaped.of(shape, DTYPES[str(element)], strides).parameters
        except Error as error:
            parser.raise_error(error.message, start)

    @property
    def is_dynamic(self) -> bool:
        """This says whether a length or a stride is `?`, which is open and has no name."""
        return any(map(_is_unnamed, self.shape + self.strides))

    @property
    def is_symbolic(self) -> bool:
        return sizes.is_symbolic(*self.shape, *self.strides)

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(self._format_parameters())

    @cache_by_identity
    def _format_parameters(self) -> str:
        strides = "x".join(map(_format_size, self.strides))
        return f"<{self.brief}, {strides}>" if strides else f"<{self.brief}>"


@lru_cache(maxsize=4096)
def _build_shaped(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> Shaped:
    limits.RANK.check(len(shape), "a tensor")
    least = [max(int(sizes.estimate(n, lambda _: 1)), 1) for n in shape]
    least_strides = (int(sizes.estimate(stride, lambda _: 1)) for stride in strides)
    count, span = math.prod(least), max(map(operator.mul, least_strides, least), default=0)
    limits.ELEMENTS.check(max(count, span), f"a tensor of shape {list(shape)}, with any gaps,")
    lengths, steps = (
        ArrayAttr(IntAttr(n if isinstance(n, Size) else int(n)) for n in values)
        for values in (shape, strides)
    )
    return Shaped(lengths, type_of(dtype), steps)


def _is_unnamed(n: int) -> bool:
    return not isinstance(n, Size) and n < 0


def _format_size(n: int) -> str:
    return "?" if _is_unnamed(n) else str(n)


def _parse_lengths(parser: AttrParser) -> tuple[list[int], Attribute]:
    lengths: list[int] = []
    while True:
        run = _parse_run(parser)
        if not run:
            return lengths, parser.expect(parser.parse_optional_type, "Expected shape type.")
        lengths += run
        parser.parse_shape_delimiter()


def _parse_strides(parser: AttrParser) -> list[int]:
    strides = _parse_run(parser)
    while strides and parser.lexer.input.at(parser.pos) == "x":
        parser.parse_shape_delimiter()
        strides += _parse_run(parser) or [parser.parse_shape_dimension()]
    return strides


def _parse_run(parser: AttrParser) -> list[int]:
    """Parse one symbolic size, or else all the numbers that come next."""
    start = parser.pos
    if (size := parse_optional_bracketed(parser)) is None:
        return parser.parse_dimension_list()
    if sizes.is_below(size, 0):
        parser.raise_error(f"a size cannot be negative, and this one is {size}", start)
    return [size]


def shaped(value: SSAValue) -> Shaped:
    assert isinstance(value.type, Shaped)
    return value.type
