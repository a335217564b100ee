"""One op for each launch, with its arithmetic in scalar regions.

An op's axes are named d0, d1, ... through its groups in order, then through the axes that its
`kernel.reduce` and `kernel.at` ops bind, which are r0, r1, ... Offsets and guards are index expressions over
them, written as text. `mixr.algebra.kernel_spec` says what each op means.
"""

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, MemRefType, StringAttr, UnitAttr
from xdsl.ir import Attribute, Dialect
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from mixr.algebra.scalar import COMBINERS
from mixr.dialects.syntax import CompactOp

Extents = ArrayAttr[IntegerAttr]
Texts = ArrayAttr[StringAttr]


class KernelOp(CompactOp):
    """Each axis group is a property that lists its extents. `kernel_spec.read` verifies the rest."""


def _verify_combiner(op: CompactOp) -> None:
    if op["combiner"] not in (None, *COMBINERS):
        raise VerifyException(f"cannot combine by '{op['combiner']}'; use {', '.join(COMBINERS)}")


@irdl_op_definition
class MapReduceOp(KernelOp):
    name = "kernel.map_reduce"
    rows = prop_def(Extents)
    columns = prop_def(Extents)
    reduced = opt_prop_def(Extents)
    body = region_def("single_block")


@irdl_op_definition
class ContractOp(KernelOp):
    name = "kernel.contract"
    batch = prop_def(Extents)
    rows = prop_def(Extents)
    columns = prop_def(Extents)
    depth = prop_def(Extents)
    accumulator = prop_def(Attribute)
    tf32 = opt_prop_def(UnitAttr)
    guards = opt_prop_def(Texts)
    lhs = region_def("single_block")
    rhs = region_def("single_block")
    epilogue = region_def("single_block")


@irdl_op_definition
class AttentionOp(KernelOp):
    name = "kernel.attention"
    batch = prop_def(Extents)
    rows = prop_def(Extents)
    columns = prop_def(Extents)
    keys = prop_def(Extents)
    depth = prop_def(Extents)
    product_type = prop_def(Attribute)
    accumulator = prop_def(Attribute)
    softmax = opt_prop_def(UnitAttr)
    guards = opt_prop_def(Texts)
    query = region_def("single_block")
    key = region_def("single_block")
    value = region_def("single_block")
    score = region_def("single_block")
    epilogue = region_def("single_block")


@irdl_op_definition
class ResampleOp(KernelOp):
    """`tables` has, for each resampled axis, its first taps and then any weights."""

    name = "kernel.resample"
    tables = var_operand_def(MemRefType)
    kept = prop_def(Extents)
    outputs = prop_def(Extents)
    sources = prop_def(Extents)
    taps = prop_def(Extents)
    source = region_def("single_block")
    epilogue = region_def("single_block")


@irdl_op_definition
class LoadOp(CompactOp):
    """Reads nothing and gives zero bits where a guard fails."""

    name = "kernel.load"
    buffer = operand_def(MemRefType)
    at = prop_def(StringAttr)
    guards = opt_prop_def(Texts)
    result = result_def()


@irdl_op_definition
class StoreOp(CompactOp):
    name = "kernel.store"
    value = operand_def()
    buffer = operand_def(MemRefType)
    at = prop_def(StringAttr)
    combiner = opt_prop_def(StringAttr)
    guards = opt_prop_def(Texts)

    def verify_(self) -> None:
        _verify_combiner(self)


@irdl_op_definition
class IndexOp(CompactOp):
    name = "kernel.index"
    at = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class WithinOp(CompactOp):
    name = "kernel.within"
    guards = prop_def(Texts)
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class ReduceOp(CompactOp):
    """Combines a value over all positions of some of the kernel's reduced axes."""

    name = "kernel.reduce"
    value = operand_def()
    combiner = prop_def(StringAttr)
    over = prop_def(Texts)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_combiner(self)


@irdl_op_definition
class AtOp(CompactOp):
    """A value with one of the kernel's bound axes at a position that comes from data."""

    name = "kernel.at"
    position = operand_def()
    value = operand_def()
    axis = prop_def(StringAttr)
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class YieldOp(CompactOp):
    name = "kernel.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


Kernel = Dialect(
    "kernel",
    [
        MapReduceOp,
        ContractOp,
        AttentionOp,
        ResampleOp,
        LoadOp,
        StoreOp,
        IndexOp,
        WithinOp,
        ReduceOp,
        AtOp,
        YieldOp,
    ],
)
