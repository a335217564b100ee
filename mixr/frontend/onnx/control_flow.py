"""These importers handle If, Loop and Scan. What constants decide is resolved at import time.

A loop is unrolled if it is short, or if its body needs that, as one that reads a sequence does.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from onnx import GraphProto, TensorProto

from mixr.algebra import sizes
from mixr.dtypes import DType, i1, i64
from mixr.frontend.builder.assumptions import UNREACHABLE
from mixr.frontend.builder.control import (
    MAX_UNROLLED_TRIPS,
    TYPICAL_TRIPS,
    Trip,
    UnsteadyState,
    branch,
    loop,
    scan,
)
from mixr.frontend.builder.data_sizes import is_data, read_sizes
from mixr.frontend.builder.lengths import match_lengths
from mixr.frontend.builder.origins import find_origin
from mixr.frontend.builder.size_folding import Condition
from mixr.frontend.builder.tensors import Tensor, stack
from mixr.frontend.onnx.model import walk_nodes
from mixr.frontend.onnx.nodes import (
    Node,
    NotConstant,
    decide_condition,
    imports,
    require_constant,
    require_sizes,
)
from mixr.frontend.onnx.sequences import Container, Joined, read_items
from mixr.support.errors import Error, OutOfMemory

MAX_TRIP_COUNT = 1024
"""No longer loop is unrolled."""
BRANCHES = "then_branch", "else_branch"


def _read_one(x: Tensor, name: str) -> Tensor:
    if isinstance(x, Container) or not match_lengths(x.count, 1) or x.dtype.is_float:
        raise Error(
            f"its {name} must be one boolean or integer, but has {x.dtype.numpy} in the shape {x.shape}"
        )
    return x


@imports("If")
def _if(node: Node) -> list[Tensor]:
    """A condition on sizes, or a caller's flag, may guard a branch that holds only under it.

    Such a branch must leave the symbols as they are. Otherwise just one branch is imported.
    """
    condition, assumptions = _read_one(node[0], "condition").to(i1), node.assumptions
    branches = [partial(node.import_subgraph, node.require(x), [], 1) for x in BRANCHES]
    element = None if condition.elements is None else condition.elements.item()
    # TorchScript spells `and` and `or` so. Their typical answer says little, as before a loop.
    is_logic = all(
        x.type.tensor_type.elem_type == TensorProto.BOOL for x in node.require(BRANCHES[0]).output
    )
    if isinstance(element, Condition) and (is_logic or assumptions.is_from_data(element.margin)):
        with suppress(Error), assumptions.hold(sizes.find_symbols(element.margin)):
            return branch(condition, *branches)
    elif is_data(condition):
        origin, count = find_origin(condition), len(assumptions.requirements)
        try:
            with assumptions.hold(assumptions.known if origin.is_given else ()):
                results = branch(condition, *branches)
            if not origin.is_given or len(assumptions.requirements) == count:
                return results
        except Error:
            if origin.inputs and not origin.is_small or origin.is_controlled:
                raise
    return branches[not decide_condition(condition)]()


def _flip(x: Tensor, is_wanted: int) -> Tensor:
    return x.take_run(0, x.shape[0] - 1, x.shape[0], -1) if is_wanted else x


def _list_each(node: Node, name: str, count: int) -> list[int]:
    if len(given := node.get(name, [0] * count)) != count:
        raise Error(f"its {name} must have {count} items, but has {len(given)}")
    return given


@imports("Scan")
def _scan(node: Node) -> list[Tensor]:
    if node.opset >= 9:
        return _scan_inputs(node, node.tensors, "scan_input_directions")
    if node.optional(0):
        raise Error("the sequence_lens of opset 8 are not supported")

    def scan_one(_: Tensor, __: list[Tensor], rows: list[Tensor]) -> Trip:
        return Trip((), _scan_inputs(node, rows, "directions"))

    return scan(scan_one, (), _match_first_axes([node[i] for i in range(1, len(node.inputs))]))


def _match_first_axes(tensors: list[Tensor]) -> list[Tensor]:
    if not all(x.rank and match_lengths(x.shape[0], tensors[0].shape[0]) for x in tensors):
        raise Error(f"it cannot scan the shapes {' and '.join(str(x.shape) for x in tensors)}")
    return tensors


def _scan_inputs(node: Node, inputs: list[Tensor], directions: str) -> list[Tensor]:
    if not 0 < (count := node.require("num_scan_inputs")) <= len(inputs):
        raise Error(f"it cannot scan {count} of its {len(inputs)} inputs")
    states, body = inputs[:-count], node.require("body")
    settings = (_list_each(node, name, count) for name in ("scan_input_axes", directions))
    scanned = [
        _flip(x.move_axis(axis, 0), back) for x, axis, back in zip(inputs[-count:], *settings)
    ]

    def step(_: Tensor, current: list[Tensor], slices: list[Tensor]) -> Trip:
        results = node.import_subgraph(body, current + slices, 1)
        return Trip(results[: len(states)], results[len(states) :])

    results = scan(step, states, _match_first_axes(scanned))
    stacks = results[len(states) :]
    settings = (_list_each(node, f"scan_output_{x}", len(stacks)) for x in ("axes", "directions"))
    moved = (_flip(x, back).move_axis(0, axis) for x, axis, back in zip(stacks, *settings))
    return [*results[: len(states)], *moved]


@imports("Loop")
def _loop(node: Node) -> list[Tensor]:
    limit, condition = (
        (x := node.optional(i)) and _read_one(x, name)
        for i, name in enumerate(["count of trips", "condition"])
    )
    states = [node[i] for i in range(2, len(node.inputs))]
    unroll = partial(_unroll, node, limit, condition, states)
    lists = [i for i, x in enumerate(states) if isinstance(x, Container)]
    is_short = limit and limit.is_known and require_constant(limit).item() <= MAX_TRIP_COUNT
    if lists and (
        is_short or not all(_only_appends(node.require("body"), i, states[i]) for i in lists)
    ):
        return unroll()
    if limit and limit.is_known and require_constant(limit).item() <= MAX_UNROLLED_TRIPS:
        with suppress(NotConstant):
            return unroll()
    try:
        return _repeat(node, limit, condition, states)
    except OutOfMemory:
        raise
    except Error as error:
        if isinstance(error, UnsteadyState) and not lists:
            with suppress(Error):
                return _peel_first_trip(node, limit, condition, states)
        try:
            return unroll()
        except NotConstant as need:
            raise (need if find_origin(need.tensor).is_small else error) from None
        except Error:
            raise error from None


def _only_appends(body: GraphProto, number: int, state: Tensor) -> bool:
    """Tell whether a state is a list that starts empty, and to which each trip just adds one tensor."""
    before, after = body.input[2 + number].name, body.output[1 + number].name
    users = [x for x in walk_nodes(body.node) if before in x.input or after in x.input]
    found = [(x.op_type, x.input[0], any(x.input[2:]), x.output[0]) for x in users]
    outputs = [x.name for x in body.output if x.name in (before, after)]
    is_empty = isinstance(state, Container) and state.items == []
    return is_empty and found == [("SequenceInsert", before, False, after)] and outputs == [after]


def _import_trip(node: Node, number: Tensor, states: Sequence[Tensor], runs: int) -> Trip:
    """The body's condition counts only if the loop is given one."""
    shape = node[1].shape if node.optional(1) else ()
    holds = node.builder.constant(True, i1).broadcast(shape)
    goes_on, *results = node.import_subgraph(node.require("body"), [number, holds, *states], runs)
    if len(results) < len(states):
        raise Error(f"it has {len(states)} states, but its body gives {len(results)}")
    flag = _read_one(goes_on, "body's condition").to(i1) if node.optional(1) else None
    return Trip(results[: len(states)], results[len(states) :], flag)


def _repeat(
    node: Node, limit: Tensor | None, condition: Tensor | None, states: list[Tensor], done: int = 0
) -> list[Tensor]:
    """Build a real loop, for the trips after the first `done`."""
    trips = None
    if limit and is_data(limit):
        (trips,) = read_sizes(limit.to(i64).op("max", 0), "trips", TYPICAL_TRIPS)
    elif limit:
        trips = node.assumptions.maximum(require_sizes(limit)[0], 0)
        trips = None if condition and sizes.is_at_most(UNREACHABLE, trips) else trips
    trips = node.assumptions.maximum(trips - done, 0) if trips is not None and done else trips

    ragged: dict[int, tuple[Tensor, int]] = {}
    while True:
        try:
            return _build_loop(node, trips, condition, states, done, ragged)
        except _RaggedList as found:
            ragged[found.state] = node.builder.make_empty(found.shape, found.dtype), found.axis


@dataclass
class _RaggedList(Exception):
    """The tensors that a body adds to a list differ in their lengths along an axis, which has 0 here."""

    state: int
    shape: tuple[int, ...]
    dtype: DType
    axis: int


def _build_loop(
    node: Node,
    trips: int | None,
    condition: Tensor | None,
    states: list[Tensor],
    done: int,
    ragged: Mapping[int, tuple[Tensor, int]],
) -> list[Tensor]:
    """A list is stacked. A ragged one is a state that starts empty, and grows along its axis."""
    carried = {i: x for i, x in enumerate(states) if not isinstance(x, Container)}
    carried |= {i: empty for i, (empty, _) in ragged.items()}
    lists, known = [i for i in range(len(states)) if i not in carried], set(node.assumptions.known)

    def step(number: Tensor, current: list[Tensor], _: list[Tensor]) -> Trip:
        own = dict(zip(carried, current))
        given = [x if isinstance(x, Container) else own[i] for i, x in enumerate(states)]
        trip = _import_trip(node, number + done if done else number, given, 1)
        after = [
            read_items(x)[0] if i in (*lists, *ragged) else x for i, x in enumerate(trip.states)
        ]
        for i in lists:
            _require_even(i, after[i], known)
        for i, (__, axis) in ragged.items():
            after[i] = node.builder.op("concat", own[i], after[i], axis=axis)
        added = [after[i] for i in lists]
        return Trip([after[i] for i in carried], [*added, *trip.stacked], trip.goes_on)

    initial = [*carried.values()]
    results = loop(node.builder, trips, step, initial, condition=condition and condition.to(i1))
    last = dict(zip([*carried, *lists], results))
    last |= {i: Container.of_rows(last[i]) for i in lists}
    last |= {i: Container.of_rows(last[i], Joined(axis, trips)) for i, (_, axis) in ragged.items()}
    return [last[i] for i in range(len(states))] + results[len(states) :]


def _require_even(state: int, item: Tensor, known: set[str]) -> None:
    """Require that an item of a list has a shape of symbols that are known outside the loop."""
    varying = [i for i, n in enumerate(item.shape) if not known.issuperset(sizes.find_symbols(n))]
    if len(varying) > 1:
        raise Error("the tensors that it adds to a sequence may differ along several axes")
    if varying:
        shape = tuple(0 if i in varying else n for i, n in enumerate(item.shape))
        raise _RaggedList(state, shape, item.dtype, varying[0])


def _peel_first_trip(
    node: Node, limit: Tensor | None, condition: Tensor | None, states: list[Tensor]
) -> list[Tensor]:
    """Run the first trip apart, since it broadcasts a state to the shape that all later ones keep."""
    builder, rows = node.builder, list[Tensor]()

    def run() -> list[Tensor]:
        first = _import_trip(node, builder.constant(0, i64), states, 1)
        rest = _repeat(node, limit, first.goes_on, [*first.states], done=1)
        rows[:] = (x.reshape(1, *x.shape) for x in first.stacked)
        stacks = (builder.op("concat", *both, axis=0) for both in zip(rows, rest[len(states) :]))
        return [*rest[: len(states)], *stacks]

    def skip() -> list[Tensor]:
        return [*states, *(builder.make_empty((0, *x.shape[1:]), x.dtype) for x in rows)]

    starts = builder.constant(True, i1)
    for x in filter(None, (limit and limit.to(i64) > 0, condition)):
        starts &= x.to(i1).reshape()
    if (data := starts.evaluate().data) is not None and data.all():
        return run()
    known, results = set(node.assumptions.known), branch(starts, run, skip)
    # Without a trip, a state keeps its 1. If that must broadcast, a caller's count gets its own program.
    node.assumptions.origins |= dict.fromkeys(node.assumptions.known - known, find_origin(starts))
    return results


def _unroll(
    node: Node, limit: Tensor | None, condition: Tensor | None, states: Sequence[Tensor]
) -> list[Tensor]:
    count = int(require_constant(limit).item()) if limit else MAX_TRIP_COUNT + 1
    rows: list[Sequence[Tensor]] = []
    while len(rows) < count and (condition is None or require_constant(condition).any()):
        if len(rows) == MAX_TRIP_COUNT:
            raise Error(f"its sequences need it unrolled, so it may have only {len(rows)} trips")
        remaining = count - len(rows) if count <= MAX_TRIP_COUNT else 1
        number = node.builder.constant(len(rows), i64)
        states, stacked, condition = _import_trip(node, number, states, remaining)
        rows.append(stacked)
    if rows or not any(node.outputs[len(states) :]):
        return [*states, *(stack(column, 0) for column in zip(*rows))]
    # A loop without trips is imported once, only for the shapes of what it would stack.
    stacked = _import_trip(node, node.builder.constant(0, i64), states, 1).stacked
    return [*states, *(node.builder.make_empty((0, *x.shape), x.dtype) for x in stacked)]
