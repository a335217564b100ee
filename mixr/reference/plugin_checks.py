"""Say whether a plug-in's op is why a program fails, or why a pass shows less than it seems to."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.dialects import migraphx as mx
from mixr.dialects.interfaces import DECOMPOSED, Decomposable
from mixr.dialects.migraphx.error_bounds import REACH, Estimate, measure_change
from mixr.dialects.migraphx.values import Array, find_spacing, round_to_type
from mixr.dialects.syntax import get_attr
from mixr.reference.estimates import estimate_decomposition
from mixr.reference.evaluate import Interpreter, apply, apply_f32_overflow, evaluate
from mixr.reference.monitor import NumericsMonitor
from mixr.reference.plugin_bounds import limit_error
from mixr.reference.rounding import TargetNumerics
from mixr.reference.structure import describe, list_plugin_ops

UNSTABLE = 16
"""A decomposition is blamed if its rounding may be this many times what the op is allowed."""


def find_faulty_decomposition(
    function: FuncOp, arguments: Sequence[Array], numerics: TargetNumerics
) -> str | None:
    """Describe the first op whose decomposition is wrong, or may be, on these arguments."""
    wrong, doubtful = list[str](), list[str]()

    def compare(op: mx.TensorOp, operands: list[Array], result: Array) -> Array:
        if not isinstance(op, Decomposable) or not result.size:
            return result
        dtype = op.type.dtype
        exact = [Estimate(round_to_type(x, type.dtype)) for x, type in zip(operands, op.inputs)]
        meant = Estimate(apply_f32_overflow(op, apply(op, [x.value for x in exact]))).real
        lowered = estimate_decomposition(op, exact, numerics)
        limited = limit_error(op, exact, meant, lowered.errors)
        spacing = np.nan_to_num(find_spacing(meant, dtype), posinf=0) if dtype.is_float else 0
        gaps = measure_change(lowered.real, meant)
        if (is_off := gaps > REACH * limited + spacing).any():
            at = np.unravel_index(int(np.where(is_off, gaps, 0).argmax()), gaps.shape)
            values = f"at {list(map(int, at))} it gives {lowered.real[at]:.7g}, not {meant[at]:.7g}"
            wrong.append(f"the decomposition of {describe(op)} differs from its meaning: {values}")
        elif _overflows_f16(op, operands):
            doubtful.append(f"a step of the decomposition of {describe(op)} overflows f16")
        elif (UNSTABLE * limited < lowered.errors).any():
            doubtful.append(f"the decomposition of {describe(op)} may lose too many digits")
        return result

    if list_plugin_ops(function):
        evaluate(function, arguments, compare)
    return next(iter(wrong + doubtful), None)


def _overflows_f16(op: Decomposable, operands: list[Array]) -> bool:
    Interpreter(op.build_decomposition().function, monitor := NumericsMonitor()).run(operands)
    return bool(monitor.overflows)


def describe_unchecked_meanings(function: FuncOp) -> str | None:
    """Name the plug-ins' ops of which a reference has only the decomposition."""
    names = get_attr(function, DECOMPOSED, ())
    if not names or list_plugin_ops(function):
        return None
    return (
        f"the reference has only the decomposition of {', '.join(map(str, names))}, "
        "so that was not checked against the plug-in's meaning"
    )
