"""Build branches and loops. A length that differs between branches, or between trips, gets a symbol."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from mixr.algebra import sizes
from mixr.dialects import control
from mixr.dialects import migraphx as mx
from mixr.dialects.migraphx import Shaped, shaped
from mixr.dtypes import DType, i1, i64
from mixr.frontend.builder.tensors import Tensor, TensorBuilder, stack, storage_type
from mixr.support.errors import Error

MAX_UNROLLED_TRIPS = 4
"""A loop this short is unrolled, so that it needs no host between its kernels."""
TYPICAL_TRIPS = 32


class UnsteadyState(Error):
    """A loop's body holds only for another shape than a state has at first."""


class Trip(NamedTuple):
    """A loop's body gives the next states, what it stacks, and maybe whether the loop goes on."""

    states: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    goes_on: Tensor | None = None


Body = Callable[[Tensor, list[Tensor], list[Tensor]], Trip]
"""A body takes the number of its trip, the states, and a slice of each scanned tensor."""


@contextmanager
def _enter_region(builder: TensorBuilder) -> Iterator[Block]:
    """Build ops in a new block. The symbols that they define, and what they require of data, stay in it."""
    assumptions, block = builder.assumptions, Block()
    known, count = set(assumptions.known), len(assumptions.requirements)
    builder.memo = builder.memo.new_child()
    outer, assumptions.outer = assumptions.outer, known
    try:
        with builder.graph.build_in(block):
            yield block
    except BaseException:
        block.drop_all_references()
        del assumptions.requirements[count:]
        raise
    finally:
        assumptions.known, builder.memo = known, builder.memo.parents
        assumptions.outer = outer
    block.add_ops(_build_requires(builder, assumptions.take_data_requirements(count)))


def _build_requires(builder: TensorBuilder, required: Sequence[int]) -> list[control.RequireOp]:
    ops = [control.RequireOp([size]) for size in required]
    for op, size in zip(ops, required):
        op.location = builder.required_at.get(size, op.location)
    return ops


def _type_of(shape: Sequence[int], dtype: DType) -> Shaped:
    return Shaped.of([*map(sizes.as_length, shape)], storage_type(dtype))


def _wrap(builder: TensorBuilder, value: SSAValue, dtype: DType) -> Tensor:
    return Tensor(builder, dtype, shaped(value).shape, value=value)


def _keep_or_define(builder: TensorBuilder, lengths: Sequence[int]) -> int:
    """Return the one length that regions give, if it means something outside them, or else a new one."""
    assumptions = builder.assumptions
    first, *others = map(assumptions.refine, lengths)
    if all(n == first for n in others) and assumptions.known.issuperset(sizes.find_symbols(first)):
        return first
    return assumptions.define("length", max(map(assumptions.estimate, lengths)))


def _require_alike(a: Tensor, b: Tensor, cause: str) -> None:
    if type(a) is not Tensor or type(b) is not Tensor:
        raise Error(f"{cause} a sequence, whose length must be known")
    if (a.dtype, a.rank) != (b.dtype, b.rank):
        both = " and ".join(f"{x.dtype.numpy} of rank {x.rank}" for x in (a, b))
        raise Error(f"{cause} both {both}")


def branch(condition: Tensor, *branches: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Return the results of the first branch if a condition holds, and else those of the second.

    Where both are cheap and give equal shapes, both are computed, so that the host need not wait.
    """
    builder, blocks, outcomes = condition.builder, list[Block](), list[Sequence[Tensor]]()
    condition, yielded = condition.reshape(), list[list[SSAValue]]()
    for build in branches:
        with _enter_region(builder) as block:
            outcomes.append(results := build())
            for x in results:
                _require_alike(x, x, "a branch on data gives")
            yielded.append([*map(builder.value_of, results)])
        blocks.append(block)
    if len(outcomes[0]) != len(outcomes[1]):
        raise Error(f"its branches give {len(outcomes[0])} and {len(outcomes[1])} results")
    for a, b in (pairs := [*zip(*outcomes)]):
        _require_alike(a, b, "its branches give")
    ops = [op for block in blocks for op in block.ops]
    is_cheap = not any(isinstance(op, control.ControlOp | mx.ContractionOp) for op in ops)
    if is_cheap and all(a.shape == b.shape for a, b in pairs):
        for op in ops:
            op.detach()
        builder.graph.block.add_ops(ops)
        return [_select(condition, a, b) for a, b in pairs]
    for block, values in zip(blocks, yielded):
        block.add_op(control.YieldOp(values))
    types = [
        _type_of([_keep_or_define(builder, both) for both in zip(a.shape, b.shape)], a.dtype)
        for a, b in pairs
    ]
    builder.graph.block.add_op(op := control.IfOp(builder.value_of(condition), types, blocks))
    return [_wrap(builder, value, a.dtype) for value, (a, _) in zip(op.results, pairs)]


def _select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Logic keeps a condition on sizes one, where a `where` would make data of it."""
    if a is b:
        return a
    return (condition & a) | (~condition & b) if a.dtype is i1 else condition.select(a, b)


def scan(
    body: Body, states: Sequence[Tensor], scanned: Sequence[Tensor], is_reversed: bool = False
) -> list[Tensor]:
    """Run a body on each slice of some tensors' first axes. Return the last states, and the stacks."""
    builder, trips = scanned[0].builder, scanned[0].shape[0]
    if sizes.is_symbolic(trips) or not 0 < trips <= MAX_UNROLLED_TRIPS:
        return loop(builder, trips, body, states, scanned, is_reversed=is_reversed)
    rows: list[Sequence[Tensor]] = []
    for trip in range(trips):
        at = trips - 1 - trip if is_reversed else trip
        slices = [x.take_run(0, at, 1).reshape(*x.shape[1:]) for x in scanned]
        states, stacked, _ = body(builder.constant(trip, i64), [*states], slices)
        rows.insert(0 if is_reversed else trip, stacked)
    return [*states, *(stack(column, 0) for column in zip(*rows))]


def loop(
    builder: TensorBuilder,
    trips: int | None,
    body: Body,
    states: Sequence[Tensor],
    scanned: Sequence[Tensor] = (),
    condition: Tensor | None = None,
    is_reversed: bool = False,
) -> list[Tensor]:
    """Do as `scan` with a real loop. It ends after its `trips`, or once its condition fails."""
    block, trip, varying = _find_steady_body(builder, body, states, scanned)
    *yielded, flag = control.list_yielded(block)
    number, given = block.args[0], [*map(builder.value_of, states)]
    types = [
        _type_of([_keep_or_define(builder, [n]) for n in shape], x.dtype)
        for x, shape in zip(states, varying)
    ]
    block.erase_op(block.last_op)  # pyright: ignore[reportArgumentType]
    if number.first_use:
        with builder.graph.build_in(block):
            yielded.insert(0, builder.value_of(_wrap(builder, number, i64) + 1))
        given.insert(0, builder.value_of(builder.constant(0, i64)))
        types.insert(0, _type_of((), i64))
    else:
        block.erase_arg(number)
    if is_conditional := not all(map(_is_always_true, (condition, trip.goes_on))):
        block.insert_arg(_type_of((), i1), 0)
        yielded.insert(0, flag)
        given.insert(0, builder.value_of((condition or builder.constant(True, i1)).reshape()))
        types.insert(0, _type_of((), i1))
    elif trips is None:
        raise Error("it has no count of trips, and its condition always holds")
    block.add_op(control.YieldOp(yielded))

    count, rows = len(given), trips
    if trip.stacked and (is_conditional or rows is None):
        rows = builder.assumptions.define("trips", TYPICAL_TRIPS)
    for x in trip.stacked:
        types.append(
            _type_of(
                [0 if rows is None else rows, *(_keep_or_define(builder, [n]) for n in x.shape)],
                x.dtype,
            )
        )
    settings = {"trips": trips, "conditional": is_conditional, "reverse": is_reversed}
    given += map(builder.value_of, scanned)
    builder.graph.block.add_op(op := control.LoopOp(given, types, block, states=count, **settings))
    results = zip(op.results[count - len(states) :], [*states, *trip.stacked])
    return [_wrap(builder, value, x.dtype) for value, x in results]


def _is_always_true(condition: Tensor | None) -> bool:
    return condition is None or (
        (data := condition.evaluate().data) is not None and bool(data.all())
    )


def _find_steady_body(
    builder: TensorBuilder, body: Body, states: Sequence[Tensor], scanned: Sequence[Tensor]
) -> tuple[Block, Trip, list[list[int]]]:
    """Build a body until each length of a state that changes is a symbol. Also return the states' shapes.

    The block takes the number of the trip first, and yields last whether the loop goes on.
    """
    assumptions, changing = builder.assumptions, set[tuple[int, int]]()

    def open_length(first: int) -> int:
        known, typical = set(assumptions.known), assumptions.estimate(first) + TYPICAL_TRIPS
        length = assumptions.define("length", typical)
        if known.issuperset(sizes.find_symbols(length)) and length != first:
            raise UnsteadyState(
                f"a state has the length {first} at first, but its body needs {length}"
            )
        return length

    while True:
        with _enter_region(builder) as block:
            shapes = [
                [open_length(n) if (i, axis) in changing else n for axis, n in enumerate(x.shape)]
                for i, x in enumerate(states)
            ]
            layouts = [((), i64), *zip(shapes, (x.dtype for x in states))]
            number, *arguments = [
                _wrap(builder, block.insert_arg(_type_of(shape, dtype), len(block.args)), dtype)
                for shape, dtype in [*layouts, *((x.shape[1:], x.dtype) for x in scanned)]
            ]
            outer, builder.trips = builder.trips, (*builder.trips, number)
            try:
                trip = body(number, arguments[: len(states)], arguments[len(states) :])
            finally:
                builder.trips = outer
            if len(trip.states) != len(states):
                raise Error(f"it has {len(states)} states, but its body gives {len(trip.states)}")
            for before, after in [*zip(states, trip.states), *zip(trip.stacked, trip.stacked)]:
                _require_alike(before, after, "from trip to trip it carries")
            flag = (trip.goes_on or builder.constant(True, i1)).reshape()
            yielded = [*map(builder.value_of, [*trip.states, *trip.stacked, flag])]
        changed = {
            (i, axis)
            for i, (shape, x) in enumerate(zip(shapes, trip.states))
            for axis, (a, b) in enumerate(zip(shape, x.shape))
            if sizes.drop_assumptions(assumptions.refine(a - b)) != 0
        }
        if changed <= changing:
            block.add_op(control.YieldOp(yielded))
            return block, trip, shapes
        # A concat ignores the other axes of an empty state. They may stay once it has elements.
        changing |= {(i, axis) for i, axis in changed if shapes[i][axis] == 0} or changed
        block.drop_all_references()


def place_requirements(
    builder: TensorBuilder, block: Block, required: Sequence[int], known: set[str]
) -> None:
    """Put each requirement in the outermost block that defines its symbols, given those known around it."""
    ops = [op for op in block.ops if isinstance(op, control.ControlOp)]
    lengths = [n for x in block.args for n in shaped(x).shape]
    lengths += [n for op in ops for x in op.results for n in shaped(x).shape]
    lengths += [n for op in ops if isinstance(op, control.ReadSizesOp) for n in op.sizes]
    known = known.union(sizes.find_symbols(*lengths))
    own = [size for size in required if known.issuperset(sizes.find_symbols(size))]
    if own and block.last_op:
        block.insert_ops_before(_build_requires(builder, own), block.last_op)
    for region in (region for op in ops for region in op.regions):
        place_requirements(builder, region.block, [x for x in required if x not in own], known)
