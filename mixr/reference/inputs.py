"""Generate random arguments on which a wrong program would fail."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from mixr.dialects import migraphx as mx
from mixr.dialects import signature
from mixr.dialects.migraphx.traits import KeepsSign
from mixr.dialects.migraphx.values import Array, narrow
from mixr.dtypes import DType
from mixr.reference.arrays import drop_repeats, view
from mixr.reference.roles import Role, RoleKind, find_roles
from mixr.reference.structure import find_sources, list_ops

LONG_AXIS, MOST_EDGE_GAIN = 32, 32
SPECIAL_SHARE, MARKED_SHARE = 0.1, 0.25
MOST_COLLIDING = 3
STRAY_INDICES = (0, -1), (-0.5, 0), (-1, -1), (1, 0)
"""Each is a multiple of an axis's length and a step from there. Two count from the end, and two clamp."""
GOLDEN = (math.sqrt(5) - 1) / 2
"""The fractions of its multiples spread evenly, however many are taken."""


@dataclass(frozen=True)
class DrawRecipe:
    """A recipe says how one set of arguments differs from the usual one."""

    name: str = "normal values"
    turn: int = 0
    """Masks, lengths and indices take other values in each turn."""
    scale: float = 1.0
    spread: float | None = None
    """What the scores of a softmax should spread by, along a row."""
    edges: bool = False
    """Whether the first and last elements of long axes are so large that a sum cannot lose them."""
    peaks: bool = False
    """Whether the first and last scores of a long softmax take a large share of its weight."""
    coarse: bool = False
    """Whether floats are multiples of a half, so that many tie."""
    special: bool = False
    """Whether some floats are NaN or infinite."""
    wide: bool = False
    """Whether integers take all their range, and indices leave theirs."""
    collides: bool = False
    """Whether a scatter's indices take only a few values, so that its updates meet."""
    stray: int | None = None
    """Which of the `STRAY_INDICES` a scatter's last update has. No later update can hide that one."""


class InputGenerator:
    """This generates a function's first `count` arguments, but for the `known` ones."""

    def __init__(self, function: FuncOp, seed: int, count: int, known: Mapping[int, Array]):
        self.function, self.seed, self.count, self.known = function, seed, count, known
        self.free = [i for i in range(count) if i not in known]
        self.positive, self.exponents = _find_positive_values(function), _find_exponents(function)
        self.of_model = signature.INPUTS in function.attributes
        scatters = (op for op in list_ops(function) if isinstance(op, mx.ScatterOp))
        self.scattering = find_sources(*(op.indices for op in scatters))
        self.roles = [Role()] * count
        if self.free:
            self.roles = find_roles(function, self.draw(DrawRecipe()), count)

    @property
    def scalable(self) -> list[int]:
        """The free arguments that are floats of no special role, with room to be scaled."""
        types = ((i, mx.shaped(self.function.args[i]).dtype) for i in self.free)
        floats = (i for i, dtype in types if dtype.is_float and dtype.bits >= 16)
        return [i for i in floats if self.roles[i].kind is RoleKind.PLAIN]

    @property
    def draws_scatter_indices(self) -> bool:
        indices = (i for i in self.free if self.roles[i].kind is RoleKind.INDEX)
        return any(self.function.args[i] in self.scattering for i in indices)

    def draw(
        self, recipe: DrawRecipe, gains: Mapping[int, float] = {}, even: Collection[int] = ()
    ) -> list[Array]:
        """Return all the arguments as logical tensors, with the function's strides.

        Floats are multiplied by their `gains`, and the `even` ones have peaks in place of larger edges.
        """
        random = np.random.default_rng([self.seed, recipe.turn] if recipe.turn else self.seed)
        arguments, scalable = [], self.scalable
        has_signed = any(self.function.args[i] not in self.positive for i in scalable)
        for number, argument in enumerate(self.function.args):
            type = mx.shaped(argument)
            if number in self.known:
                arguments.append(self.known[number])
            elif number >= self.count:  # It is a weight that nobody gave.
                arguments.append(np.broadcast_to(np.zeros((), type.dtype.numpy), type.shape))
            elif type.dtype.is_float and self.roles[number].kind is RoleKind.PLAIN:
                flat = self._draw_floats(random, argument, recipe)
                if number in scalable:
                    # A divisor that grew with its dividend would leave the quotient as it was.
                    stays = recipe.scale > 1 and argument in self.positive and has_signed
                    flat *= (1 if stays else recipe.scale) * gains.get(number, 1.0)
                    if recipe.edges and number not in even:
                        _raise_edges(drop_repeats(view(flat, type), type))
                    if recipe.peaks and number in even:
                        _add_peaks(drop_repeats(view(flat, type), type))
                arguments.append(view(flat.astype(type.dtype.numpy), type))
            else:
                flat = self._draw_integers(random, number, recipe)
                arguments.append(view(narrow(flat, type.dtype), type))
        return arguments

    def _draw_floats(
        self, random: np.random.Generator, argument: SSAValue, recipe: DrawRecipe
    ) -> Array:
        type = mx.shaped(argument)
        values = random.standard_normal(
            type.size, np.float64 if type.dtype.bits > 32 else np.float32
        )
        if recipe.coarse:
            values = np.rint(3 * values) / 2
        if argument in self.positive or type.dtype.limits[0] > 0:
            values = np.abs(values) + 0.5
        if recipe.special and type.dtype.bits >= 16:
            places = random.random(type.size) < SPECIAL_SHARE
            values[places] = random.choice([np.nan, np.inf, -np.inf], int(places.sum()))
        return values / 4 if argument in self.exponents else values

    def _draw_integers(self, random: np.random.Generator, number: int, recipe: DrawRecipe) -> Array:
        argument, role = self.function.args[number], self.roles[number]
        type = mx.shaped(argument)
        match role.kind:
            case RoleKind.MASK:
                return self._draw_mask(number, recipe.turn)
            case RoleKind.LENGTH:
                values = _draw_lengths(random, role, type.size, recipe.turn)
            case RoleKind.INDEX:
                values = _draw_indices(random, role, type.size, recipe)
                if recipe.collides and argument in self.scattering:
                    values = random.choice(values[: type.size // 4 + 1][:MOST_COLLIDING], type.size)
                if recipe.stray is not None and argument in self.scattering:
                    lengths, step = STRAY_INDICES[recipe.stray]
                    values[-1:] = role.low + math.floor(lengths * (role.high + 1 - role.low)) + step
            case RoleKind.THRESHOLD:
                low = max(0, role.low - 2) if self.of_model and role.low >= 0 else role.low - 2
                values = low + (random.permutation(type.size) + recipe.turn) % (role.high + 3 - low)
            case RoleKind.POSITION:
                values = random.integers(0, role.high * (64 if recipe.wide else 1), type.size)
            case _:
                low, high = self._find_plain_range(type.dtype, recipe)
                low = min(1, high - 1) if argument in self.positive else low
                values = random.integers(low, high, type.size)
                if recipe.wide:  # Even a lone integer is large, as a length may need to be.
                    values[:1] = high - 1 if recipe.turn % 4 == 2 else values[:1]
                return values
        if role.marks and recipe.turn % 2:
            places = random.random(type.size) < MARKED_SHARE
            places[-1:] |= type.size > 1 or recipe.turn > 4
            values = np.where(places, random.choice(role.marks, type.size), values)
        low, high = type.dtype.limits
        return np.clip(values, max(low, -(2**62)), min(high, 2**62))

    def _find_plain_range(self, dtype: DType, recipe: DrawRecipe) -> tuple[int, int]:
        if recipe.wide:
            return max(dtype.limits[0], -(2**15)), min(dtype.limits[1] + 1, 2**15)
        if self.of_model and not recipe.turn:  # It goes to other runtimes, which refuse odd values.
            return 0, 2
        return 0 if dtype.is_unsigned else -8, 8

    def _draw_mask(self, number: int, turn: int) -> Array:
        """The second turn inverts the first, so that each element takes each branch."""
        type, role = mx.shaped(self.function.args[number]), self.roles[number]
        random = np.random.default_rng([self.seed, number, turn if turn > 1 else 0])
        flat = random.integers(0, 2, type.size)
        if turn in (2, 4):
            flat[:] = role.high if turn == 2 else role.low
        elif type.rank and type.shape[-1] > 1:
            # A row of scores that is hidden whole would show nothing.
            view(flat, type)[..., 0], view(flat, type)[..., -1] = role.high, role.low
        return 1 - flat if turn == 1 else flat


def draw_arguments(function: FuncOp, seed: int = 0, count: int | None = None) -> list[Array]:
    """Draw normal floats, and integers that suit their roles.

    Without a `count`, there is one for each argument that is not a weight.
    """
    count = len(signature.input_names(function)) if count is None else count
    return InputGenerator(function, seed, count, {}).draw(DrawRecipe())[:count]


def _raise_edges(tensor: Array) -> None:
    gain = np.ones(())
    for axis, length in enumerate(tensor.shape):
        if length >= LONG_AXIS:
            along = np.ones(length)
            along[[0, -1]] = min(math.sqrt(length), MOST_EDGE_GAIN)
            gain = np.maximum(gain, along.reshape(-1, *[1] * (tensor.ndim - axis - 1)))
    tensor *= gain


def _add_peaks(scores: Array) -> None:
    for axis, length in enumerate(scores.shape):
        if length >= LONG_AXIS:
            np.moveaxis(scores, axis, 0)[[0, -1]] += math.log(length)


def _draw_lengths(random: np.random.Generator, role: Role, count: int, turn: int) -> Array:
    """At first a length ends late, then past the end and at each end, and then anywhere."""
    low, high = role.low, role.high
    if turn == 0:
        lengths = random.integers((low + 3 * high) // 4, high + 1, count)
        lengths[1:2] = high
        return lengths
    if turn <= 4:
        return np.full(count, [high + 2 + (high - low) // 8, low + 1, high, low][turn - 1])
    shares = (GOLDEN * ((turn - 4) * count + np.arange(count))) % 1
    return low + (shares * (high + 1 - low)).astype(np.int64)


def _draw_indices(random: np.random.Generator, role: Role, count: int, recipe: DrawRecipe) -> Array:
    """Draw indices that include both ends, and repeat none until all have been taken."""
    span = role.high + 1 - role.low
    if recipe.wide:  # Negative ones count from the end, and those that are still outside clamp.
        values, ends = random.integers(-span, span, count), [-1, span, -span - 1, -span]
    else:
        values = random.choice(span, min(span, count), replace=False)
        values = random.permutation(
            np.concatenate([values, random.integers(0, span, count)])[:count]
        )
        ends = [span - 1, 0] if recipe.turn % 2 == 0 else [0, span - 1]
        ends = ends if count < span else []
    places = random.choice(count, min(count, len(ends)), replace=False)
    values[places] = ends[: len(places)]
    return role.low + values


def _find_exponents(function: FuncOp) -> set[SSAValue]:
    """Find the values that feed a 16-bit exp with no shift before it. Large ones would overflow."""
    found: set[SSAValue] = set()
    for op in reversed(list_ops(function)):
        if isinstance(op, mx.ExpOp) and op.type.dtype.bits <= 16:
            if not isinstance(op.input.owner, mx.SubOp):
                found.update(op.operands)
        elif op.result in found:
            found.update(op.operands)
    return found


def _find_positive_values(function: FuncOp) -> set[SSAValue]:
    """Find what feeds a root, a logarithm, a divisor or a type without sign, and keeps its sign."""
    positive: set[SSAValue] = set()
    for op in reversed(list_ops(function)):
        if op.domain_edge and not (isinstance(op, mx.PowOp) and _is_whole(op.rhs)):
            positive.add(op.domain_edge)
        if isinstance(op, mx.ConvertOp) and op.dtype.is_float and op.dtype.limits[0] > 0:
            positive.add(op.input)
        is_square = isinstance(op, mx.MulOp) and op.lhs is op.rhs
        if op.result in positive and op.has_trait(KeepsSign) and not is_square:
            positive.update(op.operands)
    return positive


def _is_whole(exponent: SSAValue) -> bool:
    """Return whether it is a literal of positive whole numbers, to which any base can be raised."""
    while isinstance(exponent.owner, mx.ViewOp):
        exponent = exponent.owner.input
    if not isinstance(exponent.owner, mx.LiteralOp):
        return False
    values = exponent.owner.distinct.astype(np.float64)
    return bool(((values > 0) & (values == np.rint(values))).all())
