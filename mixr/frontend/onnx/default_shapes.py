"""Choose default lengths for a model's symbolic axes, so that they are consistent with each other.

A symbolic first axis is a batch of 1, and any other is 32 long. That does not suit a decoder with a
KV cache, whose mask spans the past and the new tokens together. Three things can show such a
relation: an axis named as a sum, a mask beside a cache, and failing those, which lengths the graph
accepts.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.func import FuncOp

from mixr.dialects.migraphx.values import Array
from mixr.frontend.onnx.importer import import_with_value_callback
from mixr.frontend.onnx.model import Model, Shapes, walk_nodes
from mixr.frontend.onnx.open_shapes import CACHE_AXES
from mixr.support.errors import Error, OutOfMemory

DEFAULT_LENGTH = 32
MAX_ATTEMPTS = 40


@dataclass(frozen=True)
class _LinearConstraint:
    """The constraint says that sum(factor * length of axis) + constant == 0."""

    factors: Mapping[str, int]
    constant: int = 0


def import_with_default_shapes(
    model: Model,
    shapes: Shapes,
    value_of: Callable[[str, Sequence[int]], Array],
    keep: Collection[str] = (),
    announce: Callable[[str, Sequence[int]], None] = lambda name, shape: None,
) -> tuple[FuncOp, list[Array]]:
    """Import a model with the given shapes, and with defaults for the others, which it announces.

    Each input must have a given shape or a declared one. If no choice of lengths fits, the error
    of the first choice is raised.
    """

    def attempt(complete: Shapes) -> tuple[FuncOp, list[Array]]:
        return import_with_value_callback(
            model, complete, lambda name: value_of(name, complete[name]), keep
        )

    def announce_all(complete: Shapes) -> None:
        known = dict(shapes)
        for name, shape in complete.items():
            if name in known:
                continue
            if model.resolve(known).get(name) != shape:
                known[name] = shape
                announce(name, shape)

    if len(fixed := model.resolve(shapes)) == len(model.inputs):
        return attempt(fixed)
    failures: list[tuple[Shapes, Error]] = []
    choices = _SymbolicAxes(model, shapes).list_shape_choices()
    for complete in itertools.islice(choices, MAX_ATTEMPTS):
        try:
            imported = attempt(complete)
        except Error as error:
            failures.append((complete, error))
            # Other lengths can help only where a node refuses the sizes of its operands.
            refuses_sizes = re.match(r"\w+ node '.*': .*\d", error.message)
            if isinstance(error, OutOfMemory) or not refuses_sizes:
                break
        else:
            announce_all(complete)
            return imported
    announce_all(failures[0][0])
    raise failures[0][1]


class _SymbolicAxes:
    """This holds the symbolic axes of a model's inputs. An unnamed one is named after its input."""

    def __init__(self, model: Model, shapes: Shapes):
        self.model, self.shapes = model, model.resolve(shapes)
        self.declared = {
            each.name: [
                n if isinstance(n, int | str) else f"{each.name}[{i}]"
                for i, n in enumerate(each.shape)
            ]
            for each in model.inputs
            if each.shape is not None
        }
        self.given: dict[str, int] = {}
        self.defaults: dict[str, int] = {}
        for name, axes in self.declared.items():
            for i, axis in enumerate(axes):
                if isinstance(axis, str):
                    self.defaults.setdefault(axis, DEFAULT_LENGTH if i else 1)
                    if name in shapes:
                        self.given[axis] = self.shapes[name][i]
        self.names = list(self.defaults)

    @cached_property
    def past_axes(self) -> list[str]:
        """A past axis is one along which the graph appends to an input, or else is named "past"."""
        found = []
        for node in walk_nodes(self.model.graph.node):
            grown = CACHE_AXES.get(node.op_type, {})
            if node.op_type == "Concat" and len(node.input) > 1:
                grown = {0: next((a.i for a in node.attribute if a.name == "axis"), 0)}
            for position, axis in grown.items():
                axes = self.declared.get(next(iter(node.input[position:]), ""), ())
                if -len(axes) <= axis < len(axes) and isinstance(axes[axis], str):
                    found.append(axes[axis])
        named = [
            name
            for name in self.names
            if "past" in name.lower() and not self._parse_constraint(name)
        ]
        return list(dict.fromkeys(found or named))

    def _parse_constraint(self, name: str) -> _LinearConstraint | None:
        """Parse an axis name such as `past + 2*new - 1`, if all its words are names of axes."""
        factors, constant = Counter({name: -1}), 0
        for sign, term in re.findall(r"([+-]?)([^+-]+)", name):
            times, _, word = (part.strip() for part in term.rpartition("*"))
            if times and not times.isdecimal():
                return None
            factor = int(sign + (times or "1"))
            if word.isdecimal():
                constant += factor * int(word)
            elif word in self.defaults and word != name:
                factors[word] += factor
            else:
                return None
        return _LinearConstraint(factors, constant) if len(factors) > 1 else None

    @cached_property
    def named_constraints(self) -> list[_LinearConstraint]:
        return list(filter(None, map(self._parse_constraint, self.names)))

    @cached_property
    def cache_constraints(self) -> list[_LinearConstraint]:
        """These say that total = past + new. A total axis is named so, or only masks have it."""
        masks = [axes for name, axes in self.declared.items() if "mask" in name.lower()]
        others = [axes for name, axes in self.declared.items() if "mask" not in name.lower()]
        elsewhere = {axis for axes in others for axis in axes}
        totals = [name for name in self.names if "total" in name.lower()]
        totals += [axes[-1] for axes in masks if axes and axes[-1] not in elsewhere]
        tokens = [axes[1:] for axes in others if axes[1:] and set(axes).isdisjoint(self.past_axes)]
        lengths = [axis for axes in tokens for axis in axes if axis not in totals]
        # Where the new tokens have no open axis, their number is the fixed one after the batch.
        new = next((axis for axis in lengths if isinstance(axis, str)), next(iter(lengths), None))
        if not self.past_axes or new is None:
            return []
        factors, constant = ({new: 1}, 0) if isinstance(new, str) else ({}, new)
        return [
            _LinearConstraint({**factors, past: 1, total: -1}, constant)
            for total in dict.fromkeys(totals)
            for past in self.past_axes
            if isinstance(total, str) and total != past
        ]

    def list_shape_choices(self) -> Iterator[Shapes]:
        """Yield each distinct choice of shapes for all the inputs, the likeliest first."""
        tried: list[Shapes] = []
        for shapes in self._generate_candidates():
            if shapes not in tried:
                tried.append(shapes)
                yield shapes

    def _generate_candidates(self) -> Iterator[Shapes]:
        # Exporters name a total `past + 1` even where several new tokens are allowed.
        named, cache = self.named_constraints, self.cache_constraints
        for constraints in named + cache, cache, named, []:
            if (lengths := self._solve(constraints)) is not None:
                yield self._make_shapes(lengths)
        if self.past_axes or sum(n > 1 for n in self.defaults.values()) > 1:
            yield from self._generate_guesses()

    def _generate_guesses(self) -> Iterator[Shapes]:
        """Yield the default shapes, but with one length the sum or the difference of two others."""
        plain = self.defaults | self.given
        free = [name for name in self.names if name not in self.given and plain[name] > 1]
        fixed = [n for axes in self.declared.values() for n in axes if isinstance(n, int)]
        # A mask is the likeliest to span two other axes, and it tends to come after them.
        free.sort(key=lambda name: name in self.past_axes or name == self.names[0])
        for name in free:
            for a, b in itertools.combinations((n for x, n in plain.items() if x != name), 2):
                if min(a, b) > 1:
                    yield self._make_shapes(plain | {name: a + b})
        for name, total in itertools.product(free, self.given.values()):
            for part in (n for x, n in plain.items() if x != name and 1 < n < total):
                yield self._make_shapes(plain | {name: total - part})
        for (first, second), total in itertools.product(
            itertools.combinations(free, 2), self.given.values()
        ):
            if total > 1:
                yield self._make_shapes(plain | {first: total // 2, second: total - total // 2})
        for step in dict.fromkeys([1, *fixed]):
            for name, n in itertools.product(free, dict.fromkeys(plain.values())):
                for length in n + step, n - step:
                    if n > 1 and length > 0:
                        yield self._make_shapes(plain | {name: length})
            yield from self._lengthen_each_input(plain)

    def _lengthen_each_input(self, lengths: Mapping[str, int]) -> Iterator[Shapes]:
        """Yield the shapes with the past added to the last axis of each input in turn.

        An exporter may give a mask's total length the same name as the new tokens.
        """
        shapes = self._make_shapes(lengths)
        for name, axes in self.declared.items():
            if self.past_axes and name not in self.shapes and axes and isinstance(axes[-1], str):
                *others, last = shapes[name]
                yield {**shapes, name: (*others, last + lengths[self.past_axes[0]])}

    def _solve(self, constraints: Sequence[_LinearConstraint]) -> dict[str, int] | None:
        """Return lengths that satisfy the constraints. Terms take their defaults before totals do."""
        totals = {
            name for each in constraints for name, factor in each.factors.items() if factor < 0
        }
        given_total = min((self.given[name] for name in totals & self.given.keys()), default=None)
        lengths = _propagate(self.given, constraints)

        # Most of a given total is the past, so that is solved last. Without one, it goes first.
        def priority(name: str) -> tuple[bool, bool]:
            is_past = name in self.past_axes
            return name in totals, not is_past if given_total is None else is_past

        for name in sorted(self.names, key=priority):
            if name not in lengths:
                lengths[name] = self.defaults[name]
                if given_total is not None and any(name in each.factors for each in constraints):
                    lengths[name] = min(lengths[name], max(1, given_total // 2))
                lengths = _propagate(lengths, constraints)
        chosen = {name: n for name, n in lengths.items() if name not in self.given}
        if any(n < (0 if name in self.past_axes else 1) for name, n in chosen.items()):
            return None
        if any(_evaluate_known_terms(each, lengths) != 0 for each in constraints):
            return None
        return lengths

    def _make_shapes(self, lengths: Mapping[str, int]) -> Shapes:
        chosen = {
            name: tuple(lengths[n] if isinstance(n, str) else n for n in axes)
            for name, axes in self.declared.items()
        }
        return chosen | self.shapes


def _evaluate_known_terms(constraint: _LinearConstraint, lengths: Mapping[str, int]) -> int:
    """Add up a constraint's constant and those of its terms whose lengths are known."""
    return constraint.constant + sum(
        k * lengths.get(name, 0) for name, k in constraint.factors.items()
    )


def _propagate(
    known: Mapping[str, int], constraints: Iterable[_LinearConstraint]
) -> dict[str, int]:
    """Return the known lengths, and each length that is the only unknown of a constraint."""
    for each in constraints:
        unknown = [name for name, k in each.factors.items() if k and name not in known]
        if len(unknown) == 1:
            length = -_evaluate_known_terms(each, known) // each.factors[unknown[0]]
            return _propagate({**known, unknown[0]: length}, constraints)
    return dict(known)
