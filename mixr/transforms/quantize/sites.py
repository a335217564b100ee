"""Choose the activations that are held in 8 bits, so that a chain of layers never leaves them.

Each layer's input is one. If a product's epilogue makes it, then its residual adds and its pools read
the same 8 bits, and no wide copy is stored. So are the branch that waits for such an add, and the
operand of an average pool. A value that a norm makes stays wide for its other uses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import shaped
from mixr.dialects.migraphx.base import read_ints
from mixr.dialects.migraphx.reductions import ReduceMaxOp, ReduceMeanOp, ReduceSumOp
from mixr.dialects.migraphx.views import AnyBroadcastOp, MoveOp
from mixr.transforms.quantize.layers import Key, Layer

SiteKey = tuple[Key, str]
"""This names a site by a layer, and by the part that it plays for that layer."""


@dataclass(eq=False)
class Site:
    value: SSAValue
    keys: list[SiteKey] = field(default_factory=list)
    others: list[Operation] = field(default_factory=list)
    """Besides the layers, these ops read the rounded value."""
    is_exclusive: bool = True
    """This says whether nothing reads the wide value."""
    is_padded: bool = False
    """A convolution pads it. A zero point would then need a correction for each pixel."""


def strip_layout(value: SSAValue) -> SSAValue:
    """Return a value as it was before any transposes and reshapes."""
    while isinstance(value.owner, mx.TransposeOp | mx.ReshapeOp):
        value = value.owner.input
    return value


def list_moved(op: Operation) -> Sequence[SSAValue]:
    """List the operands that an op only moves or takes maxima of, which rounding commutes with."""
    if isinstance(op, mx.ConcatOp | mx.PadOp):
        return op.operands
    is_move = isinstance(op, mx.ViewOp | mx.GatherOp | mx.ReindexOp | ReduceMaxOp)
    return op.operands[:1] if is_move else ()


class Chains:
    """This knows which product's epilogue, or which pool after one, makes each value."""

    def __init__(self, function: FuncOp, weights: Sequence[SSAValue]):
        self.constants, self.makers = set(weights), dict[SSAValue, mx.ContractionOp]()
        self.order = {op: i for i, op in enumerate(function.body.ops)}
        for op in function.body.ops:
            if not isinstance(op, mx.TensorOp):
                continue
            varying = [x for x in op.operands if x not in self.constants]
            makers = [self.makers[x] for x in varying if x in self.makers]
            if not varying:
                self.constants.add(op.result)
            elif isinstance(op, mx.ContractionOp):
                self.makers[op.result] = op
            elif makers and _continues_chain(op, varying):
                self.makers[op.result] = max(makers, key=self.order.__getitem__)

    def find_sites(self, layers: Sequence[Layer]) -> dict[SSAValue, Site]:
        """Return the sites for the layers whose inputs are narrow."""
        sites, keys = dict[SSAValue, Site](), {layer.op: layer.key for layer in layers}
        for layer in layers:
            inputs = {"input": layer.op.lhs}
            inputs |= {"weights": layer.op.rhs} if layer.weights is None else {}
            for role, value in inputs.items():
                root = strip_layout(value)
                sites.setdefault(root, Site(root)).keys.append((layer.key, role))
                if isinstance(layer.op, mx.ConvolutionOp):
                    sites[root].is_padded |= any(n != 0 for n in read_ints(layer.op.padding))
        for site in sites.values():
            others = [op for op in _list_users(site.value) if not _feeds_only(op, keys)]
            if site.value in self.makers and all(map(_takes_narrow, others)):
                site.others = others
            site.is_exclusive = site.others == others
        for site in [x for x in sites.values() if x.is_exclusive]:
            for value, role in self._list_sources(site.value):
                if value not in sites and (maker := self.makers.get(value)) and maker in keys:
                    sites[value] = Site(value, [(keys[maker], role)], _list_users(value))
        return sites

    def _list_sources(self, value: SSAValue) -> Iterator[tuple[SSAValue, str]]:
        """Yield the values that are stored on the way to a site: a pool's operand, or a waiting branch."""
        while isinstance(op := value.owner, mx.TensorOp) and value in self.makers:
            varying = [x for x in op.operands if x not in self.constants]
            if isinstance(op, mx.AddOp) and len(varying) == 2:
                if all(x in self.makers and x.has_one_use() for x in varying):
                    yield min(varying, key=lambda x: self.order[self.makers[x]]), "branch"
                return
            if isinstance(op, mx.ContractionOp) or len(varying) != 1:
                return
            if not (value := varying[0]).has_one_use():
                return
            if isinstance(op, ReduceMeanOp | ReduceSumOp):
                while (moved := list_moved(value.owner)) and moved[0].has_one_use():  # pyright: ignore
                    value = moved[0]
                yield value, "pooled"


def _continues_chain(op: mx.TensorOp, varying: Sequence[SSAValue]) -> bool:
    """A chain ends where a reduced value is spread again, as in a norm."""
    if isinstance(op, mx.ElementwiseOp):
        return all(
            shaped(x).shape == op.type.shape
            and not isinstance(strip_layout(x).owner, AnyBroadcastOp)
            for x in varying
        )
    return isinstance(op, MoveOp | mx.ReduceOp) and not isinstance(op, AnyBroadcastOp)


def _list_users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in value.uses))


def _feeds_only(op: Operation, layers: dict[mx.ContractionOp, Key]) -> bool:
    if isinstance(op, mx.TransposeOp | mx.ReshapeOp):
        return all(_feeds_only(user, layers) for user in _list_users(op.result))
    return op in layers


def _takes_narrow(op: Operation) -> bool:
    """Tell whether an op is a residual add, or the start of a pool or a concat."""
    kinds = mx.AddOp | mx.PadOp | mx.GatherOp | mx.ReindexOp | mx.ConcatOp | ReduceMeanOp
    return isinstance(op, kinds)
