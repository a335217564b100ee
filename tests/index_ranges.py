"""Follow the range of each position through a loop nest, for kernels that are too large to run.

It reads only the emitted IR, so it shares no mistake with the builder that chose the types.
"""

import operator

from xdsl.dialects import scf

from mixr.dialects import arithmetic, simt
from mixr.dialects.syntax import dtype_of, get_attr

EXACT = {"addi": operator.add, "subi": operator.sub, "muli": operator.mul}
CLAMPS = {"minsi": min, "maxsi": max}
COPIES = "shuffle", "extract", "broadcast", "read_first_lane", "extsi", "trunci"


def _limits(value):
    half = 1 << dtype_of(value.type).bits - 1
    return -half, half - 1


def _hull(numbers):
    return min(numbers := list(numbers)), max(numbers)


def _range(op, given):
    """None stands for data, which may be anything."""
    kind = op.name.partition(".")[2]
    if kind == "constant":
        return _hull(arithmetic.constant_values(op))
    if kind == "minui" and given[1]:
        return 0, given[1][1]
    if kind in CLAMPS and any(given):
        return tuple(map(CLAMPS[kind], *(x or _limits(op.results[0]) for x in given)))
    given = given[kind == "select" :]
    if not all(given):
        return None
    if kind in (*COPIES, "select"):
        return _hull(end for each in given for end in each)
    if kind in EXACT:
        return _hull(EXACT[kind](x, y) for x in given[0] for y in given[1])
    if kind in ("divui", "remui") and given[0][0] >= 0:
        (low, high), (by, _) = given
        assert by > 0, f"{op} divides by {by}"
        return (low // by, high // by) if kind == "divui" else (0, min(high, by - 1))
    return None


def furthest_elements(kernel, blocks):
    """For each argument, the furthest that a run can start. Asserts that no position wraps."""
    known, furthest = {}, {}

    def note(value, span, op):
        low, high = _limits(value)
        assert span is None or low <= span[0] <= span[1] <= high, f"{op.name} can be {span}"
        known[value] = span

    for op in kernel.walk():
        given = [known.get(value) for value in op.operands]
        if op.name.startswith("arith.") or isinstance(op, scf.ForOp):
            alike = op.operand_types[op.name == "arith.select" : 3]
            assert len(set(alike)) <= 1, f"{op.name} mixes {', '.join(map(str, alike))}"
        if isinstance(op, scf.ForOp) and all(given[:3]):
            (start, _), (_, stop), (_, step) = given[:3]
            assert start < stop, f"a loop goes from {start} to {stop}"
            note(op.ub, (stop, stop - 1 + step), op)
            known[op.ub], known[op.body.block.args[0]] = given[1], (start, stop - 1)
        elif isinstance(op, simt.ParallelOp):
            note(op.tasks.block.args[0], (0, blocks - 1), op)
        elif isinstance(op, simt.ThreadIdOp | simt.BlockIdOp):
            count = blocks if isinstance(op, simt.BlockIdOp) else get_attr(kernel, simt.THREADS)
            note(op.result, (0, count - 1), op)
        elif isinstance(op, simt.LoadOp | simt.StoreOp | simt.AsyncCopyOp):
            if op.buffer in kernel.args and known.get(op.index):
                last = known[op.index][1] + max(op.offsets)
                furthest[op.buffer.index] = max(last, furthest.get(op.buffer.index, 0))
        elif len(op.results) == 1 and not op.regions:
            dtype = dtype_of(op.results[0].type)
            if not dtype.is_float and dtype.bits >= 32:
                note(op.results[0], _range(op, given), op)
    return furthest
