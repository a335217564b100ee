"""The `keep-state` pass makes a model update its caches in place, at a fixed capacity.

A state is an input whose next value is an output. It is of one of three kinds:

- It grows, as `concat(past, new)` does. Its length becomes data, and `padding.py` rewrites the ops.
- The model writes into it at positions from data. Its open axis just gets the capacity as its length.
- It keeps its shape, as a recurrent network's does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.dialects import dims, functions, signature
from mixr.dialects import migraphx as mx
from mixr.dialects.control import has_control_flow
from mixr.dialects.migraphx import shaped
from mixr.dialects.syntax import get_attr, location_of
from mixr.dtypes import i32, i64
from mixr.support.errors import Error
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.graph.decompose import decompose_function
from mixr.transforms.graph.specialize import specialize_function
from mixr.transforms.state.padding import Padder
from mixr.transforms.state.positions import PositionBuilder

PAST, PRESENT = "past_key_values.", "present."
LENGTHS, EXCESS = "mixr.lengths", "mixr.excess"
"""These name the input with the values of the growing symbols, and the output that tells of a full cache."""


@dataclass(frozen=True)
class StatePlan:
    """This says what the states of a function are, and which of its symbols grow with them."""

    pairs: Mapping[int, int]
    """The number of each state's input maps to that of its output."""
    capacity: int
    growth: Mapping[str, int]
    """Each symbol that counts a state's rows maps to its value in the next call."""
    masks: tuple[str, ...]
    """These symbols grow too, but the shape of a mask gives their values."""
    filled: tuple[str, ...]
    """These symbols are the capacity."""
    ends: tuple[int, ...]
    """A call fits if each of these sizes is at most the capacity."""

    @property
    def growing(self) -> tuple[str, ...]:
        return *self.growth, *self.masks


def find_pairs(
    inputs: Sequence[str], outputs: Sequence[str], named: Mapping[str, str] | None
) -> dict[int, int]:
    """Return the output of each state by its input: each past's present, and any that are `named`."""
    usual = {x: PRESENT + x.removeprefix(PAST) for x in inputs if x.startswith(PAST)}
    pairs = {x: y for x, y in usual.items() if y in outputs} | dict(named or {})
    for role, given, known in ("input", pairs, inputs), ("output", pairs.values(), outputs):
        if unknown := [name for name in given if name not in known]:
            raise Error(f"pairs names the {role} {unknown[0]!r}, but there are {', '.join(known)}")
    if len(set(pairs.values())) < len(pairs):
        raise Error("pairs gives one output to two inputs")
    if not pairs:
        raise Error(
            f"no input {PAST}* has an output {PRESENT}*; name the states, as pairs={{input: output}}"
        )
    return {inputs.index(x): outputs.index(y) for x, y in pairs.items()}


def plan_state(function: FuncOp, pairs: Mapping[int, int], capacity: int | None) -> StatePlan:
    if has_control_flow(function):
        raise Error("a model with a branch, a loop or a size from data cannot keep its state")
    names, ops = signature.input_names(function), list(function.body.ops)
    arguments, results = functions.argument_types(function), functions.result_types(function)
    symbols, ranges = dims.find_symbols(function), dims.read_ranges(function)
    name_of = {symbol: name for name, symbol in symbols.items()}
    scattered = (op.type.shape[op.along] for op in ops if isinstance(op, mx.ScatterOp))
    written = sizes.find_symbols(*scattered)
    growth, filled = dict[str, int](), dict[str, None]()
    for i, j in pairs.items():
        for old, new in zip(arguments[i].shape, results[j].shape):
            if (name := name_of.get(old)) is None:
                continue
            is_appended = new != old and name not in sizes.find_symbols(new - old)
            if name in written and not is_appended:
                filled[name] = None
            elif new != old and growth.setdefault(name, new) != new:
                raise Error(f"the states whose length is {name} grow by different amounts")
            if name in growth and ranges[name].low > 0:
                raise Error(
                    f"'{names[i]}' starts empty, but {name} is at least {ranges[name].low};"
                    " compile with a range for it that starts at 0"
                )
    if capacity is None and (growth or filled):
        raise Error(f"give a capacity for {', '.join([*growth, *filled])}")
    fed = {names[i]: arguments[i].shape for i in range(len(names)) if i not in pairs}
    masks = _find_mask_lengths(fed, name_of) if capacity else []
    masks = [name for name in masks if name not in growth and name not in filled]
    joined = (op for op in ops if isinstance(op, mx.ConcatOp))
    appends = (op for op in joined if name_of.get(op.inputs[0].shape[op.along]) in growth)
    totals = [op.type.shape[op.along] for op in appends]
    ends = dict.fromkeys([*growth.values(), *totals, *(symbols[x] for x in (*growth, *masks))])
    return StatePlan(pairs, capacity or 0, growth, tuple(masks), tuple(filled), tuple(ends))


def _find_mask_lengths(
    shapes: Mapping[str, Sequence[int]], name_of: Mapping[int, str]
) -> list[str]:
    """Return the symbols that only masks have, as their last axes."""
    last, others = dict[str, None](), list[int]()
    for name, shape in shapes.items():
        if "mask" in name.lower() and shape and shape[-1] in name_of:
            last[name_of[shape[-1]]], shape = None, shape[:-1]
        others += shape
    return [name for name in last if name not in sizes.find_symbols(*others)]


def keep_state(source: FuncOp, plan: StatePlan, fixed: sizes.Values) -> FuncOp:
    """Return a function, in a module of its own, whose states overwrite their inputs.

    The symbols in `fixed` get those values. If any grow, it takes `LENGTHS` after the other inputs. If
    the model chooses where it writes, a last output `EXCESS` is at least 0 if that was past the end.
    """
    old = isolate_function(source)[1]
    decompose_function(old)
    dims.derive_requirements(old)
    specialize_function(old, fixed := {**fixed, **dict.fromkeys(plan.filled, plan.capacity)})
    _skip_clearing(old, [old.args[i] for i in plan.pairs])
    b, names = PositionBuilder(), signature.input_names(old)
    lengths = b.argument([len(plan.growing)], i32) if plan.growing else None
    for i, name in enumerate(plan.growing if lengths else ()):
        assert lengths is not None
        b.symbols[name] = b.op("slice", lengths, axes=[0], starts=[i], ends=[i + 1])
    padder = Padder(b, plan.capacity, [sizes.substitute(end, fixed) for end in plan.ends])
    for i, argument in enumerate(old.args):
        type = shaped(argument)
        if i < len(names):  # A session packs its inputs, and pads them with zeros.
            type = mx.Shaped.of(padder.pad_shape(type.shape), type.dtype)
            if sum(map(padder.grows, shaped(argument).shape)) == 1:
                padder.fills[argument] = 0
        padder.values[argument] = b.entry.insert_arg(type, i + (i >= len(names) and bool(lengths)))

    *body, last = old.body.ops
    for op in body:
        assert isinstance(op, mx.TensorOp)
        padder.add(op)
    outputs = signature.output_names(old)
    for i, j in plan.pairs.items():
        _check_pair(padder, old.args[i], last.operands[j], names[i], outputs[j])
    results = [padder.values[value] for value in last.operands]
    for j in plan.pairs.values():  # The next call takes the padding of a state to be zeros.
        for axis, n in enumerate(shaped(last.operands[j]).shape):
            if padder.grows(n):
                results[j] = padder.fill(last.operands[j], axis, 0)
    excess = _measure_excess(padder, old, plan)

    function = functions.select(b.module(functions.name_of(old), [*results, *excess]))
    function.location, function.attributes = old.location, dict(old.attributes)
    count, extra = len(names), [LENGTHS] if lengths else []
    booleans = [i + (i >= count) * len(extra) for i in get_attr(old, signature.BOOLEANS, ())]
    signature.describe(function, names + extra, outputs + [EXCESS] * len(excess), booleans)
    signature.mark_overwrites(function, {j: i for i, j in plan.pairs.items()})
    _restate_dims(function, old, padder)
    return function


def _skip_clearing(function: FuncOp, states: Sequence[SSAValue]) -> None:
    """Leave out the ops that zero a state's unseen rows. Those hold zeros, or tokens of padding."""
    for op in list(function.body.ops):
        if isinstance(op, mx.WhereOp) and signature.CLEARS_CACHE in op.attributes:
            source = cache = op.operands[1]
            while isinstance(source.owner, mx.PadOp | mx.ViewOp):
                source = source.owner.operands[0]
            if source in states:
                Rewriter.replace_op(op, [], [cache])


def _check_pair(padder: Padder, old: SSAValue, new: SSAValue, input: str, output: str) -> None:
    before, after = (shaped(padder.values[value]) for value in (old, new))
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        raise Error(
            f"output '{output}' is {shaped(new).brief}, so it cannot take the place of input"
            f" '{input}', which is {shaped(old).brief}"
        )


def _measure_excess(padder: Padder, function: FuncOp, plan: StatePlan) -> list[SSAValue]:
    """Return how far past the last row of a state the model's own scatters write, less 1, if it has any."""
    b, states = padder.b, set[SSAValue](function.args[i] for i in plan.pairs)
    found: dict[SSAValue, None] = {}
    for op in function.body.ops:
        if states.isdisjoint(op.operands[:1]):
            continue
        if isinstance(op, mx.ViewOp | mx.PadOp | mx.ScatterOp):
            states.add(op.result)
        if isinstance(op, mx.ScatterOp) and not padder.grows(length := op.type.shape[op.along]):
            indices = b.convert(padder.values[op.indices], i64)
            flat = b.reshape(indices, shaped(indices).count)
            end = b.size(padder.resolve(length), i64)
            found[b.op("reduce_max", b.op("sub", flat, end), axes=[0])] = None
    if len(found) > 1:
        return [b.op("reduce_max", b.op("concat", *found, axis=0), axes=[0])]
    return list(found)


def _restate_dims(function: FuncOp, old: FuncOp, padder: Padder) -> None:
    """Keep the ranges and requirements of the symbols that are left. A session checks the others."""
    for name in dims.DIMS, dims.REQUIRES:
        function.attributes.pop(name, None)
    ranges, left = dims.read_ranges(old), dims.find_symbols(function)
    if left:
        dims.write_ranges(function, {name: _limit(ranges[name], padder.capacity) for name in left})
    needed = (size for size in dims.read_requirements(old) if not padder.b.is_on_device(size))
    dims.add_requirements(function, needed)


def _limit(range: SizeRange, capacity: int) -> SizeRange:
    """No call is typical that would overfill the cache."""
    typical = max(range.low, min(range.typical, capacity or range.typical))
    return SizeRange(range.low, typical, range.high)


@dataclass(frozen=True)
class KeepState(ModulePass):
    """Make each past_key_values.* a cache of fixed capacity, which its present.* overwrites."""

    name = "keep-state"

    capacity: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions.graphs(op):
            try:
                names = signature.input_names(function), signature.output_names(function)
                plan = plan_state(function, find_pairs(*names, None), self.capacity)
                new = keep_state(function, plan, {})
            except Error as error:
                raise error.at(location_of(function)) from None
            new.detach()
            Rewriter.replace_op(function, new)
