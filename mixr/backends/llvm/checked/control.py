"""Print blocks, the ops of `scf`, and calls."""

from collections.abc import Sequence
from functools import singledispatch

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import i1
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.traits import IsTerminator, SymbolTable

from mixr.backends.llvm.checked.emitter import Emitter, ModuleText
from mixr.backends.llvm.checked.loops import count, count_up
from mixr.backends.llvm.checked.memrefs import print_memref_op
from mixr.backends.llvm.checked.scalars import print_scalar_op
from mixr.backends.nest_state import STOP
from mixr.dialects.syntax import location_of
from mixr.support.errors import Error

LOOPS = scf.ForOp, scf.WhileOp, scf.ParallelOp


def print_function(module: ModuleText, function: FuncOp) -> str:
    """Define a function and all that it calls, once. Return its type and its name, for a call."""
    if function in module.functions:
        if (signature := module.functions[function]) is None:
            raise Error(f"@{function.sym_name.data} calls itself")
        return signature
    if function.is_declaration:
        raise Error(f"@{function.sym_name.data} has no body, so mixr cannot call it")
    module.functions[function], name = None, f"@function{len(module.functions)}"
    results = function.function_type.outputs.data
    e = Emitter(module, f"{{{', '.join(['i1', *map(module.type_of, results)])}}}")
    arguments = [f"%argument{i}" for i in range(len(function.args))]
    end = _print_region(e, function.body, arguments)
    if not isinstance(end, ReturnOp):
        raise Error("a function must end with a func.return", location_of(end))
    whole = e.emit(f"insertvalue {e.return_type} poison, i1 true, 0")
    for i, value in enumerate(_expect_types(end, end.operands, results), 1):
        whole = e.emit(f"insertvalue {e.return_type} {whole}, {e.typed(value)}, {i}")
    signature = module.functions[function] = f"{e.return_type} {name}"
    header = (
        f"define internal {signature}({', '.join(['ptr %state', *map(e.typed, function.args)])}) {{"
    )
    module.definitions[
        "\n".join([header, *e.allocas, *e.lines, f"ret {e.return_type} {whole}", "}"])
    ] = None
    return signature


def _print_region(e: Emitter, region: Region, arguments: Sequence[str] = ()) -> Operation:
    """Print all but the terminator of a region's block, and return that terminator."""
    if len(region.blocks) != 1 or len(region.block.args) != len(arguments):
        raise Error(f"this region must be one block with {len(arguments)} arguments")
    e.values |= zip(region.block.args, arguments)
    for op in region.block.ops:
        if op.has_trait(IsTerminator):
            return op
        try:
            e.values |= zip(op.results, _print_op(op, e))
        except Error as error:
            raise error.at(location_of(op)) from None
    raise Error("this region has no terminator")


def _expect_types(
    op: Operation, values: Sequence[SSAValue], types: Sequence[Attribute]
) -> Sequence[SSAValue]:
    if [value.type for value in values] != list(types):
        raise Error(f"{op.name} must give ({', '.join(map(str, types))})", location_of(op))
    return values


class _Variables:
    """These hold what a terminator passes to a block's arguments or to an op's results."""

    def __init__(self, e: Emitter, receivers: Sequence[SSAValue]):
        self.e, self.receivers = e, receivers
        self.slots = [e.reserve(e.type_of(each)) for each in receivers]

    def assign(self, op: Operation, values: Sequence[SSAValue]) -> None:
        _expect_types(op, values, [each.type for each in self.receivers])
        for value, slot in zip(values, self.slots):
            self.e.do(f"store {self.e.typed(value)}, ptr {slot}")

    def assign_yielded(self, region: Region, arguments: Sequence[str] = ()) -> None:
        end = _print_region(self.e, region, arguments)
        self.assign(end, end.operands)

    def read(self) -> list[str]:
        pairs = zip(self.receivers, self.slots)
        return [self.e.emit(f"load {self.e.type_of(each)}, ptr {slot}") for each, slot in pairs]


def _leave_if_stopped(e: Emitter) -> None:
    e.leave_unless(e.emit(f"icmp eq i8 {e.emit(f'load volatile i8, ptr {e.field(STOP)}')}, 0"))


def _require_step(e: Emitter, op: Operation, end: SSAValue, step: SSAValue) -> None:
    type = e.type_of(step)
    e.require(e.emit(f"icmp sgt {e.typed(step)}, 0"), op, "needs a step above 0")
    room = e.emit(f"sub {type} {(1 << int(type[1:]) - 1) - 1}, {e.values[step]}")
    e.require(
        e.emit(f"icmp sle {e.typed(end)}, {room}"), op, "has a bound so large that it overflows"
    )


@singledispatch
def _print_op(op: Operation, e: Emitter) -> list[str]:
    """Return the op's results."""
    if op.dialect_name() in ("arith", "math"):
        return print_scalar_op(e, op)
    return print_memref_op(op, e)


@_print_op.register
def _print_for(op: scf.ForOp, e: Emitter) -> list[str]:
    _require_step(e, op, op.ub, op.step)
    carried = _Variables(e, op.results)
    carried.assign(op, op.iter_args)
    with count(e, e.type_of(op.lb), e.values[op.lb], e.values[op.ub], e.values[op.step]) as i:
        if any(isinstance(inner, LOOPS) for inner in op.body.ops):
            _leave_if_stopped(e)
        carried.assign_yielded(op.body, [i, *carried.read()])
    return carried.read()


@_print_op.register
def _print_parallel(op: scf.ParallelOp, e: Emitter) -> list[str]:
    """The iterations run from the last to the first, so that one which needs an earlier one fails."""
    reduced, trips, ranges = (
        _Variables(e, op.results),
        list[str](),
        list(zip(op.lowerBound, op.upperBound, op.step)),
    )
    reduced.assign(op, op.initVals)
    for start, end, step in ranges:
        _require_step(e, op, end, step)
        span = e.emit(f"sub {e.typed(end)}, {e.values[start]}")
        raised = e.emit(f"add i64 {span}, {e.emit(f'sub {e.typed(step)}, 1')}")
        trips.append(e.emit(f"sdiv i64 {raised}, {e.values[step]}"))
    with count_up(e, trips) as counters:
        _leave_if_stopped(e)
        positions: list[str] = []
        for counter, total, (start, _, step) in zip(counters, trips, ranges):
            trip = e.emit(f"sub i64 {e.emit(f'sub i64 {total}, 1')}, {counter}")
            positions.append(
                e.emit(f"add {e.typed(start)}, {e.emit(f'mul {e.typed(step)}, {trip}')}")
            )
        end = _print_region(e, op.body, positions)
        terms = zip(end.regions, reduced.read(), end.operands)
        combined = [
            _print_region(e, how, [so_far, e.values[term]]).operands[0]
            for how, so_far, term in terms
        ]
        reduced.assign(end, combined)
    return reduced.read()


@_print_op.register
def _print_while(op: scf.WhileOp, e: Emitter) -> list[str]:
    carried, passed = _Variables(e, op.before_region.block.args), _Variables(e, op.results)
    head, body, after = (e.new_name(stem) for stem in ("head", "body", "after"))
    carried.assign(op, op.arguments)
    e.do(f"br label %{head}")
    e.start(head)
    _leave_if_stopped(e)
    test = _print_region(e, op.before_region, carried.read())
    if not isinstance(test, scf.ConditionOp):
        raise Error("the first region of an scf.while must end with an scf.condition")
    passed.assign(test, test.args)
    e.do(f"br {e.typed(test.condition)}, label %{body}, label %{after}")
    e.start(body)
    carried.assign_yielded(op.after_region, passed.read())
    e.do(f"br label %{head}")
    e.start(after)
    return passed.read()


@_print_op.register
def _print_if(op: scf.IfOp, e: Emitter) -> list[str]:
    labels = e.new_name("then"), e.new_name("else")
    (condition,) = _expect_types(op, [op.cond], [i1])
    e.do(f"br {e.typed(condition)}, label %{labels[0]}, label %{labels[1]}")
    return _print_branches(e, op, labels)


@_print_op.register
def _print_switch(op: scf.IndexSwitchOp, e: Emitter) -> list[str]:
    default, *labels = (e.new_name("case") for _ in op.regions)
    cases = " ".join(f"i64 {n}, label %{label}" for n, label in zip(op.cases.get_values(), labels))
    e.do(f"switch {e.typed(op.arg)}, label %{default} [{cases}]")
    return _print_branches(e, op, [default, *labels])


def _print_branches(e: Emitter, op: Operation, labels: Sequence[str]) -> list[str]:
    results, after = _Variables(e, op.results), e.new_name("after")
    for label, region in zip(labels, op.regions):
        e.start(label)
        if region.blocks:
            results.assign_yielded(region)
        elif op.results:
            raise Error(f"{op.name} has results, so it needs an else")
        e.do(f"br label %{after}")
    e.start(after)
    return results.read()


@_print_op.register
def _print_scope(op: scf.ExecuteRegionOp | memref.AllocaScopeOp, e: Emitter) -> list[str]:
    results = _Variables(e, op.results)
    results.assign_yielded(op.regions[0])
    return results.read()


@_print_op.register
def _print_call(op: CallOp, e: Emitter) -> list[str]:
    callee = SymbolTable.lookup_symbol(op, op.callee)
    if not isinstance(callee, FuncOp) or op.operand_types != callee.function_type.inputs.data:
        raise Error(f"{op.callee} is not a function that a loop nest can call")
    signature = print_function(e.module, callee)
    whole = e.emit(f"call {signature}({', '.join(['ptr %state', *map(e.typed, op.operands)])})")
    struct = signature.rpartition(" ")[0]
    passed, *results = (
        e.emit(f"extractvalue {struct} {whole}, {i}") for i in range(1 + len(op.results))
    )
    e.leave_unless(passed)
    return results
