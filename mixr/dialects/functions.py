"""This module finds the functions of a module, tells their kinds apart, and resolves calls.

A function that is lowered names its unlowered copy in `original_func`. That copy is marked
`mixr.reference`. A function `F_cpu_host` beside `F` is such a copy too.

References are sealed (see `references.py`). The lists here leave sealed functions out, and a
look-up that finds one returns a new copy of it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from xdsl.dialects.builtin import FunctionType, ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mixr.dialects import host, mhal, nests, simt
from mixr.dialects.control import has_control_flow
from mixr.dialects.migraphx import Shaped, TensorOp
from mixr.dialects.sealed import SealedOp, Symbol, peek, read, symbol_of
from mixr.dialects.syntax import get_attr, location_of
from mixr.support.errors import Error

REFERENCE = "mixr.reference"
ORIGINAL = "original_func"
TWIN = "_cpu_host"
COPY = "_reference"
"""This suffix ends the name of the copy that `keep-reference` makes."""
PERF_CONFIG = "perf_config"
"""This attribute of a function or an op pins a schedule."""
TARGET = simt.TARGET
KERNEL_MARKS = ("kernel", "rock.kernel")
ARCH_MARKS = ("arch", "rock.arch", "mhal.arch")
MOST_LISTED = 8
"""An error names at most this many functions."""


def symbols(module: ModuleOp) -> Iterator[Symbol]:
    """Yield each function with a body, sealed or not, outer ones first.

    Scheduled kernels and the helpers of loop nests are left out, since they take no tensors.
    """
    yield from _list_outer_symbols(module)
    for op in list(module.ops):
        if isinstance(op, ModuleOp):
            yield from symbols(op)


def _list_outer_symbols(module: ModuleOp) -> list[Symbol]:
    found = (op for op in module.ops if isinstance(op, Symbol))
    defined = [op for op in found if peek(op).body.blocks and simt.THREADS not in op.attributes]
    if any(map(nests.is_nest, defined)):
        return [op for op in defined if not _is_helper(peek(op))]
    return defined


def _is_helper(function: FuncOp) -> bool:
    """Return whether a function beside loop nests is only code that they may call."""
    types = (*function.function_type.inputs.data, *function.function_type.outputs.data)
    has_tensors = any(isinstance(type, Shaped) for type in types)
    return not has_tensors and not is_lowered(function) and ORIGINAL not in function.attributes


def symbols_by_name(module: ModuleOp) -> dict[str, Symbol]:
    """Map each name to its function. Where a harness repeats a name, the outer function has it."""
    return {name_of(symbol): symbol for symbol in reversed([*symbols(module)])}


def functions(module: ModuleOp) -> Iterator[FuncOp]:
    """Yield the functions that are not sealed."""
    return (symbol for symbol in symbols(module) if isinstance(symbol, FuncOp))


def outer_functions(module: ModuleOp) -> list[FuncOp]:
    return [symbol for symbol in _list_outer_symbols(module) if isinstance(symbol, FuncOp)]


def name_of(function: Symbol) -> str:
    return peek(function).sym_name.data


def argument_types(function: FuncOp) -> list[Shaped]:
    """Return the tensors that a function takes, at whatever level it is."""
    if nests.is_nest(function):
        return nests.read_tensors(function)[0]
    return _require_static_tensors(function, function.function_type.inputs.data)


def result_types(function: FuncOp) -> list[Shaped]:
    """Return the tensors that a function gives, at whatever level it is."""
    if nests.is_nest(function):
        return nests.read_tensors(function)[1]
    return _require_static_tensors(function, function.function_type.outputs.data)


def tensor_signature(function: FuncOp) -> FunctionType:
    """Return a function's type, and for a loop nest the type that it had as a graph."""
    if nests.is_nest(function):
        return FunctionType.from_lists(*nests.read_tensors(function))
    return function.function_type


def _require_static_tensors(function: FuncOp, types: Sequence[Attribute]) -> list[Shaped]:
    tensors = []
    for type in types:
        if not isinstance(type, Shaped) or type.is_dynamic:
            message = f"@{name_of(function)} needs static !migraphx.shaped types, but has {type}"
            raise Error(message, location_of(function))
        tensors.append(type)
    return tensors


def is_graph(function: FuncOp) -> bool:
    """Return whether a function is a graph that is still to be fused, and no wrapper or harness."""
    if is_lowered(function) or is_wrapper(function):
        return False
    ops = function.body.ops
    return any(isinstance(op, TensorOp) for op in ops) or bool(function.function_type.outputs.data)


def is_lowered(function: FuncOp) -> bool:
    return nests.is_nest(function) or any(op.dialect_name() == "host" for op in function.body.ops)


def is_wrapper(function: FuncOp) -> bool:
    """Return whether a function only hands its arguments to another and returns what that gives.

    A function with a reference of its own is no wrapper, or it would be judged by its callee's.
    """
    ops = (op for block in function.body.blocks for op in block.ops)
    found = list(islice((op for op in ops if not isinstance(op, mhal.AwaitOp)), 3))
    if len(found) != 2 or not is_call(found[0]):
        return False
    call, last = found
    if (*call.operands,) != function.args or (*last.operands,) != (*outputs_of(call),):
        return False
    name = get_attr(call, "callee")
    if nests.is_nest(function) and name not in symbols_by_name(top_module(function)):
        return False  # It calls a helper.
    return reference_name(symbol_of(function)) is None


def list_lowerable(module: ModuleOp) -> list[FuncOp]:
    """Return the functions that passes may change."""
    return [f for f in functions(module) if REFERENCE not in f.attributes]


def graphs(module: ModuleOp) -> list[FuncOp]:
    """Return the graphs that passes may change. One with control flow is changed in its stages."""
    return [f for f in list_lowerable(module) if is_graph(f) and not has_control_flow(f)]


def is_harness(function: FuncOp) -> bool:
    return any(isinstance(op, host.CallOp) for op in function.body.ops)


def find(module: ModuleOp, name: str, user: Operation | None = None) -> FuncOp:
    """Return the function of this name. Where a harness repeats the name, it is the outer one."""
    for symbol in symbols(module):
        if name_of(symbol) == name:
            return read(symbol)
    known = sorted({f"@{name_of(symbol)}" for symbol in symbols(module)})
    if len(known) > MOST_LISTED:
        known[MOST_LISTED:] = ["..."]
    listed = ", ".join(known) if known else "none"
    raise Error(
        f"there is no function @{name}; the module has {listed}", location_of(user or module)
    )


def is_call(op: Operation) -> bool:
    return isinstance(op, CallOp | mhal.LaunchOp)


def outputs_of(call: Operation) -> Sequence[SSAValue]:
    """Return a call's results, without the token that a launch gives first."""
    return call.results[1:] if isinstance(call, mhal.LaunchOp) else call.results


def expect_fit(call: Operation, callee: FuncOp) -> None:
    """Refuse a call whose types are not its callee's. A graph calls a loop nest with tensors."""
    given = FunctionType.from_lists(call.operand_types, [value.type for value in outputs_of(call)])
    if given != callee.function_type and given != tensor_signature(callee):
        raise Error(
            f"this call does not fit the signature of @{name_of(callee)}", location_of(call)
        )


class Callees:
    """This table gives the unlowered function that each call means, from one look at the module.

    A reference calls references. A `caller` that has a reference is the side under test, so it
    calls the functions as passes have left them, unless they are lowered already.
    """

    def __init__(self, module: ModuleOp, caller: FuncOp):
        self.module, self.named = module, symbols_by_name(module)
        self.is_under_test = reference_name(symbol_of(caller)) is not None
        self._found: dict[str, FuncOp] = {}

    def resolve(self, call: Operation) -> FuncOp:
        name = get_attr(call, "callee")
        if name not in self._found:
            self._found[name] = self._resolve(self.named.get(name) or find(self.module, name, call))
        return self._found[name]

    def _resolve(self, symbol: Symbol) -> FuncOp:
        function = read(symbol)
        if self.is_under_test:
            tested = _find_tested_function(symbol) if isinstance(symbol, SealedOp) else None
            if not is_lowered(tested or function):
                return tested or function
        return find_reference(function) if may_have_reference(symbol, self.named) else function


def top_module(op: Operation) -> ModuleOp:
    module = op.get_toplevel_object()
    assert isinstance(module, ModuleOp)
    return module


def callee(call: Operation) -> FuncOp:
    return find(top_module(call), get_attr(call, "callee"), call)


def find_used_symbols(nest: FuncOp) -> list[Operation]:
    """Return the functions and the globals beside a loop nest that it uses, directly or not."""
    siblings = {get_attr(op, "sym_name"): op for op in (nest.parent.ops if nest.parent else ())}
    used, pending = set[Operation](), list[Operation]([nest])
    while pending:
        for op in pending.pop().walk():
            found = siblings.get(get_attr(op, "callee") or get_attr(op, "name", ""))
            if found and found is not nest and found not in used:
                used.add(found)
                pending.append(found)
    return [op for op in siblings.values() if op in used]


def reference_name(symbol: Symbol) -> str | None:
    """Return the name of the function that is this one's reference."""
    function = peek(symbol)
    if (named := get_attr(function, ORIGINAL)) is not None:
        return named
    twin, copy = name_of(function) + TWIN, name_of(function) + COPY
    for op in symbol.parent.ops if symbol.parent else ():
        if not isinstance(op, Symbol):
            continue
        if name_of(op) == twin and tensor_signature(peek(op)) == tensor_signature(function):
            return twin
        # A pass that builds the function anew may lose its attributes, but not its reference.
        if name_of(op) == copy and REFERENCE in peek(op).attributes:
            return copy
    return None


def may_have_reference(symbol: Symbol, named: Mapping[str, Symbol]) -> bool:
    """This quick test spares most functions of a large module the search of `reference_name`."""
    name = name_of(symbol)
    return ORIGINAL in peek(symbol).attributes or name + TWIN in named or name + COPY in named


def _find_tested_function(reference: Symbol) -> FuncOp | None:
    """Return the function whose reference this is."""
    name = name_of(reference)
    for function in functions(top_module(reference)):
        likely = ORIGINAL in function.attributes or name.startswith(name_of(function) + "_")
        if likely and reference_name(function) == name:
            return function if function is not reference else None
    return None


def find_compiled_function(function: FuncOp) -> FuncOp:
    """Return the function whose kernels run for this one, which may be a wrapper or a reference."""
    seen = set[Symbol]()
    while (symbol := symbol_of(function)) not in seen:
        seen.add(symbol)
        if tested := _find_tested_function(symbol):
            return tested
        if not is_wrapper(function):
            return function
        function = callee(next(iter(function.body.ops)))
    raise Error(f"@{name_of(function)} calls itself", location_of(function))


def find_reference(function: FuncOp) -> FuncOp:
    """Return the unlowered function that says what this one means."""
    name = reference_name(symbol_of(function))
    return function if name is None else find(top_module(function), name, function)


def entry_points(module: ModuleOp) -> list[FuncOp]:
    """Return the outer functions that nothing calls, which a user wrote to be run."""
    module = _unwrap(module)
    outer, named = _list_outer_symbols(module), symbols_by_name(module)
    sealed = (peek(symbol) for symbol in symbols(module) if isinstance(symbol, SealedOp))
    calls = (op for root in (module, *sealed) for op in root.walk() if is_call(op))
    hidden = {get_attr(call, "callee") for call in calls}
    hidden |= {reference_name(symbol) for symbol in outer if may_have_reference(symbol, named)}
    entries = (symbol for symbol in outer if name_of(symbol) not in hidden)
    return [read(symbol) for symbol in entries if not is_harness(peek(symbol))]


def _unwrap(module: ModuleOp) -> ModuleOp:
    """Return the outermost module that has a function. A dump of the IR after each pass has several."""
    while not _list_outer_symbols(module):
        inner = [op for op in module.ops if isinstance(op, ModuleOp) and any(symbols(op))]
        if len(inner) > 1:
            raise Error(f"this file has {len(inner)} modules; keep one", location_of(inner[1]))
        if not inner:
            break
        (module,) = inner
    return module


def select(module: ModuleOp, name: str | None = None) -> FuncOp:
    """Return the function of this name, or else the only one that nothing calls."""
    if name is not None:
        return find(_unwrap(module), str(name).removeprefix("@"))
    entries = entry_points(module)
    if len(entries) != 1:
        names = ", ".join(f"@{name_of(f)}" for f in entries[:MOST_LISTED])
        message = (
            f"name one of this module's functions: {names}"
            if entries
            else "this module has no function"
        )
        raise Error(message, location_of(module))
    return entries[0]


def arch_of(function: FuncOp) -> str | None:
    """Return the target that a function or a module around it names, or else a kernel that it calls."""
    if own := _read_arch(function):
        return own
    calls = list(filter(is_call, function.body.ops))
    if not calls or not any(map(_read_arch, symbols(top_module(function)))):
        return None
    return next(
        filter(None, (_read_arch(find_compiled_function(callee(call))) for call in calls)), None
    )


def _read_arch(op: Operation | None) -> str | None:
    while op is not None:
        for mark in TARGET, *ARCH_MARKS:
            arch = get_attr(peek(op) if isinstance(op, SealedOp) else op, mark)
            if isinstance(arch, str) and arch:
                return arch
        op = op.parent_op()
    return None


class SymbolNamer:
    """This namer gives out symbol names that the module does not have, and none of them twice."""

    def __init__(self, inside: Operation):
        self.taken, self._tried, modules = set[str](), Counter[str](), [top_module(inside)]
        while modules:
            ops = list(modules.pop().ops)
            self.taken |= {name for op in ops if (name := get_attr(op, "sym_name"))}
            modules += [op for op in ops if isinstance(op, ModuleOp)]

    def make_unique(self, wanted: str) -> str:
        """Return the wanted name, with a number after it if that is taken."""
        name = wanted
        while name in self.taken:
            self._tried[wanted] += 1
            name = f"{wanted}_{self._tried[wanted]}"
        self.taken.add(name)
        return name
