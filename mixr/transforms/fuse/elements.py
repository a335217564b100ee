"""One element of a value, as a scalar expression of what is in memory.

Each op says how its elements follow from its operands' (see `dialects/interfaces.py`). This file
decides which values a kernel computes and which it loads, and where it must round them.
"""

from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from mixr.algebra.index import Expr, Predicate, Var
from mixr.algebra.scalar import Scalar, constant
from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import Coordinates, ElementLowering, IndexMapping, OwnKernel
from mixr.dialects.migraphx.views import unbroadcast
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error
from mixr.transforms.fuse import costs
from mixr.transforms.fuse.graph import Anchor, Graph
from mixr.transforms.fuse.numerics import is_shared
from mixr.transforms.fuse.scalar_rounding import is_widened, may_be_product, round_to


def axes_of(shape: tuple[int, ...], prefix: str = "a") -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{i}", n) for i, n in enumerate(shape))


def coordinates(axes: tuple[Var, ...]) -> Coordinates:
    return tuple(axis.expr for axis in axes)


def is_anchor(op: mx.TensorOp) -> bool:
    anchors = isinstance(op, mx.ContractionOp | OwnKernel)
    return anchors and all(type.count != 0 for type in (op.type, *op.inputs))


def _only_dequantizes(op: mx.TensorOp) -> bool:
    """Tell whether an op only turns bytes into floats, so that the kernel that reads it should do that."""
    if not isinstance(op, mx.ConvertOp | mx.DequantizeLinearOp) or op.type.dtype.bits <= 8:
        return False
    steps = op, op.input.owner
    return any(isinstance(x, mx.DequantizeLinearOp) and x.inputs[0].dtype.bits <= 8 for x in steps)


def _is_stored_narrow(op: mx.TensorOp, anchor: Anchor) -> bool:
    """Tell whether an op only widens a value, so that the kernel that reads it should do that.

    A sum that is not yet rounded stays wide, except for an image so large that its bytes matter.
    """
    if not isinstance(op, mx.ConvertOp) or op.type.dtype.bits <= op.inputs[0].dtype.bits:
        return False
    is_large_image = isinstance(anchor.op, mx.AnyConvolutionOp) and costs.is_large(op.inputs[0])
    return op.input not in anchor.provides or is_large_image


class Elements:
    """This `ElementSource` expands values for one kernel.

    It computes the values placed in `anchor`, those in `inline`, and free ones; it loads the
    rest. Free values that take a reduction are computed only if it `reduces`. If it
    `always_contracts`, any product in an attention's score may be fused into an addition.
    """

    def __init__(
        self,
        graph: Graph,
        anchor: Anchor | None = None,
        inline: Collection[SSAValue] = (),
        reduces: bool = False,
        always_contracts: bool = False,
    ):
        self.graph, self.anchor, self.inline, self.reduces = graph, anchor, inline, reduces
        self.known: dict[tuple[SSAValue, Coordinates, Predicate], Scalar] = {}
        self.always_contracts = always_contracts
        self.computed: dict[SSAValue, Scalar] = {}
        self._wide: set[SSAValue] = set()

    def of(self, value: SSAValue, at: Coordinates, when: Predicate = ()) -> Scalar:
        """Return the element `at`. Where `when` fails, `at` may be out of range and is not read."""
        fused = self.graph.fused.get(value)
        if fused and fused.anchor is self.anchor:
            if value in fused.anchor.provides:
                return self._round(value, fused.anchor.provides[value][0])
            at, when = fused.at, fused.predicate
        key = value, at, when
        if key not in self.known:
            op = value.owner
            if isinstance(op, mx.TensorOp) and self._computes(op):
                element = self._round(value, self._compute(op, at, when))
                self.known[key] = self.computed[value] = element
                self.graph.wide_uses.update((v, op) for v in op.operands if v in self._wide)
            else:
                self.known[key] = self.graph.get_buffer(value).load(at, when)
        return self.known[key]

    def bind_axes(self, op: mx.TensorOp, extents: Sequence[int]) -> tuple[Var, ...]:
        return self.graph.make_bound_axes(op, list(extents))

    def read_literal(self, op: mx.LiteralOp, at: Coordinates, when: Predicate) -> Scalar:
        return self.graph.get_literal(op).read(at, when)

    def read_factor(self, value: SSAValue, at: Coordinates, when: Predicate) -> Scalar:
        source = self
        if self.always_contracts and value not in self.inline:  # It is Q, K or V.
            source = Elements(self.graph, inline=self.inline)
        element = source.of(value, at, when)
        self._wide |= source._wide
        return element

    def read_gathered(self, value: SSAValue, at: Coordinates, when: Predicate) -> Scalar:
        source = Elements(self.graph)
        element = source.of(value, at, when)
        self._wide |= source._wide & {value}
        return element

    def read_terms(
        self, op: mx.TensorOp, along: Sequence[int], at: Coordinates, when: Predicate
    ) -> tuple[tuple[Var, ...], Scalar]:
        """If an earlier kernel began the reduction, the terms are its partial results."""
        (value,) = op.operands
        partials = None if value in self.inline else self.graph.partials.get(op)
        shape = partials.type.shape if partials else op.inputs[0].shape
        axes = self.bind_axes(op, [shape[axis] for axis in along])
        moving = dict(zip(along, coordinates(axes)))
        each = tuple(moving.get(axis, c) for axis, c in enumerate(at))
        return axes, partials.load(each, when) if partials else self.of(value, each, when)

    def find_counted_position(self, op: mx.GatherOp, at: Coordinates) -> Expr | None:
        return self.graph.find_affine_position(op, at)

    def _round(self, value: SSAValue, element: Scalar) -> Scalar:
        """Round an element that was just computed, if its uses could tell."""
        dtype = mx.shaped(value).dtype
        if not dtype.is_narrow_float or isinstance(value.owner, mx.LiteralOp):
            return element
        if value in self.graph.numerics.rounded:
            return round_to(element, dtype)
        if not is_widened(element, dtype):
            self._wide.add(value)
        return element

    def _computes(self, op: mx.TensorOp) -> bool:
        value, graph = op.result, self.graph
        if value in self.inline:
            return True
        if value in graph.stored:
            return False
        if isinstance(op, mx.ViewOp) or _only_dequantizes(op):
            return True
        if fused := graph.fused.get(value):
            return fused.anchor is self.anchor or _is_stored_narrow(op, fused.anchor)
        return self.reduces or value not in graph.reduced

    def _compute(self, op: mx.TensorOp, at: Coordinates, when: Predicate) -> Scalar:
        if op.type.count == 0:
            return constant(op.type.dtype.computed, 0)
        if isinstance(op, mx.ElementwiseOp):
            operands = zip(op.operands, op.inputs)
            args = [self.of(v, unbroadcast(at, type.shape), when) for v, type in operands]
            if self._must_be_exact(op, args):
                return op.lower_exactly(*args)
            return op.lower_scalar(*args)
        if isinstance(op, IndexMapping):
            return self.of(op.operands[0], op.to_operand(at), when)
        if isinstance(op, ElementLowering):
            return op.lower_element(self, at, when)
        raise Error(f"{op.name} cannot be fused; run the pass decompose first", location_of(op))

    def _must_be_exact(self, op: mx.ElementwiseOp, args: list[Scalar]) -> bool:
        """Return whether a use could tell that an op took a shortcut."""
        value, numerics = op.result, self.graph.numerics
        if not isinstance(op, mx.AddOp):
            divides = isinstance(op, mx.DivOp | mx.RecipOp)
            return value in numerics.decisive or (divides and value in numerics.near_edges)
        products = [v for v, x in zip(op.operands, args) if may_be_product(x)]
        if not products or self.always_contracts:
            return False
        # A back end contracts where it sees fit, which may be in only one of two kernels.
        is_compared = value in numerics.decisive or value in self.graph.compared
        return is_compared or value in self.graph.recomputed or any(map(is_shared, products))
