"""Choose lengths for the axes that a model leaves open, so that they fit each other.

An open first axis is a batch of 1, and any other is 32 long. That does not do for a decoder with a
cache, whose mask spans the past and the new tokens together. Three things can show such a relation:
an axis named as a sum, a mask beside a cache, and failing those, which lengths the graph accepts.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.func import FuncOp

from mixr.frontend.onnx.importer import import_with_value_callback
from mixr.frontend.onnx.model import Model, Shapes, walk_nodes
from mixr.reference.arrays import Array
from mixr.support.errors import Error, OutOfMemory

DEFAULT_LENGTH = 32
MOST_TRIES = 40
CACHE_AXES = {"Attention": {4: 2, 5: 2}}
"""For an operator that extends a cache itself, the inputs that are one, and the axis that grows."""


@dataclass(frozen=True)
class _Sum:
    """The lengths of some axes, each times its factor, and a constant add up to 0."""

    factors: Mapping[str, int]
    constant: int = 0


def import_with_default_shapes(
    model: Model,
    shapes: Shapes,
    value_of: Callable[[str, Sequence[int]], Array],
    keep: Collection[str] = (),
    announce: Callable[[str, Sequence[int]], None] = lambda name, shape: None,
) -> tuple[FuncOp, list[Array]]:
    """Import a model with the given shapes, and with a choice for the others, which it announces.

    Each input must have a given shape or a declared one. If no choice fits, the error is the first's.
    """

    def attempt(whole: Shapes) -> tuple[FuncOp, list[Array]]:
        return import_with_value_callback(
            model, whole, lambda name: value_of(name, whole[name]), keep
        )

    def announce_all(whole: Shapes) -> None:
        known = dict(shapes)
        for name, shape in whole.items():
            if name in known:
                continue
            if model.resolve(known).get(name) != shape:
                known[name] = shape
                announce(name, shape)

    if len(fixed := model.resolve(shapes)) == len(model.inputs):
        return attempt(fixed)
    failures: list[tuple[Shapes, Error]] = []
    for whole in itertools.islice(_Axes(model, shapes).choices(), MOST_TRIES):
        try:
            imported = attempt(whole)
        except Error as fault:
            failures.append((whole, fault))
            # Other lengths can help only where a node refuses the sizes of its operands.
            if isinstance(fault, OutOfMemory) or not re.match(
                r"\w+ node '.*': .*\d", fault.message
            ):
                break
        else:
            announce_all(whole)
            return imported
    announce_all(failures[0][0])
    raise failures[0][1]


def has_defaults(model: Model, shapes: Shapes) -> bool:
    """Whether the open lengths are a decoder's, or follow from the given ones by their names."""
    if any(each.shape is None and each.name not in shapes for each in model.inputs):
        return False
    axes = _Axes(model, shapes)
    return bool(axes.past) or _propagated(axes.given, axes.named_sums).keys() >= set(axes.names)


class _Axes:
    """The open axes of a model's inputs. One without a name is called after its input."""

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
    def past(self) -> list[str]:
        """The axes along which the graph appends to an input, or else those named for a past."""
        found = []
        for node in walk_nodes(self.model.graph.node):
            grown = CACHE_AXES.get(node.op_type, {})
            if node.op_type == "Concat" and len(node.input) > 1:
                grown = {0: next((a.i for a in node.attribute if a.name == "axis"), 0)}
            for position, axis in grown.items():
                axes = self.declared.get(next(iter(node.input[position:]), ""), ())
                if -len(axes) <= axis < len(axes) and isinstance(axes[axis], str):
                    found.append(axes[axis])
        named = [name for name in self.names if "past" in name.lower() and not self._terms(name)]
        return list(dict.fromkeys(found or named))

    def _terms(self, name: str) -> _Sum | None:
        """What a name such as `past + 2*new - 1` says, if all its words are names of axes."""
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
        return _Sum(factors, constant) if len(factors) > 1 else None

    @cached_property
    def named_sums(self) -> list[_Sum]:
        return list(filter(None, map(self._terms, self.names)))

    @cached_property
    def cache_sums(self) -> list[_Sum]:
        """A total is the past and the new tokens together. It is named so, or only masks have it."""
        masks = [axes for name, axes in self.declared.items() if "mask" in name.lower()]
        others = [axes for name, axes in self.declared.items() if "mask" not in name.lower()]
        elsewhere = {axis for axes in others for axis in axes}
        totals = [name for name in self.names if "total" in name.lower()]
        totals += [axes[-1] for axes in masks if axes and axes[-1] not in elsewhere]
        tokens = [axes[1:] for axes in others if axes[1:] and set(axes).isdisjoint(self.past)]
        lengths = [axis for axes in tokens for axis in axes if axis not in totals]
        # Where the new tokens have no open axis, their number is the fixed one after the batch.
        new = next((axis for axis in lengths if isinstance(axis, str)), next(iter(lengths), None))
        if not self.past or new is None:
            return []
        factors, constant = ({new: 1}, 0) if isinstance(new, str) else ({}, new)
        return [
            _Sum({**factors, past: 1, total: -1}, constant)
            for total in dict.fromkeys(totals)
            for past in self.past
            if isinstance(total, str) and total != past
        ]

    def choices(self) -> Iterator[Shapes]:
        """Shapes for all the inputs, the likeliest first, and each once."""
        tried: list[Shapes] = []
        for shapes in self._candidates():
            if shapes not in tried:
                tried.append(shapes)
                yield shapes

    def _candidates(self) -> Iterator[Shapes]:
        # Exporters name a total `past + 1` even where several new tokens are allowed.
        named, cache = self.named_sums, self.cache_sums
        for sums in named + cache, cache, named, []:
            if (lengths := self._solved(sums)) is not None:
                yield self._shapes(lengths)
        if self.past or sum(n > 1 for n in self.defaults.values()) > 1:
            yield from self._guesses()

    def _guesses(self) -> Iterator[Shapes]:
        """The defaults, but with one length the sum or the difference of two others."""
        plain = self.defaults | self.given
        free = [name for name in self.names if name not in self.given and plain[name] > 1]
        fixed = [n for axes in self.declared.values() for n in axes if isinstance(n, int)]
        # A mask is the likeliest to span two other axes, and it tends to come after them.
        free.sort(key=lambda name: name in self.past or name == self.names[0])
        for name in free:
            for a, b in itertools.combinations((n for x, n in plain.items() if x != name), 2):
                if min(a, b) > 1:
                    yield self._shapes(plain | {name: a + b})
        for name, total in itertools.product(free, self.given.values()):
            for part in (n for x, n in plain.items() if x != name and 1 < n < total):
                yield self._shapes(plain | {name: total - part})
        for (first, second), total in itertools.product(
            itertools.combinations(free, 2), self.given.values()
        ):
            if total > 1:
                yield self._shapes(plain | {first: total // 2, second: total - total // 2})
        for step in dict.fromkeys([1, *fixed]):
            for name, n in itertools.product(free, dict.fromkeys(plain.values())):
                for length in (n + step, n - step) if n > 1 else ():
                    if length > 0:
                        yield self._shapes(plain | {name: length})
            yield from self._with_one_longer(plain)

    def _with_one_longer(self, lengths: Mapping[str, int]) -> Iterator[Shapes]:
        """An exporter may give a mask's total the same name as the new tokens."""
        shapes = self._shapes(lengths)
        for name, axes in self.declared.items():
            if self.past and name not in self.shapes and axes and isinstance(axes[-1], str):
                *others, last = shapes[name]
                yield {**shapes, name: (*others, last + lengths[self.past[0]])}

    def _solved(self, sums: Sequence[_Sum]) -> dict[str, int] | None:
        """Lengths for which these sums hold. Their terms take defaults before their totals do."""
        totals = {name for each in sums for name, factor in each.factors.items() if factor < 0}
        room = min((self.given[name] for name in totals & self.given.keys()), default=None)
        lengths = _propagated(self.given, sums)
        # A given total is mostly past. Without one, the past is chosen first.
        order = sorted(self.names, key=lambda x: (x in totals, (x in self.past) != (room is None)))
        for name in order:
            if name not in lengths:
                lengths[name] = self.defaults[name]
                if room is not None and any(name in each.factors for each in sums):
                    lengths[name] = min(lengths[name], max(1, room // 2))
                lengths = _propagated(lengths, sums)
        chosen = {name: n for name, n in lengths.items() if name not in self.given}
        if any(n < (0 if name in self.past else 1) for name, n in chosen.items()):
            return None
        return None if any(_rest(each, lengths) for each in sums) else lengths

    def _shapes(self, lengths: Mapping[str, int]) -> Shapes:
        chosen = {
            name: tuple(lengths[n] if isinstance(n, str) else n for n in axes)
            for name, axes in self.declared.items()
        }
        return chosen | self.shapes


def _rest(sum_: _Sum, lengths: Mapping[str, int]) -> int:
    """What the sum comes to without the lengths that are unknown."""
    return sum_.constant + sum(k * lengths.get(name, 0) for name, k in sum_.factors.items())


def _propagated(known: Mapping[str, int], sums: Iterable[_Sum]) -> dict[str, int]:
    """The known lengths, and those that then are the only unknown of a sum."""
    for each in sums:
        unknown = [name for name, k in each.factors.items() if k and name not in known]
        if len(unknown) == 1:
            length = -_rest(each, known) // each.factors[unknown[0]]
            return _propagated({**known, unknown[0]: length}, sums)
    return dict(known)
