"""Give a name to each `?` in rocMLIR's types, so that such a file compiles once for all sizes.

Each `?` length starts as a symbol of its own. Each op then says which lengths must be equal, and what
its result's are. A symbol that is left is called after its first place: `arg1_0` is axis 0 of argument
1. A `?` stride is that of a packed tensor. This runs after parsing and before verifying.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import Rewriter

from mixr.algebra import sizes
from mixr.dialects import dims, functions
from mixr.dialects.migraphx import Shaped, TensorOp
from mixr.dialects.substitution import substitute_arguments, substitute_op, substitute_type
from mixr.dialects.syntax import get_attr, location_of
from mixr.dialects.typed_op import blame
from mixr.support import limits
from mixr.support.errors import Error


def name_open_lengths(module: ModuleOp) -> None:
    """Rewrite each function that has a `?`. An op that does not fit is left for the verifier."""
    found = [op for op in module.walk() if isinstance(op, FuncOp) and _is_well_formed(op)]
    if any(map(_has_unnamed, found)):
        namer = _Namer(found)
        for function in found:
            namer.infer(function)
        namer.finish()


def _is_well_formed(function: FuncOp) -> bool:
    type = function.properties.get("function_type")
    if not isinstance(type, FunctionType) or [len(x.blocks) for x in function.regions] != [1]:
        return False
    last = function.body.block.last_op
    returns = isinstance(last, ReturnOp) and last.operand_types == type.outputs.data
    return returns and function.body.block.arg_types == type.inputs.data


def _list_values(function: FuncOp) -> list[SSAValue]:
    return [*function.args, *(result for op in function.body.ops for result in op.results)]


def _is_unnamed(type: Attribute) -> bool:
    return isinstance(type, Shaped) and type.is_dynamic


def _has_unnamed(function: FuncOp) -> bool:
    return any(_is_unnamed(value.type) for value in _list_values(function))


def _list_lengths(values: Iterable[SSAValue]) -> list[int]:
    return [n for value in values if isinstance(value.type, Shaped) for n in value.type.shape]


def _pack_strides(shape: list[int], given: tuple[int, ...]) -> list[int]:
    """Put the axes whose strides are `?` outside of all the others, in row-major order."""
    strides = list(given)
    known = [(stride, n) for stride, n in zip(given, shape) if sizes.is_below(0, stride)]
    reaches = (stride * (n if n != 0 else 1) for stride, n in known)
    outermost = max(
        zip((stride for stride, _ in known), reaches),
        key=lambda pair: tuple(map(sizes.measure_magnitude, pair)),
        default=(1, 1),
    )
    reach = outermost[1]
    for axis in reversed(range(len(shape))):
        if sizes.is_below(given[axis], 0):
            strides[axis], reach = reach, reach * (shape[axis] if shape[axis] != 0 else 1)
    return strides


def _adopt_inferred_lengths(op: TensorOp) -> None:
    """Write a result's lengths as the shape rule does, with what it assumes of their factors."""
    type, shape = op.type, op.infer().shape
    plain, wanted = ([*map(sizes.drop_assumptions, each)] for each in (type.shape, shape))
    if type.shape != shape and plain == wanted:
        adopted = Shaped.of(shape, type.dtype, None if type.is_packed else type.strides)
        Rewriter.replace_value_with_new_type(op.result, adopted)


class _Namer:
    """A namer solves for the lengths of a whole module, since a call has its callee's types."""

    def __init__(self, found: list[FuncOp]):
        self.functions = found
        self.named = {get_attr(function, "sym_name"): function for function in reversed(found)}
        self.taken = {name for function in found for name in dims.find_symbols(function)}
        self.fresh = (name for i in count() if (name := f"unnamed{i}") not in self.taken)
        self.ages: dict[str, int] = {}
        """The symbols that stand for a `?` are numbered in the order in which they were made."""
        self.given: set[str] = set()
        """These symbols are the lengths of arguments."""
        self.solved: dict[str, int] = {}
        self.seen: set[FuncOp] = set()
        self.is_complete = True

    def infer(self, function: FuncOp, depth: int = 0) -> None:
        if function in self.seen:
            return
        self.seen.add(function)
        limits.NESTING.check(depth, "this chain of calls", location_of(function))
        with blame(function):
            for argument in function.args:
                self._open(argument)
        self.given.update(sizes.find_symbols(*_list_lengths(function.args)))
        for op in function.body.ops:
            declared = op.result_types
            if functions.is_call(op) and (callee := self.named.get(get_attr(op, "callee"))):
                self.infer(callee, depth + 1)
                with blame(op):
                    self._infer_call(op, callee)
            elif isinstance(op, TensorOp) and not self._infer_op(op):
                for result, type in zip(op.results, declared):
                    Rewriter.replace_value_with_new_type(result, type)
                self.is_complete = False
                return

    def _infer_op(self, op: TensorOp) -> bool:
        with suppress(Exception):  # The verifier meets the same fault, and explains it.
            op.get_irdl_definition().verify(op)
            self._open(op.result)
            self._refresh(op)
            self._unify(op.list_equal_lengths())
            self._refresh(op)
            self._unify(zip(op.type.shape, op.infer().shape))
            self._refresh(op)
            _adopt_inferred_lengths(op)
            op.verify_()
            return True
        return False

    def _infer_call(self, call: Operation, callee: FuncOp) -> None:
        for result in call.results:
            self._open(result)
        *_, last = callee.body.ops
        ours, theirs = (*call.operands, *functions.outputs_of(call)), (*callee.args, *last.operands)
        self._unify(zip(_list_lengths(ours), _list_lengths(theirs)))

    def _open(self, value: SSAValue) -> None:
        """Give each `?` length of a value a new symbol."""
        if isinstance(type := value.type, Shaped) and type.is_dynamic:
            shape = [self._make_symbol() if sizes.is_below(n, 0) else n for n in type.shape]
            opened = Shaped.of(shape, type.dtype, _pack_strides(shape, type.strides))
            Rewriter.replace_value_with_new_type(value, opened)

    def _make_symbol(self) -> int:
        self.ages[name := next(self.fresh)] = len(self.ages)
        return sizes.symbol(name)

    def _refresh(self, op: Operation) -> None:
        for value in {*op.operands, *op.results}:
            if isinstance(value.type, Shaped):
                substitute_type(
                    value, self._resolve_symbols(*value.type.shape, *value.type.strides)
                )

    def _resolve_symbols(self, *used: int) -> dict[str, int]:
        """Return the solved symbols of some sizes, each in terms of unsolved ones."""
        names = sizes.find_symbols(*used).keys() & self.solved.keys()
        for name in names:
            self.solved[name] = self._resolve(self.solved[name])
        return {name: self.solved[name] for name in names}

    def _resolve(self, size: int) -> int:
        plain = sizes.drop_assumptions(size)
        return sizes.substitute(plain, self._resolve_symbols(plain))

    def _unify(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Make lengths equal by solving for a symbol: a result's, or else one that stays positive."""
        for a, b in list(pairs):
            difference, options = self._resolve(a - b), list[tuple[tuple[int, ...], str, int]]()
            for name, symbol in sizes.find_symbols(difference).items():
                if name in self.ages and (line := sizes.solve_for(difference, symbol)):
                    factor, rest = line
                    if sizes.divides(factor, rest) and not sizes.is_below(
                        value := -rest // factor, 0
                    ):
                        rank = name not in self.given, sizes.is_length(value), self.ages[name]
                        options.append((rank, name, value))
            if options:
                _, name, value = max(options)
                self.solved[name] = value

    def finish(self) -> None:
        """Write the solution into every type, with the symbols' final names."""
        for function in self.functions:
            for op in function.body.ops:
                with blame(op):
                    self._refresh(op)
            with blame(function):
                substitute_arguments(function, self._resolve_symbols(*_list_lengths(function.args)))
        names = self._choose_names()
        for function in self.functions:
            if self.is_complete:
                self._require_known(function)
            substitute_arguments(function, names)
            for op in function.body.ops:
                substitute_op(op, names)
            *_, last = function.body.ops
            types = function.body.block.arg_types, last.operand_types
            function.function_type = FunctionType.from_lists(*types)

    def _choose_names(self) -> dict[str, int]:
        signatures = [sizes.find_symbols(*_list_lengths(each.args)) for each in self.functions]
        places = [
            (f"arg{number}_{axis}", length)
            for function in self.functions
            for number, argument in enumerate(function.args)
            for axis, length in enumerate(_list_lengths([argument]))
        ]
        chosen: dict[str, str] = {}
        for name, length in places:
            if (old := sizes.format_bare(length)) in self.ages and old not in chosen:
                beside = {chosen.get(x, x) for each in signatures if old in each for x in each}
                while name in beside:
                    name += "_"
                chosen[old] = name
        return {old: sizes.symbol(name) for old, name in chosen.items()}

    def _require_known(self, function: FuncOp) -> None:
        known = sizes.find_symbols(*_list_lengths(function.args))
        for op in function.body.ops:
            used = sizes.find_symbols(*_list_lengths(op.results))
            if any(name in self.ages and name not in known for name in used):
                raise Error(
                    f"{op.name} has a `?` in its result that follows from no argument;"
                    " write that length as a size, such as [batch]",
                    location_of(op),
                )
