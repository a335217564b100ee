"""A plug-in with three ops and a pass. Load it with `--load examples/plugin/demo.py`."""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ModuleOp
from xdsl.ir import Dialect, Operation
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, traits_def
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.utils.exceptions import VerifyException

from mixr.extend import (
    ElementwisePluginOp,
    OnnxOperator,
    PluginOp,
    Shaped,
    TracedTensor,
    replace_op,
)


@irdl_op_definition
class SoftplusOp(ElementwisePluginOp):
    """The result is log(1 + exp(beta * x)) / beta."""

    name = "demo.softplus"
    input = operand_def(Shaped)
    beta = prop_def(FloatAttr)
    traits = traits_def(OnnxOperator("com.example", "Softplus"))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        beta = self.beta.value.data
        return np.logaddexp(0, beta * x) / beta

    def decompose(self, x: TracedTensor) -> TracedTensor:
        beta = self.beta.value.data
        scaled = x * beta
        # In this form exp cannot overflow.
        return (scaled.relu() + (-abs(scaled)).exp().log1p()) / beta


@irdl_op_definition
class RollOp(PluginOp):
    """Each row moves `shift` places to the right, and wraps around."""

    name = "demo.roll"
    input = operand_def(Shaped)
    shift = prop_def(IntegerAttr)

    def infer(self) -> Shaped:
        (x,) = self.inputs
        if not x.shape or not x.shape[-1]:
            raise VerifyException("needs rows to roll")
        return Shaped.of(x.shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.roll(x, self.shift.value.data, axis=-1)

    def decompose(self, x: TracedTensor) -> TracedTensor:
        shift, length = self.shift.value.data, x.shape[-1]
        return x.reindex(x.shape, lambda *at: (*at[:-1], (at[-1] - shift) % length))


@irdl_op_definition
class LogSumExpOp(PluginOp):
    """The result is log(sum(exp(x))) over the last axis, which it drops."""

    name = "demo.logsumexp"
    input = operand_def(Shaped)

    def infer(self) -> Shaped:
        (x,) = self.inputs
        if not x.shape or not x.dtype.is_float:
            raise VerifyException("needs rows of floats")
        return Shaped.of(x.shape[:-1], x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(x, axis=-1)

    def decompose(self, x: TracedTensor) -> TracedTensor:
        top = x.reduce_max(axes=[-1])
        total = (x - top).exp().reduce_sum(axes=[-1])
        return (top + total.log()).reshape(*x.shape[:-1])


Demo = Dialect("demo", [SoftplusOp, RollOp, LogSumExpOp])


class RaiseSoftplus(RewritePattern):
    """log1p(exp(x)) -> demo.softplus(x), which does not overflow."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op.name != "migraphx.log1p":
            return
        inner = op.operands[0].owner
        if not isinstance(inner, Operation) or inner.name != "migraphx.exp":
            return
        replace_op(rewriter, op, lambda x: x.apply(SoftplusOp, beta=1.0), inner.operands[0])


@dataclass(frozen=True)
class RaiseSoftplusPass(ModulePass):
    """Turn each softplus that is spelled out into demo.softplus."""

    name = "raise-softplus"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(RaiseSoftplus()).rewrite_module(op)
