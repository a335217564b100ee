"""Find what an argument stands for, such as an index, a length or a mask, and which values matter.

The ops that use an argument tell its role. Its range comes from evaluating what they compare it
with, and their own operand with the argument at 0 and at 1. So arithmetic on the way is allowed for.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.dialects.migraphx.traits import CarriesRole
from mixr.dialects.migraphx.values import Array, drop_non_finite
from mixr.dialects.syntax import get_attr
from mixr.reference.evaluate import Interpreter
from mixr.reference.structure import (
    estimate_work,
    find_ops_before,
    find_sources,
    is_softmax,
    list_ops,
    list_users,
)

MOST_USERS, MOST_PROBED = 64, 8
MOST_WORK = 2 * 10**9
HIDING = 1000
"""A change of this much in a score hides its key."""
POSITIONS, FEWEST_POSITIONS = 64, 4
STEPS = 1, 120
"""An argument is raised by these, until a use changes. A quotient may not, for a step of 1."""

Indexing = mx.GatherOp | mx.ScatterOp
"""The second operand of these ops has positions along an axis of the first."""


class RoleKind(IntEnum):
    """Where the uses of an argument differ, the last of these that one has counts."""

    PLAIN = 0
    POSITION = 1
    THRESHOLD = 2
    MASK = 3
    LENGTH = 4
    INDEX = 5


@dataclass(frozen=True)
class Role:
    """Values from `low` to `high` matter. For a mask, `high` is the value that hides nothing."""

    kind: RoleKind = RoleKind.PLAIN
    low: int = 0
    high: int = 1
    marks: tuple[int, ...] = ()
    """Further values that it is compared with, such as a padding token's."""


def find_roles(function: FuncOp, arguments: Sequence[Array], count: int) -> list[Role]:
    """Find the role of each of the first `count` arguments. The values of any others are known."""
    ops, booleans = list_ops(function), get_attr(function, signature.BOOLEANS, ())
    scores = find_sources(*(op.operands[0] for op in ops if is_softmax(op)))
    finder, roles = _RoleFinder(function, arguments, count, scores), []
    for number, argument in enumerate(function.args[:count]):
        type = mx.shaped(argument)
        if number in booleans:
            roles.append(Role(RoleKind.MASK))
        elif type.count and (not type.dtype.is_float or argument in scores):
            roles.append(finder.find(number))
        else:
            roles.append(Role())
    return roles


class _RoleFinder:
    def __init__(
        self, function: FuncOp, arguments: Sequence[Array], count: int, scores: set[SSAValue]
    ):
        self.function, self.scores, self.values = function, scores, Interpreter(function)
        indexing = (op for op in list_ops(function) if isinstance(op, Indexing))
        self.indices = find_sources(*(op.indices for op in indexing))
        self.arguments = [
            x if i >= count or mx.shaped(argument).dtype.is_float else np.zeros_like(x)
            for i, (argument, x) in enumerate(zip(function.args, arguments))
        ]

    def find(self, number: int) -> Role:
        argument = self.function.args[number]
        dtype, uses = mx.shaped(argument).dtype, _walk_uses(argument)
        found = (self._find_for_use(number, op, side) for op, side in uses)
        roles = list(islice(filter(None, found), MOST_PROBED))
        if dtype.is_float:
            return next((role for role in roles if role.kind is RoleKind.MASK), Role())
        kind = max((role.kind for role in roles), default=RoleKind.PLAIN)
        tests = (role for role in roles if role.kind in (RoleKind.THRESHOLD, RoleKind.MASK))
        marks = {end for role in tests for end in (role.low, role.high) if kind > RoleKind.MASK}
        roles = [role for role in roles if role.kind is kind] or [Role()]
        if kind is RoleKind.MASK:
            return min(roles, key=lambda role: role.high)
        # An index must fit every table, while a length must reach the end of the longest axis.
        pick_low, pick_high = (max, min) if kind is RoleKind.INDEX else (min, max)
        ends = pick_low(role.low for role in roles), pick_high(role.high for role in roles)
        low, high = (min(max(end, dtype.limits[0]), dtype.limits[1]) for end in ends)
        return Role(kind, low, max(low, high), tuple(sorted(marks)))

    def _find_for_use(self, number: int, op: mx.TensorOp, side: int) -> Role | None:
        own, is_float = op.operands[side], op.inputs[side].dtype.is_float
        if isinstance(op, mx.AddOp) and is_float and op.result in self.scores:
            ends = self._sample_ends(number, own)
            change = drop_non_finite(np.nan_to_num(ends[1] - ends[0])) if ends else np.zeros(())
            if np.abs(change).max(initial=0) >= HIDING:
                return Role(RoleKind.MASK, 0, 1) if change.max() > 0 else Role(RoleKind.MASK, 1, 0)
        if mx.shaped(self.function.args[number]).dtype.is_float:
            return None
        if isinstance(op, mx.WhereOp) and side == 0:
            return Role(RoleKind.MASK)
        if isinstance(op, mx.PeriodicOp):
            return Role(RoleKind.POSITION, 0, POSITIONS)
        limits_index = isinstance(op, mx.MinOp) and not is_float and op.result in self.indices
        if isinstance(op, Indexing) and side == 1:
            limits = np.array([0, op.inputs[0].shape[op.along] - 1])
        elif isinstance(op, mx.ComparisonOp) or limits_index:
            limits = self._sample(self.arguments, op.operands[1 - side])
        elif (
            isinstance(op, mx.SubOp) and mx.shaped(self.function.args[number]).count < op.type.count
        ):
            # Whatever follows, its distance from each position compares it with them.
            limits = self._sample(self.arguments, op.operands[1 - side])
            limits = limits if limits is not None and _counts_positions(limits) else None
        else:
            return None
        if limits is None or not limits.size:
            return None
        for step in STEPS:
            if not (ends := self._sample_ends(number, own, step)):
                break
            at_zero, raised = map(drop_non_finite, ends)
            if role := _solve_for_role(
                op, drop_non_finite(limits), at_zero, (raised - at_zero) / step
            ):
                return role
        return None

    def _sample_ends(
        self, number: int, value: SSAValue, step: int = 1
    ) -> tuple[Array, Array] | None:
        """Compute a value with one argument all 0, and all `step`."""
        given, ends = list(self.arguments), []
        for fill in 0, step:
            given[number] = np.full(given[number].shape, fill).astype(given[number].dtype)
            if (end := self._sample(given, value)) is None:
                return None
            ends.append(end)
        return ends[0], ends[1]

    def _sample(self, arguments: Sequence[Array], value: SSAValue) -> Array | None:
        ops = find_ops_before(value)
        if any(isinstance(op, mx.ContractionOp) for op in ops) or estimate_work(ops) > MOST_WORK:
            return None
        return self.values.sample(arguments, value).astype(np.float64)


def _walk_uses(argument: SSAValue) -> Iterator[tuple[mx.TensorOp, int]]:
    """Yield the uses of an argument and of what carries it on, the nearest first."""
    queue = [argument]
    for value in islice(queue, MOST_USERS):
        for op, side in list_users(value):
            yield op, side
            is_condition = isinstance(op, mx.WhereOp) and side == 0
            is_outer = isinstance(op, mx.DotOp) and op.inputs[0].shape[-1] == 1
            carries = op.has_trait(CarriesRole) or is_outer
            if carries and not is_condition and op.result not in queue:
                queue.append(op.result)


def _counts_positions(values: Array) -> bool:
    steps = np.diff(np.unique(values))
    return len(steps) >= FEWEST_POSITIONS - 1 and bool((steps == steps[0]).all() and steps[0] >= 1)


def _solve_for_role(op: mx.TensorOp, limits: Array, at_zero: Array, steps: Array) -> Role | None:
    """Find the values of an argument at which an operand, linear in it, meets some limits."""
    if not steps.any():
        return None
    slope = float(steps.flat[np.abs(steps).argmax()])
    first, last = float(at_zero.min()), float(at_zero.max())
    least, most = float(limits.min()), float(limits.max())
    if isinstance(op, mx.MinOp):
        least, most = 0.0, least
    low, high = sorted(((least - first) / slope, (most - last) / slope))
    if isinstance(op, Indexing | mx.MinOp):
        return Role(RoleKind.INDEX, max(0, math.ceil(low)), math.floor(high))
    if most - least + last - first < 2:
        is_flag = isinstance(op, mx.EqualOp) and low in (0, 1)
        return (
            Role(RoleKind.MASK)
            if is_flag
            else Role(RoleKind.THRESHOLD, math.floor(low), math.ceil(high))
        )
    if isinstance(op, mx.EqualOp):
        return Role(RoleKind.INDEX, math.ceil(low), math.floor(high))
    if last - first >= most - least:  # The positions are on the argument's side.
        low, high = sorted(((least - last) / slope, (most - first) / slope))
    return Role(
        RoleKind.LENGTH, max(0, math.floor(low)) if high > 0 else math.floor(low), math.ceil(high)
    )
