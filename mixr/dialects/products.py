"""A dot or a convolution records the ONNX nodes that it came from, and why it stays in f32.

Both are attributes, so they survive printing, saving and cutting a function down.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mixr.dialects import functions
from mixr.dialects.migraphx import ContractionOp
from mixr.dialects.syntax import get_attr, location_of, to_attr
from mixr.support.errors import Error

NODES = "mixr.nodes"
"""The names of a model's nodes. A product has several if it was merged, or is in a subgraph."""
KEPT = "mixr.keep"
"""Why a lower precision leaves the product in f32, or quantizing leaves it wider."""
WIDTH = "mixr.width"
"""The width that quantizing gave the product, such as int8 or fp16."""
ASKED = "it was named to be kept"


def walk_products(around: Operation) -> Iterator[ContractionOp]:
    return (op for op in around.walk() if isinstance(op, ContractionOp))


def add_nodes(op: Operation, names: Iterable[str]) -> None:
    op.attributes[NODES] = to_attr(list(dict.fromkeys([*get_attr(op, NODES, ()), *names])))


def names_of(op: ContractionOp) -> list[str]:
    """Return its nodes' names. One written in MLIR has its result's name and its `line:column`."""
    if nodes := get_attr(op, NODES):
        return list(map(str, nodes if isinstance(nodes, tuple) else [nodes]))
    position = re.findall(r":(\d+:\d+)$", location_of(op) or "")
    return [op.result.name_hint, *position] if op.result.name_hint else position


def find_keep_reason(op: ContractionOp) -> str | None:
    """Return why a lower precision leaves the product in f32, if it does."""
    return get_attr(op, KEPT)


def mark_kept(op: Operation, reason: str) -> None:
    op.attributes.setdefault(KEPT, to_attr(reason))


def keep_named(around: Operation, names: Collection[str]) -> None:
    """Mark each product that has one of these names."""
    for op in walk_products(around) if names else ():
        if any(name in names for name in names_of(op)):
            mark_kept(op, ASKED)


def copy_marks(source: Operation, reference: Operation) -> None:
    """Keep in a reference what its source keeps. Products pair up in order, else by their names."""
    ours, theirs = list(walk_products(source)), list(walk_products(reference))
    if [op.type.shape for op in ours] != [op.type.shape for op in theirs]:
        kept = filter(find_keep_reason, ours)
        keep_named(reference, {name for op in kept for name in names_of(op)})
        return
    for op, twin in zip(ours, theirs):
        if reason := find_keep_reason(op):
            mark_kept(twin, reason)


def keep_in_module(module: ModuleOp, names: Collection[str]) -> None:
    """Mark the products that a user named, and refuse a name that no product has."""
    if not names:
        return
    graphs = functions.list_lowerable(module)
    known = {name for graph in graphs for op in walk_products(graph) for name in names_of(op)}
    # xDSL takes the number off a value's name, so %sum_1 is known as sum.
    bare = {name: re.sub(r"^%|(_\d+)+$", "", name) for name in names if name not in known}
    names = [bare[name] if bare.get(name) in known else name for name in names]
    require_known(names, known, "dot or convolution", location_of(module))
    for graph in graphs:
        keep_named(graph, names)


def require_known(
    names: Iterable[str], known: Collection[str], kind: str, place: str | None
) -> None:
    for name in names:
        if name not in known:
            nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, cutoff=0)))
            hint = f"; the nearest names are {nearest}" if nearest else ""
            raise Error(f"there is no {kind} '{name}' to keep{hint}", place)
