"""The ATen importer is tested differentially, against eager PyTorch in float64.

mixr's own reference cannot see a fault of the importer or of a decomposition, since it reads the
imported graph. So PyTorch runs the program as it was traced, on the same inputs: once with every float
in float64, and once in the program's own types. If the reference differs from both by more than rounding
explains, each node is imported alone, to find the first that is wrong.
"""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mixr.dialects import functions, signature
from mixr.dialects.migraphx.values import Array
from mixr.frontend.torch import AtenGraph, import_graph
from mixr.frontend.torch.exported import ExportedModel, name_value, summarize_error
from mixr.frontend.torch.values import copy_to_host, describe_place, example_of
from mixr.reference.arrays import view
from mixr.support.errors import Error
from mixr.verification.agreement import find_difference
from mixr.verification.importer_findings import ImporterFindings
from mixr.verification.reference_run import ReferenceRun

EAGER = "eager PyTorch in float64"
WIDENED = torch.float16, torch.bfloat16, torch.float32
UNSTABLE_ORDERS = torch.ops.aten.topk.default, torch.ops.aten.sort.default


class _OnHost(TorchDispatchMode):
    """Inside this mode every tensor is on the CPU. If it `widens`, every float of 16 bits or more is f64."""

    def __init__(self, widens: bool):
        super().__init__()
        self.widens = widens

    def convert(self, x: Any) -> Any:
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if isinstance(x, torch.dtype):
            return torch.float64 if self.widens and x in WIDENED else x
        return x.to("cpu", self.convert(x.dtype)) if isinstance(x, torch.Tensor) else x

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if op in UNSTABLE_ORDERS:
            return _sort_stably(op, *args, **(kwargs or {}))
        args, kwargs = tree_map(self.convert, (args, kwargs or {}))
        return tree_map(self.convert, op(*args, **kwargs))


def _sort_stably(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    """Any order of equal elements is right, and mixr's is the stable one."""
    formals = op._schema.arguments[1:]
    given = {each.name: each.default_value for each in formals}
    given |= dict(zip(given, args)) | kwargs
    is_falling = given.get("largest", given.get("descending"))
    ordered = x.sort(stable=True, dim=given["dim"], descending=bool(is_falling))
    if "k" not in given or not x.dim():
        return ordered
    return tuple(each.narrow(given["dim"], 0, given["k"]).contiguous() for each in ordered)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        to_host = _OnHost(widens=False).convert
        return super().call_function(target, *tree_map(to_host, (tuple(args), dict(kwargs))))


def check_against_eager(model: ExportedModel, run: ReferenceRun) -> ImporterFindings:
    """Compare an exported program with its imported graph. `run` has that graph, and no tolerances."""
    findings = ImporterFindings(oracle=EAGER)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            try:
                _compare(model, run, findings)
            except (IndexError, RuntimeError):
                _compare(model, _drop_negative_indices(run), findings)
    except (IndexError, RuntimeError, MemoryError) as error:
        if not findings.difference:
            findings.skipped = f"PyTorch fails on these inputs: {summarize_error(error)}"
    return findings


def evaluate_in_f64(model: ExportedModel, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the outputs that eager PyTorch gives for some inputs, by their names."""
    graph = model.graph
    inputs = {
        name: _to_tensor(arrays[name], example_of(x).dtype) for name, x in graph.inputs.items()
    }
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return dict(zip(graph.outputs, _run_whole(model, inputs, widens=True)))
    except (IndexError, RuntimeError, MemoryError) as error:
        raise Error(f"PyTorch fails on these inputs: {summarize_error(error)}") from None


def _drop_negative_indices(run: ReferenceRun) -> ReferenceRun:
    """Drawn indices may count from the end, which most of PyTorch's operators refuse."""
    count = len(signature.input_names(run.function))
    flat = (
        np.where(x < 0, ~x, x) if x.dtype.kind == "i" else x for x in run.flat_arguments[:count]
    )
    return ReferenceRun(run.function, [*flat, *run.flat_arguments[count:]])


def _compare(model: ExportedModel, run: ReferenceRun, findings: ImporterFindings) -> None:
    graph = model.graph
    arrays = zip(graph.inputs.items(), run.arguments)
    inputs = {name: _to_tensor(array, example_of(node).dtype) for (name, node), array in arrays}
    candidates = [_run_whole(model, inputs, widens) for widens in (True, False)]
    findings.difference = find_difference(run, list(graph.outputs), *candidates)
    if findings.difference:
        findings.node = _find_wrong_node(model, inputs)


def _to_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}").copy()).view(dtype)


def _list_arguments(
    program: ExportedProgram, inputs: Mapping[str, torch.Tensor], mode: _OnHost
) -> dict[str, Any]:
    """Return a value for each placeholder of a program, by the name that it has as an input."""
    held, arguments = {**program.state_dict, **program.constants}, dict[str, Any]()
    for spec in program.graph_signature.input_specs:
        name = name_value(program, spec)
        fixed = held.get(str(spec.target), getattr(spec.arg, "value", None))
        value = mode.convert(inputs.get(name, fixed))
        arguments[name] = value.detach().clone() if name in inputs else value
    return arguments


def _run_whole(
    model: ExportedModel, inputs: Mapping[str, torch.Tensor], widens: bool
) -> list[Array]:
    """Return the outputs of the program as it was traced, and then the inputs that it updates."""
    program, mode = model.traced, _OnHost(widens)
    arguments = _list_arguments(program, inputs, mode)
    with mode:
        results = _Interpreter(program.graph_module).run(
            *arguments.values(), enable_io_processing=False
        )
    outputs = list[Any]()
    for spec, result in zip(program.graph_signature.output_specs, results):
        if spec.kind is not OutputKind.USER_OUTPUT:
            arguments[name_value(program, spec)] = result
        elif isinstance(result, torch.Tensor):
            outputs.append(result)
    outputs += (arguments[name] for name in model.graph.overwrites.values())
    return list(map(copy_to_host, outputs))


def _find_wrong_node(model: ExportedModel, inputs: Mapping[str, torch.Tensor]) -> str | None:
    """Return the place of the first node that is wrong on the operands that PyTorch gives it."""
    graph, mode = model.graph, _OnHost(widens=False)
    interpreter = _Interpreter(model.functional.graph_module, garbage_collect_values=False)
    with mode:
        interpreter.run(
            *_list_arguments(model.functional, inputs, mode).values(), enable_io_processing=False
        )
    sizes = graph.solve_shapes({name: x.shape for name, x in inputs.items()})
    symbols = {symbol: sizes[name] for symbol, name in graph.symbol_names.items()}
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            operands = [x for x in node.all_input_nodes if isinstance(example_of(x), torch.Tensor)]
            parts = [x for x in node.users if x.target is operator.getitem] or [node]
            outputs = {x.name: x for x in parts if isinstance(example_of(x), torch.Tensor)}
            alone = replace(
                graph,
                inputs={x.name: x for x in operands},
                nodes=[*{node: 0, **dict.fromkeys(parts)}],
                outputs=outputs,
                constants={},
                overwrites={},
                guards=(),
            )
            if outputs and _is_wrong_alone(alone, alone.name_values(symbols), interpreter):
                return describe_place(node)
    return None


def _is_wrong_alone(graph: AtenGraph, sizes: Mapping[str, int], interpreter: _Interpreter) -> bool:
    node, operands = graph.nodes[0], [interpreter.env[x] for x in graph.inputs.values()]
    try:
        function, weights = import_graph(graph, sizes)
    except Error:
        return False
    types = functions.argument_types(function)[: len(signature.input_names(function))]
    flat = [np.zeros(type.size, type.dtype.numpy) for type in types]
    for buffer, type, operand in zip(flat, types, operands):
        view(buffer, type)[...] = copy_to_host(operand)
    with _OnHost(widens=True):
        wide = interpreter.run_node(node)
    picked: Sequence[Any] = [wide if x is node else wide[x.args[1]] for x in graph.outputs.values()]
    own = [interpreter.env[x] for x in graph.outputs.values()]
    candidates = ([*map(copy_to_host, tree_leaves(each))] for each in (picked, own))
    return bool(
        find_difference(ReferenceRun(function, flat + weights), [*graph.outputs], *candidates)
    )
