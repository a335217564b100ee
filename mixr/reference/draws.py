"""Draw the sets of inputs on which a function is checked.

One set cannot do it. A flat softmax shows every key but hides wrong scores, a mask hides half of
what it selects, and normal values never tie or reach a limit of 6. So the first set is an ordinary
one, and each later one goes after something that it leaves out.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from xdsl.dialects.func import FuncOp

from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx.rounding import find_decisive_values
from mixr.dialects.migraphx.values import Array
from mixr.dtypes import f16
from mixr.reference.coverage import Coverage, measure_spread
from mixr.reference.evaluate import Interpreter, evaluate, is_deferred
from mixr.reference.inputs import LONG_AXIS, STRAY_INDICES, DrawRecipe, InputGenerator
from mixr.reference.monitor import NumericsMonitor
from mixr.reference.structure import (
    describe,
    estimate_work,
    find_ops_before,
    find_sources,
    is_softmax,
    list_ops,
    list_plugin_ops,
)

USUAL_SPREAD, FLAT_SPREAD = 1.25, 0.25
SPREAD_LATITUDE = 2.0
"""A spread within this factor of the one that is wanted is left as it is."""
LEAST_GAIN, MOST_GAIN = 2.0**-10, 2.0**12
MOST_SOFTMAXES = 4
MOST_WORK = 4 * 10**9
"""Beyond this, inputs are not tried out."""
TRIES = 6
PATIENCE = 6
"""How many further draws in a row may reach nothing new."""


@dataclass(frozen=True)
class Draw:
    recipe: DrawRecipe
    arguments: list[Array]
    """All of the function's, as logical tensors."""
    reason: str = ""
    """Why they were scaled, if they were."""


class Draws:
    """This draws a function's first `count` arguments, but for the `known` ones. The rest are weights."""

    def __init__(self, function: FuncOp, seed: int, count: int, known: Mapping[int, Array]):
        self.function, self.inputs = function, InputGenerator(function, seed, count, known)
        self.ops, self.has_weights = list_ops(function), count < len(function.args)
        self.softmaxes = [op for op in self.ops if is_softmax(op)]
        scores = find_sources(*(op.operands[0] for op in self.softmaxes))
        self.scoring = [i for i in self.inputs.scalable if function.args[i] in scores]

    def draw_untried(self) -> Draw:
        return Draw(DrawRecipe(), self.inputs.draw(DrawRecipe()))

    def draw_first(self) -> Draw:
        # A model's own overflow is something to report, and not to avoid.
        return self.draw(DrawRecipe(spread=USUAL_SPREAD), may_shrink=not self.has_weights)

    def draw_ties(self) -> Draw:
        """Draw values that often tie, and small integers of both signs, with every index in range."""
        return self.draw(DrawRecipe("values that tie", 6, coarse=True))

    def plan_further(self, coverage: Coverage) -> Iterator[DrawRecipe]:
        """Yield the recipes for further draws, while there is something that they may reach."""
        if not self.inputs.free or all(isinstance(op, mx.ViewOp | mx.LiteralOp) for op in self.ops):
            return
        yield DrawRecipe("large first and last elements", 1, spread=FLAT_SPREAD, edges=True)
        if self.scoring and any(map(_is_long_and_given, self.softmaxes[:MOST_SOFTMAXES])):
            yield DrawRecipe("large first and last scores", 1, peaks=True)
        yield DrawRecipe("large values", 2, scale=8, wide=True)
        yield DrawRecipe("small values", 3, scale=1 / 64, collides=True)
        # Nothing shows where the meaning of a plug-in's op has its branches.
        has_plugins = bool(list_plugin_ops(self.function))
        if find_decisive_values(self.ops) or coverage.untaken or has_plugins:
            yield DrawRecipe("values that tie", 4, coarse=True)
        if has_plugins:
            yield DrawRecipe("very large values", 5, scale=64)
        if self._tests_for_special_values():
            yield DrawRecipe("NaN and infinities", 5, special=True)
        if self.inputs.draws_scatter_indices:
            for stray in range(len(STRAY_INDICES)):
                yield DrawRecipe("negative and clamped indices", 2 * stray, stray=stray)
        best, idle = _count_unreached(coverage), 0
        for turn in count(6):
            keys, branches = best
            if idle == PATIENCE or not (keys or branches):
                return
            if keys:
                yield self.plan_for_keys(turn)
            else:
                scale = 8.0 ** [2, 0, -3, 3, 0, 4][idle]
                yield DrawRecipe("values of another size", turn, scale=scale, wide=turn % 2 == 0)
            best, idle = (
                (now, 0) if (now := _count_unreached(coverage)) < best else (best, idle + 1)
            )

    @staticmethod
    def plan_for_keys(turn: int) -> DrawRecipe:
        """A flat softmax gives all keys a little weight, and a sharper one gives a few a lot."""
        spread = USUAL_SPREAD if turn % 3 == 0 else FLAT_SPREAD
        return DrawRecipe("other masks and lengths", turn, spread=spread)

    def draw(self, recipe: DrawRecipe, may_shrink: bool = True) -> Draw:
        """Draw by a recipe, and scale the floats to its spread and until f16 does not overflow."""
        gains, reason = self._find_gains(recipe, may_shrink) if recipe.spread else ({}, "")
        arguments = self.inputs.draw(recipe, gains, self.scoring)
        is_risky = any(op.type.dtype is f16 for op in self.ops) and (may_shrink or gains)
        if not is_risky or not self.inputs.scalable or estimate_work(self.ops) > MOST_WORK:
            return Draw(recipe, arguments, reason)
        for _ in range(TRIES):
            evaluate(self.function, arguments, monitor := NumericsMonitor())
            if not monitor.overflows:
                return Draw(recipe, arguments, reason)
            if not may_shrink:
                break
            op = next(iter(monitor.overflows))
            sources = find_sources(op.result)
            for i in self.inputs.scalable:
                gains[i] = gains.get(i, 1.0) / (2 if self.function.args[i] in sources else 1)
            arguments = self.inputs.draw(recipe, gains, self.scoring)
            reason = f"scaled down, since {describe(op)} overflows fp16 on normal ones"
        return Draw(recipe, self.inputs.draw(replace(recipe, scale=min(1, recipe.scale))))

    def _find_gains(self, recipe: DrawRecipe, may_shrink: bool) -> tuple[dict[int, float], str]:
        """Find by how much to scale the inputs of each softmax, so that it has the recipe's spread."""
        gains, reason = dict[int, float](), ""
        for op in self.softmaxes[:MOST_SOFTMAXES]:
            sources = find_sources(op.operands[0])
            own = [i for i in self.scoring if i not in gains and self.function.args[i] in sources]
            # Scaling a divisor too, such as a temperature, would undo it.
            own = [i for i in own if self.function.args[i] not in self.inputs.positive] or own
            before = [each for each in find_ops_before(op.operands[0]) if not is_deferred(each)]
            if not own or estimate_work(before) > MOST_WORK:
                continue
            gain = self._solve_gain(op, recipe, gains, own)
            gains |= dict.fromkeys(own, gain if may_shrink or gain > 1 else 1.0)
            if gains[own[0]] != 1 and not reason:
                way, state = ("up", "flat") if gain > 1 else ("down", "one-hot")
                reason = f"scaled {way}, since {describe(op)} is nearly {state} on normal ones"
        return {i: gain for i, gain in gains.items() if gain != 1}, reason

    def _solve_gain(
        self, op: mx.TensorOp, recipe: DrawRecipe, gains: Mapping[int, float], own: list[int]
    ) -> float:
        """The spread is nearly a power of the gain, so this takes secant steps in logarithms."""
        assert recipe.spread and isinstance(op, mx.SoftmaxOp | mx.ReduceOp)
        values, wanted, tried = (
            Interpreter(self.function),
            math.log(recipe.spread),
            dict[float, float](),
        )
        gain, power = 1.0, 2.0
        for _ in range(TRIES):
            arguments = self.inputs.draw(
                recipe, {**gains, **dict.fromkeys(own, gain)}, self.scoring
            )
            if not (spread := measure_spread(values.sample(arguments, op.operands[0]), op.along)):
                break
            tried[gain] = miss = math.log(spread) - wanted
            if abs(miss) <= math.log(SPREAD_LATITUDE):
                return gain
            if gain != 1:
                power = (miss - tried[1.0]) / math.log(gain)
            if abs(power) < 0.2:  # A norm undoes the scaling.
                break
            step = float(np.clip(-miss / power / math.log(2), -12, 12))
            if (
                gain := min(max(gain * 2 ** (round(2 * step) / 2), LEAST_GAIN), MOST_GAIN)
            ) in tried:
                break
        better = [gain for gain, miss in tried.items() if abs(miss) < abs(tried[1.0]) - 0.5]
        return min(better, key=lambda gain: abs(tried[gain]), default=1.0)

    def _tests_for_special_values(self) -> bool:
        """Return whether it tests for NaN or infinity, and has no sum in which one may or may not spread."""
        if any(isinstance(op, mx.ContractionOp | mx.ResizeOp) for op in self.ops):
            return False
        literals = (
            op for op in self.ops if isinstance(op, mx.LiteralOp) and op.type.dtype.is_float
        )
        has_infinity = any(np.isposinf(op.distinct.astype(np.float64)).any() for op in literals)
        return has_infinity or any(isinstance(op, mx.IsNanOp | mx.AnyTopKOp) for op in self.ops)


def _is_long_and_given(softmax: mx.TensorOp) -> bool:
    """Tell whether one score is a small part of a softmax's sum, and comes from no product."""
    assert isinstance(softmax, mx.SoftmaxOp | mx.ReduceOp)
    length = math.prod(softmax.inputs[0].shape[axis] for axis in softmax.along)
    before = find_ops_before(softmax.operands[0])
    return length >= LONG_AXIS and not any(isinstance(op, mx.ContractionOp) for op in before)


def _count_unreached(coverage: Coverage) -> tuple[int, int]:
    """Count the keys and the branches that are still to be reached."""
    gaps = coverage.list_gaps()
    return sum(gap.keys for gap in gaps), sum(not gap.keys for gap in gaps)
