"""Ops that combine the elements along some axes."""

from xdsl.dialects.builtin import IntegerAttr
from xdsl.irdl import irdl_op_definition, operand_def, prop_def

from mixr.dialects.migraphx.base import Ints, TensorOp, axis_of, require
from mixr.dialects.migraphx.shaped import Shaped


class ReduceOp(TensorOp):
    """The reduced axes stay, with length 1."""

    input = operand_def(Shaped)
    axes = prop_def(Ints)

    @property
    def along(self) -> tuple[int, ...]:
        return tuple(sorted(axis_of(axis, self.inputs[0]) for axis in self["axes"]))

    def infer(self) -> Shaped:
        (x,), along = self.inputs, self.along
        require(len(set(along)) == len(along), f"names an axis twice in {list(self['axes'])}")
        return Shaped.of([1 if i in along else n for i, n in enumerate(x.shape)], x.dtype)


@irdl_op_definition
class ReduceSumOp(ReduceOp):
    name = "migraphx.reduce_sum"


@irdl_op_definition
class ReduceMeanOp(ReduceOp):
    name = "migraphx.reduce_mean"


@irdl_op_definition
class ReduceMaxOp(ReduceOp):
    name = "migraphx.reduce_max"


@irdl_op_definition
class ReduceMinOp(ReduceOp):
    name = "migraphx.reduce_min"


@irdl_op_definition
class ReduceProdOp(ReduceOp):
    name = "migraphx.reduce_prod"


@irdl_op_definition
class SoftmaxOp(TensorOp):
    """exp(x - max) / sum. A row that is all -inf gives NaN."""

    name = "migraphx.softmax"
    input = operand_def(Shaped)
    axis = prop_def(IntegerAttr)

    @property
    def along(self) -> tuple[int, ...]:
        return (axis_of(self["axis"], self.inputs[0]),)

    def infer(self) -> Shaped:
        (x,) = self.inputs
        axis_of(self["axis"], x)
        require(x.dtype.is_float, f"needs floats, but has {x.brief}")
        return Shaped.of(x.shape, x.dtype)
