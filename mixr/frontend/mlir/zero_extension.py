"""Rewrite rocMLIR's `convert zero_extend` as a convert to an unsigned type, and a plain one."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter

from mixr.dialects.migraphx import ConvertOp, Shaped
from mixr.dialects.migraphx.conversions import ZERO_EXTEND
from mixr.dtypes import DTYPES


def expand_zero_extensions(module: ModuleOp) -> None:
    for op in [*module.walk()]:
        if not isinstance(op, ConvertOp) or op.attributes.pop(ZERO_EXTEND, None) is None:
            continue
        source = op.operands[0].type
        assert isinstance(source, Shaped)
        if not source.dtype.is_float and (unsigned := DTYPES.get(f"ui{source.dtype.bits}")):
            first = ConvertOp.make([op.operands[0]], [Shaped.of(source.shape, unsigned)])
            first.location = op.location
            Rewriter.insert_op(first, InsertPoint.before(op))
            op.operands[0] = first.result
