"""What all migraphx ops share: rocMLIR's syntax, and a verifier that calls the shape rule."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import Any, Self

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import IRDLOperation, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.rewriter import Rewriter
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from mixr.algebra import sizes
from mixr.dialects.interfaces import Evaluable
from mixr.dialects.migraphx.shaped import Shaped, shaped
from mixr.dialects.migraphx.traits import Discontinuous, DomainEdge
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dialects.syntax import (
    attr_value,
    create_op,
    get_attr,
    parse_list,
    print_settings,
    to_attr,
)
from mixr.dialects.typed_op import require as require
from mixr.support.errors import Error

Ints = ArrayAttr[IntegerAttr]
AnySize = IntegerAttr | SymbolicSizeAttr
Sizes = ArrayAttr[AnySize]


class TensorOp(IRDLOperation, Evaluable):
    """An op of the graph, written `%r = migraphx.op %a, %b {attributes} : A, B -> R`.

    Unknown attributes are kept. Older files put the operands and their types in parentheses.
    """

    result = result_def(Shaped)
    traits = traits_def(Pure())

    @classmethod
    def make(
        cls, operands: Sequence[SSAValue], results: Sequence[Attribute], /, **settings: Any
    ) -> Self:
        """Build an op from plain Python settings. Those that are None or False are left out."""
        given = {k: to_attr(v) for k, v in settings.items() if v is not None and v is not False}
        return create_op(cls, operands, results, given)

    @classmethod
    def build_inferred(cls, operands: Sequence[SSAValue], hint: Shaped, **settings: Any) -> Self:
        """Build an op with the type that its rule infers. `hint` has what the rule leaves open."""
        op = cls.make(operands, [hint], **settings)
        try:
            if (inferred := op.infer()) != hint:
                Rewriter.replace_value_with_new_type(op.result, inferred)
        except VerifyException as error:
            raise Error(f"{op.name} {error}") from None
        return op

    @classmethod
    def build_checked(cls, operands: Sequence[SSAValue], hint: Shaped, **settings: Any) -> Self:
        """Do as `build_inferred`, for operands and attributes that may be missing or misnamed."""
        draft = cls.make(operands, [hint], **settings)
        try:
            cls.get_irdl_definition().verify(draft)
        except VerifyException as error:
            raise Error(f"{cls.name}: {str(error).splitlines()[0]}") from None
        finally:
            draft.drop_all_references()
        return cls.build_inferred(operands, hint, **settings)

    @staticmethod
    def arrow() -> str:
        return "->"

    @property
    def type(self) -> Shaped:
        return shaped(self.result)

    @property
    def inputs(self) -> list[Shaped]:
        return [shaped(operand) for operand in self.operands]

    @property
    def kind(self) -> str:
        """The op's name without its dialect's."""
        return self.name.partition(".")[2]

    @property
    def is_tf32(self) -> bool:
        """This says whether it is a convert that rounds to tf32, or a contraction that multiplies in it."""
        return get_attr(self, "precision") == "tf32"

    @property
    def num_terms(self) -> int:
        """This says how many terms each element of the result adds up or multiplies, at most."""
        return 1

    @property
    def discontinuous_operands(self) -> list[SSAValue]:
        """The float operands whose last bit can change the result by a whole step."""
        return self.float_operands if self.has_trait(Discontinuous) else []

    @property
    def float_operands(self) -> list[SSAValue]:
        return [value for value in self.operands if shaped(value).dtype.is_float]

    @property
    def domain_edge(self) -> SSAValue | None:
        """The operand that can leave the op's domain, as a root's or a divisor can."""
        edge = self.get_trait(DomainEdge)
        return None if edge is None else self.operands[edge.operand]

    def list_equal_lengths(self) -> Iterable[tuple[int, int]]:
        """Return the pairs of lengths that the shape rule needs to be equal. That gives each `?` a name."""
        return ()

    def list_requirements(self) -> Iterable[int]:
        """Return the sizes that the op needs to be at least 0.

        With symbols, the shape rule refuses only what can never hold, and each call checks the rest.
        """
        return ()

    def infer(self) -> Shaped:
        """Return the result's type, or raise VerifyException if operands or attributes don't fit."""
        raise NotImplementedError

    def verify_(self) -> None:
        for type in self.inputs:
            require(not type.is_dynamic, f"needs a name for each `?`, but has {type}")
        # Strides of intermediates are often stale in real files, so they are not compared.
        expected = self.infer()
        require(
            (expected.shape, expected.dtype) == (self.type.shape, self.type.dtype),
            f"gives {expected.brief}, but its result is declared as {self.type.brief}",
        )
        require(not self.type.is_dynamic, f"needs a name for each `?`, but gives {self.type}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        operands = parse_list(parser, parser.parse_unresolved_operand)
        settings = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types = parse_list(parser, lambda: parse_type(parser))
        if not parser.parse_optional_punctuation("->"):
            parser.parse_characters(cls.arrow())
        result = parse_type(parser)
        return cls.make(parser.resolve_operands(operands, types, start), [result], **settings)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        print_settings(printer, {**self.attributes, **self.properties})
        printer.print_string(" : ")
        printer.print_list(self.inputs, lambda type: type.print_parameters(printer))
        printer.print_string(f" {self.arrow()} ")
        self.type.print_parameters(printer)


def parse_type(parser: Parser) -> Attribute:
    """Parse a type in full, or in the short form `<2x3xf32, 3x1>`."""
    return parser.parse_optional_type() or Shaped.new(Shaped.parse_parameters(parser))


def require_same_dtype(*types: Shaped) -> None:
    require(
        len({type.dtype for type in types}) == 1,
        f"needs one element type, but has {' and '.join(type.brief for type in types)}",
    )


def require_same_shape(*types: Shaped) -> None:
    require(
        len({type.shape for type in types}) == 1,
        f"needs equal shapes, but has {' and '.join(type.brief for type in types)}",
    )


def broadcast_shapes(types: Sequence[Shaped]) -> tuple[int, ...]:
    """Return the shape to which axes of length 1, and missing leading axes, repeat."""
    axes = zip_longest(*(reversed(type.shape) for type in types), fillvalue=1)
    lengths = [set(axis) - {1} or {1} for axis in axes]
    if any(len(each) > 1 for each in lengths):
        shapes = " and ".join(type.brief for type in types)
        raise VerifyException(f"cannot broadcast {shapes} to one shape")
    return tuple(n for (n,) in reversed(lengths))


def pair_broadcast_lengths(types: Sequence[Shaped]) -> Iterator[tuple[int, int]]:
    """Yield the lengths that must be equal for some shapes to broadcast to one."""
    for axis in zip_longest(*(reversed(type.shape) for type in types), fillvalue=1):
        yield from pairwise(n for n in axis if n != 1)


def normalize_axis(axis: int | IntegerAttr, type: Shaped) -> int:
    """Count an axis from the front. A negative one counts from the back."""
    axis = axis if isinstance(axis, int) else int(attr_value(axis))
    require(-type.rank <= axis < type.rank, f"names axis {axis}, which {type.brief} does not have")
    return axis % type.rank


def read_ints(attribute: Ints | Sizes) -> tuple[int, ...]:
    return attr_value(attribute)


def is_negative(*values: int) -> bool:
    """Tell whether any of some sizes is below 0, whatever the values of its symbols."""
    return any(sizes.is_below(n, 0) for n in values)


def has_fixed_strides(value: SSAValue) -> bool:
    """Return whether a signature fixes a value's strides, because it is returned or passed to a call."""
    return any(not isinstance(use.operation, TensorOp) for use in value.uses)
