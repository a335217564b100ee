"""The `control` dialect has the branches, the loops and the sizes from data of a graph.

The host runs these ops between kernels. A symbol that no argument of the function has is defined by
the first of them to have it: in the sizes that it reads, or in the type of a result or of a loop's state.
A size whose symbols are all defined already is checked instead.
"""

from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import IntegerAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    operand_def,
    opt_prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator

from mixr.algebra import sizes
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dialects.sizes import SymbolicSizeAttr
from mixr.dialects.syntax import get_attr
from mixr.dialects.typed_op import TypedOp, define_op, flag_prop, int_prop, require, sizes_prop
from mixr.dtypes import i8, i64

STEP = "mixr.step"
"""A function with this mark is a small step of a loop, which should take as few launches as it can."""


class ControlOp(TypedOp):
    def list_defining_sizes(self) -> Iterator[int]:
        """Yield the sizes in which this op may define symbols."""
        arguments = (x for region in self.regions for block in region.blocks for x in block.args)
        for value in *self.results, *arguments:
            yield from value.type.shape if isinstance(value.type, Shaped) else ()


@define_op
class ReadSizesOp(ControlOp):
    """The host waits for a small tensor, and takes its elements as sizes. None may be negative."""

    name = "control.read_sizes"
    source = operand_def(Shaped)
    sizes = sizes_prop()

    def __init__(self, source: SSAValue, sizes: Sequence[int]):
        self._initialize([source], sizes=sizes)

    def list_defining_sizes(self) -> Iterator[int]:
        return iter(self.sizes)

    def verify_(self) -> None:
        type = shaped(self.source)
        is_valid = type.dtype is i64 and type.count == len(self.sizes)
        require(is_valid, f"needs {len(self.sizes)} elements of i64, but has {type.brief}")


@define_op
class RequireOp(ControlOp):
    """The ops of its block hold only where each of these sizes is at least 0."""

    name = "control.require"
    sizes = sizes_prop()

    def __init__(self, sizes: Sequence[int]):
        self._initialize(sizes=sizes)


@define_op
class SizeArgumentOp(ControlOp):
    """This tensor has only a length, by which a call tells a symbol to a function."""

    name = "control.size_argument"
    result = result_def(Shaped)

    def __init__(self, size: int):
        self._initialize([], [Shaped.of([size], i8, [0])])

    def list_defining_sizes(self) -> Iterator[int]:
        return iter(())

    def verify_(self) -> None:
        type = shaped(self.result)
        require(
            type.strides == (0,) and type.dtype is i8, "must give one axis of i8, with stride 0"
        )


@define_op
class YieldOp(ControlOp):
    """A yield ends a branch, or one trip of a loop."""

    name = "control.yield"
    values = var_operand_def(Shaped)
    traits = traits_def(IsTerminator())

    def __init__(self, values: Sequence[SSAValue]):
        self._initialize(values)

    def verify_(self) -> None:
        require(
            isinstance(self.parent_op(), IfOp | LoopOp), "must end a control.if or control.loop"
        )


@define_op
class IfOp(ControlOp):
    """The results are those of `then` if the condition's byte is not 0, and else those of `otherwise`."""

    name = "control.if"
    condition = operand_def(Shaped)
    outputs = var_result_def(Shaped)
    then = region_def("single_block")
    otherwise = region_def("single_block")

    def __init__(self, condition: SSAValue, types: Sequence[Attribute], blocks: Sequence[Block]):
        self._initialize([condition], types, [Region(block) for block in blocks])

    def verify_(self) -> None:
        _require_condition(self.condition)
        for region in self.regions:
            require(not region.block.args, "takes no arguments in its branches")
            _require_alike(list_yielded(region.block), self.outputs, "results")


@define_op
class LoopOp(ControlOp):
    """A loop carries its first operands, the `states`, from trip to trip. It scans the others.

    The body takes the states and a slice of each scanned tensor's first axis. It yields the new states,
    and values that are stacked along a new first axis. The results are the last states and those stacks.
    The loop ends after its `trips`. A `conditional` one also ends once its first state is 0. With
    `reverse`, the slices and the stacks go from their ends.
    """

    name = "control.loop"
    inputs = var_operand_def(Shaped)
    outputs = var_result_def(Shaped)
    states = int_prop()
    trips = opt_prop_def(IntegerAttr | SymbolicSizeAttr)
    conditional = flag_prop()
    reverse = flag_prop()
    body = region_def("single_block")

    def __init__(
        self,
        inputs: Sequence[SSAValue],
        types: Sequence[Attribute],
        body: Block,
        **settings: object,
    ):
        self._initialize(inputs, types, [Region(body)], **settings)

    @property
    def trip_count(self) -> int | None:
        return get_attr(self, "trips")

    def verify_(self) -> None:
        count, block, trips = self.states, self.body.block, self.trip_count
        yielded, scanned = list_yielded(block), self.inputs[count:]
        require(0 <= count <= min(len(self.inputs), len(yielded)), f"cannot have {count} states")
        require(trips is not None or self.conditional, "needs trips, or must be conditional")
        require(not (self.conditional and self.reverse), "cannot be both conditional and reverse")
        require(trips is None or not sizes.is_below(trips, 0), f"cannot have {trips} trips")
        require(all(isinstance(x.type, Shaped) for x in block.args), "needs tensors as arguments")
        if self.conditional:
            require(count > 0, "needs a first state for its condition")
            for condition in self.inputs[0], yielded[0], *block.args[:1]:
                _require_condition(condition)
        for each in self.inputs[:count], yielded[:count], self.outputs[:count]:
            _require_alike(each, block.args[:count], "states")
        _require_alike(scanned, block.args[count:], "slices", further_axes=1)
        _require_alike(self.outputs[count:], yielded[count:], "stacks", further_axes=1)
        for whole, part in zip(scanned, block.args[count:]):
            is_sliced = shaped(whole).shape == (trips, *shaped(part).shape)
            require(
                is_sliced, f"cannot take {trips} slices of {shaped(part).brief} from an operand"
            )


def list_yielded(block: Block) -> Sequence[SSAValue]:
    require(isinstance(last := block.last_op, YieldOp), "needs a control.yield to end its region")
    return last.operands if last else ()


def _require_condition(value: SSAValue) -> None:
    type = shaped(value)
    require(type.count == 1 and type.dtype.bits == 8, f"needs one byte to test, not {type.brief}")


def _require_alike(
    ours: Sequence[SSAValue], theirs: Sequence[SSAValue], role: str, further_axes: int = 0
) -> None:
    """Require equal types and ranks. The host compares the lengths, which may define symbols."""
    require(len(ours) == len(theirs), f"has both {len(ours)} and {len(theirs)} {role}")
    for a, b in zip(map(shaped, ours), map(shaped, theirs)):
        is_alike = a.dtype is b.dtype and a.rank == b.rank + further_axes
        require(is_alike, f"has {role} of both {a.brief} and {b.brief}")


def has_control_flow(function: FuncOp) -> bool:
    return any(isinstance(op, ControlOp) for block in function.body.blocks for op in block.ops)


def find_defined_symbols(around: Operation) -> dict[str, int]:
    """Return the symbols that the control ops inside an op may define."""
    ops = (op for op in around.walk() if isinstance(op, ControlOp))
    return sizes.find_symbols(*(size for op in ops for size in op.list_defining_sizes()))


Control = Dialect("control", [ReadSizesOp, RequireOp, SizeArgumentOp, YieldOp, IfOp, LoopOp])
