"""The rules of a launch plan whose sizes are symbolic."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr.algebra import sizes
from mixr.algebra.samples import choose_samples, format_values
from mixr.dialects import dims, simt
from mixr.dialects.host.plan import (
    AllocOp,
    LaunchOp,
    ResultOp,
    TensorMapOp,
    buffer_behind,
    buffer_bytes,
    find_overwritten,
)
from mixr.dialects.syntax import get_attr, location_of
from mixr.dialects.typed_op import blame, require


def verify_symbols(function: FuncOp, ops: Iterable[Operation], nests: Mapping[str, FuncOp]) -> None:
    """Require that the function's arguments give every symbol that the host has to evaluate."""
    given, checked = dims.find_symbols(function), set[int]()
    for op in ops:
        own = [n for n in _list_sizes(op, nests) if sizes.is_symbolic(n) and n not in checked]
        checked.update(own)
        for atom in sizes.walk_atoms(*own):
            if isinstance(atom, sizes.Symbol):
                with blame(op):
                    require(
                        given.get(atom.name) == sizes.symbol(atom.name, not atom.least),
                        f"uses the symbol {atom.text}, which no argument of its function has",
                    )
        if given and isinstance(op, AllocOp):
            with blame(op):
                message = "cannot have an offset, since each call lays out a plan with symbols anew"
                require(op.offset is None, message)


def _list_sizes(op: Operation, nests: Mapping[str, FuncOp]) -> Iterator[int]:
    if isinstance(op, AllocOp):
        yield buffer_bytes(op.result)
    elif isinstance(op, TensorMapOp):
        yield from (n for numbers in op.layout.layout for n in numbers)
    elif isinstance(op, LaunchOp):
        yield from (op.blocks, *op.sizes, *op.when, *op.requires)
        marks = simt.SCRATCH_BYTES, simt.FACTS["operations"], simt.FACTS["bytes"]
        yield from (get_attr(nests[op.kernel], mark, 0) for mark in marks)


def verify_variants(
    function: FuncOp, ops: Sequence[Operation], writes: Mapping[str, Sequence[bool]]
) -> None:
    """Require, at a few sizes, that some variant fills each buffer that is then read or returned.

    `writes` tells for each kernel which of its arguments it writes.
    """
    writers: dict[SSAValue, list[LaunchOp]] = {}
    readers: list[tuple[LaunchOp | ResultOp, SSAValue]] = []
    for op in ops:
        if isinstance(op, ResultOp):
            readers.append((op, op.buffer))
        elif isinstance(op, LaunchOp):
            for buffer, is_written in zip(map(buffer_behind, op.arguments), writes[op.kernel]):
                if is_written:
                    writers.setdefault(buffer, []).append(op)
                else:
                    readers.append((op, buffer))
    readers = [pair for pair in readers if find_overwritten(pair[1]) is None]
    readers = [pair for pair in readers if any(x.when for x in writers.get(pair[1], ()))]
    if not readers or not (ranges := dims.read_ranges(function)):
        return
    launches = [op for op in ops if isinstance(op, LaunchOp)]
    conditions = {op: (*op.when, op.blocks - 1) for op in launches}
    needed = {n for each in conditions.values() for n in each}
    needed |= {buffer_bytes(buffer) for _, buffer in readers}
    for values in choose_samples(ranges, dims.read_requirements(function)):
        value_of = {n: sizes.estimate(n, values.__getitem__) for n in needed}
        running = {op for op in launches if min(map(value_of.__getitem__, conditions[op])) >= 0}
        for op, buffer in readers:
            is_used = (op in running or isinstance(op, ResultOp)) and value_of[buffer_bytes(buffer)]
            if is_used and running.isdisjoint(writers[buffer]):
                with blame(op):
                    require(
                        False,
                        f"needs the buffer that the launch at {location_of(writers[buffer][0])} "
                        f"fills, but no variant of that runs where {format_values(values)}",
                    )
