"""Ops that ONNX needs and rocMLIR lacks, which choose each element from some place."""

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, var_operand_def

from mixr.dialects.migraphx.base import Ints, TensorOp, axis_of, require, same_dtype
from mixr.dialects.migraphx.shaped import Shaped


@irdl_op_definition
class GatherOp(TensorOp):
    """The indices' axes replace `axis`. A negative index counts from the end; others clamp."""

    name = "migraphx.gather"
    input = operand_def(Shaped)
    indices = operand_def(Shaped)
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> int:
        return axis_of(self["axis"], self.inputs[0])

    def infer(self) -> Shaped:
        (x, indices), axis = self.inputs, self.along
        require(not indices.dtype.is_float, f"needs integer indices, but has {indices.brief}")
        require(x.shape[axis] or not indices.count, f"cannot pick from an empty axis of {x.brief}")
        return Shaped.of(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)


@irdl_op_definition
class ConcatOp(TensorOp):
    name = "migraphx.concat"
    parts = var_operand_def(Shaped)
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> int:
        return axis_of(self["axis"], self.inputs[0])

    def infer(self) -> Shaped:
        require(self.inputs, "needs an operand")
        same_dtype(*self.inputs)
        first, axis = self.inputs[0], self.along
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in self.inputs:
            fits = x.rank == first.rank and (x.shape[:axis], x.shape[axis + 1 :]) == (before, after)
            require(fits, f"cannot join {first.brief} and {x.brief} along axis {axis}")
        return Shaped.of((*before, sum(x.shape[axis] for x in self.inputs), *after), first.dtype)


@irdl_op_definition
class PadOp(TensorOp):
    """`pads` lists all the low sides, then all the high ones. `fill` has one element."""

    name = "migraphx.pad"
    input = operand_def(Shaped)
    fill = operand_def(Shaped)
    pads = prop_def(Ints)

    @property
    def sides(self) -> list[tuple[int, int]]:
        rank = self.inputs[0].rank
        return list(zip(self["pads"][:rank], self["pads"][rank:]))

    def infer(self) -> Shaped:
        (x, fill), pads = self.inputs, self["pads"]
        same_dtype(x, fill)
        require(fill.count == 1, f"needs one value to fill with, but has {fill.brief}")
        require(
            len(pads) == 2 * x.rank and min(pads, default=0) >= 0,
            f"needs two pads of 0 or more for each axis of {x.brief}, but has {list(pads)}",
        )
        return Shaped.of([n + sum(side) for n, side in zip(x.shape, self.sides)], x.dtype)
