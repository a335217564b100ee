"""An export holds only for the sizes at which Python took the same branches. Its guards say which those are.

PyTorch keeps each guard as a line of Python. Here it becomes a size that is at least 0 where it holds.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_unflatten

from mixr.algebra import sizes
from mixr.frontend.torch.symbols import SymbolValues
from mixr.frontend.torch.values import example_of
from mixr.support.errors import Error, note

LENGTH = re.compile(r"\bL((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
OPERATORS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Div: operator.truediv,
    ast.Pow: operator.pow, "abs": abs, "round": round, "torch.sym_float": torch.sym_float,
    "min": lambda *x: reduce(torch.sym_min, x), "max": lambda *x: reduce(torch.sym_max, x),
    "math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc,
}  # fmt: skip


class Guard(NamedTuple):
    text: str
    """In this, `x_0` is axis 0 of the input `x`."""
    margin: Any
    """This is one of PyTorch's symbolic integers. It is at least 0 exactly where the guard holds."""


def read_guards(program: ExportedProgram, inputs: Mapping[str, fx.Node]) -> list[Guard]:
    """Return the guards on the lengths of some inputs. Those on strides say nothing of mixr's layouts."""
    if not program._guards_code:
        return []
    names, guards = _name_paths(program), list[Guard]()
    shapes = {name: example_of(node).shape for name, node in inputs.items()}
    lengths = {f"{x}_{axis}": n for x, shape in shapes.items() for axis, n in enumerate(shape)}

    def rename(match: re.Match[str]) -> str:
        name = names.get(_simplify(match[1]))
        return f"{name}_{match[2]}" if name else match[0]

    for code in program._guards_code:
        if ".stride()" not in code and ".storage_offset()" not in code:
            condition = ast.parse(LENGTH.sub(rename, code), mode="eval").body
            try:
                guards.append(Guard(ast.unparse(condition), _measure(condition, lengths)))
            except NotImplementedError:
                note(f"the export holds only where {ast.unparse(condition)}, which is not checked")
    return guards


def list_requirements(guards: Sequence[Guard], symbols: SymbolValues) -> list[int]:
    """Return the sizes that must be at least 0, and refuse lengths that are known to break a guard."""
    margins = [symbols.read_size(guard.margin) for guard in guards]
    for guard, margin in zip(guards, margins):
        if not sizes.is_symbolic(margin) and margin < 0:
            raise Error(f"it was exported only for sizes where {guard.text}")
    return margins


def _name_paths(program: ExportedProgram) -> dict[str, str]:
    """Return the name of each input, by each path under which one of PyTorch's tracers may know it."""
    specs = program.graph_signature.input_specs
    inputs = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]
    signature = program.module_call_graph[0].signature
    assert signature
    args, kwargs = tree_unflatten(inputs, signature.in_spec)
    named = dict(zip(signature.forward_arg_names or (), args)) | kwargs
    aliases = {"flat_args": inputs, "args": args, "kwargs": kwargs}
    leaves = *tree_leaves_with_path(aliases), *tree_leaves_with_path(named)
    return {x: x for x in inputs} | {_simplify(keystr(path)): name for path, name in leaves}


def _simplify(path: str) -> str:
    return re.sub(r"\W+", "_", path).strip("_")


def _measure(condition: ast.expr, lengths: Mapping[str, Any]) -> Any:
    """Return the margin of a condition."""
    match condition:
        case ast.BoolOp(op, parts):
            join = torch.sym_min if isinstance(op, ast.And) else torch.sym_max
            return reduce(join, (_measure(part, lengths) for part in parts))
        case ast.UnaryOp(ast.Not(), part):
            return -_measure(part, lengths) - 1
        case ast.Compare(first, orders, others):
            values = [_evaluate(x, lengths) for x in (first, *others)]
            return reduce(torch.sym_min, map(_compare, orders, values, values[1:]))
    raise NotImplementedError


def _compare(order: ast.cmpop, a: Any, b: Any) -> Any:
    at_least, at_most = math.floor(a - b), math.floor(b - a)
    if isinstance(order, ast.Eq | ast.NotEq):
        equal = torch.sym_min(at_least, at_most)
        return equal if isinstance(order, ast.Eq) else -equal - 1
    margins: dict[Any, Any] = {
        ast.GtE: at_least,
        ast.LtE: at_most,
        ast.Lt: -at_least - 1,
        ast.Gt: -at_most - 1,
    }
    return margins[type(order)]


def _evaluate(expression: ast.expr, lengths: Mapping[str, Any]) -> Any:
    match expression:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in lengths:
            return lengths[name]
        case ast.BinOp(left, op, right):
            key, parts = type(op), [left, right]
        case ast.UnaryOp(op, part):
            key, parts = type(op), [part]
        case ast.Call(function, parts):
            key = ast.unparse(function)
        case _:
            raise NotImplementedError
    if key not in OPERATORS:
        raise NotImplementedError
    return OPERATORS[key](*(_evaluate(x, lengths) for x in parts))
