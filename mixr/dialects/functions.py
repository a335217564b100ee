"""The functions of a module: which is a kernel, which a reference, and what a call means.

A function that is lowered names its unlowered copy in `original_func`. That copy is marked
`mixr.reference`, and no pass touches it. A function `F_cpu_host` beside `F` is such a copy too.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from mixr.dialects import host, mhal, simt
from mixr.dialects.migraphx import Shaped, TensorOp
from mixr.dialects.syntax import place_of, setting
from mixr.errors import Error

REFERENCE = "mixr.reference"
ORIGINAL = "original_func"
TWIN = "_cpu_host"
PERF_CONFIG = "perf_config"
"""On a function or an op: it pins a schedule."""
TARGET = "mixr.target"
KERNEL_MARKS = ("kernel", "rock.kernel")
ARCH_MARKS = ("arch", "rock.arch", "mhal.arch")


def functions(module: ModuleOp) -> Iterator[FuncOp]:
    """Every function with a body, outer ones first, but for scheduled kernels."""
    yield from outer_functions(module)
    for op in list(module.ops):
        if isinstance(op, ModuleOp):
            yield from functions(op)


def outer_functions(module: ModuleOp) -> list[FuncOp]:
    found = (op for op in module.ops if isinstance(op, FuncOp))
    return [op for op in found if op.body.blocks and simt.THREADS not in op.attributes]


def name_of(function: FuncOp) -> str:
    return function.sym_name.data


def argument_types(function: FuncOp) -> list[Shaped]:
    return _tensors(function, function.function_type.inputs.data)


def result_types(function: FuncOp) -> list[Shaped]:
    return _tensors(function, function.function_type.outputs.data)


def _tensors(function: FuncOp, types: Sequence[Attribute]) -> list[Shaped]:
    tensors = []
    for type in types:
        if not isinstance(type, Shaped) or type.is_dynamic:
            message = f"@{name_of(function)} needs static !migraphx.shaped types, but has {type}"
            raise Error(message, place_of(function))
        tensors.append(type)
    return tensors


def is_graph(function: FuncOp) -> bool:
    """Whether it is a tensor function still to be fused, and not a wrapper or a harness."""
    ops = list(function.body.ops)
    if any(op.dialect_name() == "host" for op in ops) or is_wrapper(function):
        return False
    return any(isinstance(op, TensorOp) for op in ops) or bool(function.function_type.outputs.data)


def is_wrapper(function: FuncOp) -> bool:
    """Whether it only hands its arguments to one other function and returns what that gives."""
    *calls, last = (op for op in function.body.ops if not isinstance(op, mhal.AwaitOp))
    if len(calls) != 1 or not is_call(call := calls[0]):
        return False
    return (*call.operands,) == function.args and (*last.operands,) == (*outputs_of(call),)


def lowerable(module: ModuleOp) -> list[FuncOp]:
    """The functions that passes may change."""
    return [f for f in functions(module) if REFERENCE not in f.attributes]


def graphs(module: ModuleOp) -> list[FuncOp]:
    return [f for f in lowerable(module) if is_graph(f)]


def is_harness(function: FuncOp) -> bool:
    return any(isinstance(op, host.CallOp) for op in function.body.ops)


def find(module: ModuleOp, name: str, user: Operation | None = None) -> FuncOp:
    """The function of this name. Where a harness repeats the name, the outer one."""
    for function in functions(module):
        if name_of(function) == name:
            return function
    known = sorted({f"@{name_of(f)}" for f in functions(module)})
    listed = ", ".join(known[:8]) + (", ..." if len(known) > 8 else "") if known else "none"
    raise Error(f"there is no function @{name}; the module has {listed}", place_of(user or module))


def is_call(op: Operation) -> bool:
    return isinstance(op, CallOp | mhal.LaunchOp)


def outputs_of(call: Operation) -> Sequence[SSAValue]:
    """Without a launch's token."""
    return call.results[isinstance(call, mhal.LaunchOp) :]


def expect_fit(call: Operation, callee: FuncOp) -> None:
    given = tuple(call.operand_types), tuple(value.type for value in outputs_of(call))
    if given != (callee.function_type.inputs.data, callee.function_type.outputs.data):
        raise Error(f"this call does not fit the signature of @{name_of(callee)}", place_of(call))


class Callees:
    """The unlowered function that each call means. One look at the module serves every call."""

    def __init__(self, module: ModuleOp):
        self.module, self.named = module, {name_of(f): f for f in reversed([*functions(module)])}

    def of(self, call: Operation) -> FuncOp:
        name = setting(call, "callee")
        found = self.named.get(name) or find(self.module, name, call)
        is_copied = ORIGINAL in found.attributes or name + TWIN in self.named
        return reference_form(found) if is_copied else found


def top_module(op: Operation) -> ModuleOp:
    module = op.get_toplevel_object()
    assert isinstance(module, ModuleOp)
    return module


def callee(call: Operation) -> FuncOp:
    return find(top_module(call), setting(call, "callee"), call)


def _original(function: FuncOp) -> str | None:
    """The name of the function that is this one's reference."""
    if (named := setting(function, ORIGINAL)) is not None:
        return named
    twin, around = name_of(function) + TWIN, function.parent
    for op in around.ops if around else ():
        if isinstance(op, FuncOp) and name_of(op) == twin:
            return twin if op.function_type == function.function_type else None
    return None


def compiled_form(function: FuncOp) -> FuncOp:
    """The function whose kernels run for this one: through wrappers, and from a reference."""
    seen = {function}
    while True:
        name, others = name_of(function), functions(top_module(function))
        likely = (f for f in others if ORIGINAL in f.attributes or name.endswith(TWIN))
        clone = next((f for f in likely if _original(f) == name), None)
        if clone is not None and clone is not function:
            return clone
        if not is_wrapper(function):
            return function
        function = callee(next(iter(function.body.ops)))
        if function in seen:
            raise Error(f"@{name_of(function)} calls itself", place_of(function))
        seen.add(function)


def reference_form(function: FuncOp) -> FuncOp:
    """The unlowered function that says what this one means."""
    original = _original(function)
    return function if original is None else find(top_module(function), original, function)


def entry_points(module: ModuleOp) -> list[FuncOp]:
    """The outer functions that a user wrote to be run: those that nothing calls."""
    module = _unwrapped(module)
    calls = filter(is_call, module.walk())
    hidden = {setting(call, "callee") for call in calls}
    outer = outer_functions(module)
    has_twins = any(name_of(f).endswith(TWIN) for f in outer)
    hidden |= {_original(f) for f in outer if has_twins or ORIGINAL in f.attributes}
    return [f for f in outer if name_of(f) not in hidden and not is_harness(f)]


def _unwrapped(module: ModuleOp) -> ModuleOp:
    """The outermost module that has a function. A dump of the IR after each pass has several."""
    while not outer_functions(module):
        inner = [op for op in module.ops if isinstance(op, ModuleOp) and any(functions(op))]
        if len(inner) > 1:
            raise Error(f"this file has {len(inner)} modules; keep one", place_of(inner[1]))
        if not inner:
            break
        (module,) = inner
    return module


def select(module: ModuleOp, name: str | None = None) -> FuncOp:
    """The function of this name, or else the only one that nothing calls."""
    if name is not None:
        return find(_unwrapped(module), str(name).removeprefix("@"))
    entries = entry_points(module)
    if len(entries) != 1:
        names = ", ".join(f"@{name_of(f)}" for f in entries[:8])
        message = (
            f"name one of this module's functions: {names}"
            if entries
            else "this module has no function"
        )
        raise Error(message, place_of(module))
    return entries[0]


def arch_of(function: FuncOp) -> str | None:
    """The target named on the function or on a module around it, or else on a kernel it calls."""
    if own := _named_arch(function):
        return own
    calls = list(filter(is_call, function.body.ops))
    if not calls or not any(map(_named_arch, functions(top_module(function)))):
        return None
    return next(filter(None, (_named_arch(compiled_form(callee(call))) for call in calls)), None)


def _named_arch(op: Operation | None) -> str | None:
    while op is not None:
        for mark in TARGET, *ARCH_MARKS:
            if isinstance(arch := setting(op, mark), str) and arch:
                return arch
        op = op.parent_op()
    return None


class Names:
    """Makes names that no function of a module has, nor any that was made before."""

    def __init__(self, inside: Operation):
        self.taken, self._tried, modules = set[str](), Counter[str](), [top_module(inside)]
        while modules:
            ops = list(modules.pop().ops)
            self.taken |= {name_of(op) for op in ops if isinstance(op, FuncOp)}
            modules += [op for op in ops if isinstance(op, ModuleOp)]

    def like(self, wanted: str) -> str:
        while (name := f"{wanted}_{n}" if (n := self._tried[wanted]) else wanted) in self.taken:
            self._tried[wanted] += 1
        self.taken.add(name)
        return name
