"""Give each open axis of a model's inputs a symbol, and each symbol a typical value.

Axes of one name share a symbol. A name such as `past + 1` is only a name, since exporters write it
even where it is false. The axis along which a cache grows gets a symbol that may be 0.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from onnx import NodeProto

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import is_symbol_name
from mixr.frontend.onnx.model import Model, Shapes, walk_nodes

CACHE_AXES = {"Attention": {4: 2, 5: 2}}
"""This maps each operator that extends a KV cache to its cache inputs and their growing axes."""
PLACEHOLDERS = "?", "*", "-1", "None"
"""Some exporters write one of these for every open axis, so it says nothing of which are equal."""
TYPICAL_BATCH = 8
TYPICAL_LENGTH = 128
TYPICAL_SAMPLES = 64000
"""This is four seconds of speech."""
TYPICAL_SIDES = {4: 224, 5: 64}
"""These are the typical sides of an image and of a volume, by the rank of the input."""


def name_dims(model: Model) -> dict[str, str]:
    """Return the symbol's name for each open axis's name. An unnamed axis is called `input[0]`."""
    axes = dict.fromkeys(
        n for shape in _name_axes(model).values() for n in shape if isinstance(n, str)
    )
    names = {axis: axis for axis in axes if is_symbol_name(axis)}
    for axis in axes:
        if axis not in names:
            stem = re.sub(r"\W+", "_", axis, flags=re.ASCII).strip("_")
            name = stem if is_symbol_name(stem) else f"dim_{stem}"
            while name in names.values():
                name += "_"
            names[axis] = name
    return {axis: names[axis] for axis in axes}


def find_open_shapes(model: Model, fixed_shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Return the inputs' shapes, with a symbol for each length that `fixed_shapes` leaves open.

    An input that has neither a declared rank nor a fixed shape is left out.
    """
    known, names, declared = model.bind_symbols(fixed_shapes), name_dims(model), _name_axes(model)
    growing = _find_growing_axes(model, declared)

    def find_length(axis: int | str) -> int:
        if isinstance(axis, int):
            return axis
        return known[axis] if axis in known else sizes.symbol(names[axis], axis in growing)

    shapes = {name: tuple(map(find_length, axes)) for name, axes in declared.items()}
    shapes |= {name: tuple(map(int, shape)) for name, shape in fixed_shapes.items()}
    return {each.name: shapes[each.name] for each in model.inputs if each.name in shapes}


def guess_ranges(shapes: Shapes) -> dict[str, SizeRange]:
    """Return a range with no upper end for each symbol. Its typical value suits its first axis."""
    ranges: dict[str, SizeRange] = {}
    for input, shape in shapes.items():
        for axis, length in enumerate(shape):
            for name, symbol in sizes.find_symbols(length).items():
                least = sizes.find_least(symbol)
                typical = _guess_typical(input.lower(), name.lower(), axis, len(shape))
                ranges.setdefault(name, SizeRange(least, typical if least else TYPICAL_LENGTH))
    return ranges


def _guess_typical(input: str, name: str, axis: int, rank: int) -> int:
    is_audio = re.search("audio|wav|input_values", input) or "samples" in name
    if is_audio and 0 < axis == rank - 1 <= 2:
        return TYPICAL_SAMPLES
    if re.search("seq|len|token|time|total", name):
        return TYPICAL_LENGTH
    if axis == 0 or "batch" in name:
        return TYPICAL_BATCH
    return TYPICAL_SIDES.get(rank, TYPICAL_LENGTH)


def _name_axes(model: Model) -> dict[str, list[int | str]]:
    return {
        each.name: [
            f"{each.name}[{i}]" if n is None or n in PLACEHOLDERS else n
            for i, n in enumerate(each.shape)
        ]
        for each in model.inputs
        if each.shape is not None
    }


def _find_growing_axes(model: Model, declared: Mapping[str, Sequence[int | str]]) -> set[str]:
    """Return the axes that are named as a past, and those of inputs that are only appended to."""
    axes_of, uses = dict(declared), defaultdict[int | str, set[bool]](set)
    for node in walk_nodes(model.graph.node):
        if node.op_type in ("Shape", "Size") or axes_of.keys().isdisjoint(node.input):
            continue
        if node.output and (kept := _follow_axes(node, axes_of.get(node.input[0]))):
            axes_of[node.output[0]] = kept
            continue
        grown = set(_list_grown_axes(node, axes_of))
        for name in node.input:
            for axis in axes_of.get(name, ()):
                uses[axis].add(axis in grown)
    axes = {n for shape in declared.values() for n in shape if isinstance(n, str)}
    named = {n for n in axes if re.fullmatch(r"\w*past\w*", n, re.IGNORECASE)}
    return named | {n for n in axes if uses[n] == {True}}


def _follow_axes(node: NodeProto, axes: Sequence[int | str] | None) -> Sequence[int | str] | None:
    """Return the axes of a node's result, if it only casts or transposes a tensor with these."""
    if not axes or node.op_type != "Transpose":
        return axes if node.op_type in ("Cast", "Identity") else None
    order = next((list(a.ints) for a in node.attribute), list(reversed(range(len(axes)))))
    return [axes[i] for i in order] if sorted(order) == list(range(len(axes))) else None


def _list_grown_axes(
    node: NodeProto, axes_of: Mapping[str, Sequence[int | str]]
) -> Iterator[int | str]:
    """Yield the axes along which a node appends something of another length to an input."""
    grown = CACHE_AXES.get(node.op_type, {})
    if node.op_type == "Concat":
        grown = {0: next((a.i for a in node.attribute if a.name == "axis"), 0)}
    for position, axis in grown.items():
        axes = axes_of.get(node.input[position], ()) if position < len(node.input) else ()
        if -len(axes) <= axis < len(axes) and any(
            axes[axis] not in axes_of.get(name, ()) for name in node.input
        ):
            yield axes[axis]
