"""Read a program of `torch.export`, or its `.pt2` file, as an `AtenGraph` whose weights are constants.

A buffer that the program updates becomes an input, and its new value an output that overwrites it.
"""

import copy
import logging
import os
import warnings
import zipfile
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec

from mixr.frontend.torch.decompositions import list_decompositions
from mixr.frontend.torch.graph import AtenGraph
from mixr.frontend.torch.guards import read_guards
from mixr.frontend.torch.importer import Unsupported
from mixr.frontend.torch.nodes import IMPORTERS, key_of
from mixr.frontend.torch.symbols import list_numbers
from mixr.frontend.torch.values import SYMBOLIC, copy_to_host, example_of, list_outputs
from mixr.support.errors import Error, describe_os_error

UPDATES = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION
CHECKS = "aten::_assert", "aten::sym_constrain_range"
"""Operators whose names start so give nothing. A program checks its own types, shapes and ranges."""


class ExportedModel:
    """This has a program as it was `traced`, and its `graph` in the operators that mixr imports."""

    def __init__(self, source: ExportedProgram | str | os.PathLike[str]):
        is_file = not isinstance(source, ExportedProgram)
        self.name = str(source) if is_file else "the exported program"
        self.traced: ExportedProgram = _load(self.name) if is_file else source
        self.state: dict[str, torch.Tensor] = {}
        """These inputs are buffers that the program updates. Each has its value at export."""
        try:
            self.functional = _decompose(self.traced)
            self.graph = self._read_graph(self.functional)
        except Error as error:
            raise error.at(self.name) from None
        except MemoryError:
            raise
        except Exception as error:  # PyTorch's tracers raise errors of every kind.
            raise Error(
                f"PyTorch cannot make it functional: {summarize_error(error)}", self.name
            ) from None

    def _read_graph(self, program: ExportedProgram) -> AtenGraph:
        signature, held = program.graph_signature, {**program.state_dict, **program.constants}
        updated = [name_value(program, x) for x in signature.output_specs if x.kind in UPDATES]
        inputs, constants, state = dict[str, fx.Node](), dict[fx.Node, Any](), dict[str, fx.Node]()
        for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
            if spec.kind is InputKind.USER_INPUT:
                inputs |= {node.name: node} if _is_tensor(node, f"input '{node.name}'") else {}
            elif not isinstance(tensor := held.get(str(spec.target)), torch.Tensor):
                raise Error(f"'{node.name}' is not a tensor, and mixr takes no other state")
            elif tensor.is_meta:
                raise Error(f"'{spec.target}' is on the meta device, so it has no values")
            elif (name := name_value(program, spec)) in updated:
                state[name], self.state[name] = node, tensor
            elif node.users:
                constants[node] = copy_to_host(tensor)
        outputs, updates, overwrites = dict[str, fx.Node](), dict[str, fx.Node](), dict[str, str]()
        for spec, node in zip(signature.output_specs, list_outputs(program.graph)):
            if spec.kind in UPDATES:
                old = name_value(program, spec)
                updates[f"new_{old}"], overwrites[f"new_{old}"] = node, old
            elif _is_tensor(node, name := f"output{len(outputs)}"):
                outputs[name] = node
        nodes = _list_computing_nodes(program.graph)
        return AtenGraph(
            self.name,
            inputs | state,
            nodes,
            outputs | updates,
            constants,
            overwrites,
            keeps_gaps=False,
            guards=read_guards(self.traced, inputs),
        )


def _decompose(program: ExportedProgram) -> ExportedProgram:
    """If an example was a view, a guard may read its base. PyTorch would run that on tensors with none."""
    program = copy.copy(program)
    program._guards_code = [guard for guard in program._guards_code if "._base" not in guard]
    with warnings.catch_warnings(action="ignore"):
        return program.run_decompositions(dict(_list_export_decompositions()))


def name_value(program: ExportedProgram, spec: InputSpec | OutputSpec) -> str:
    """Return the name of an input, or of the one that an output updates.

    A weight goes by its path, which starts with `self.` if an argument has that name too.
    """
    if spec.kind is InputKind.USER_INPUT:
        return spec.arg.name
    specs = program.graph_signature.input_specs
    is_taken = any(x.kind is InputKind.USER_INPUT and x.arg.name == spec.target for x in specs)
    is_argument = spec.kind is OutputKind.USER_INPUT_MUTATION
    return f"self.{spec.target}" if is_taken and not is_argument else str(spec.target)


def _list_computing_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Leave out the checks, and the numbers that only they read. Refuse any other that is from data."""
    kept = dict[fx.Node, None]()
    for node in reversed(graph.nodes):
        is_unused = isinstance(example_of(node), SYMBOLIC) and kept.keys().isdisjoint(node.users)
        if not is_unused and not key_of(node.target).startswith(CHECKS):
            kept[node] = None
    item = torch.ops.aten._local_scalar_dense.default
    if items := [x for x in kept if x.target is item and isinstance(example_of(x), SYMBOLIC)]:
        raise Unsupported.of(
            dict.fromkeys(items, "it reads a number from a tensor, as .item() does")
        )
    return [*reversed(kept)]


def _is_tensor(node: Any, role: str) -> bool:
    """Tell a tensor from a value that the export has fixed, such as a flag or None."""
    if isinstance(example_of(node), SYMBOLIC):
        raise Error(f"{role} is a number that varies, and a program takes and gives only tensors")
    return isinstance(example_of(node), torch.Tensor)


def summarize_error(error: Exception) -> str:
    """Return the start of one of PyTorch's messages, which can fill a screen."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def _load(path: str) -> ExportedProgram:
    logger = logging.getLogger("torch.export")
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            if not zipfile.is_zipfile(file):
                raise Error("this is not a file from torch.export.save, or it is cut short", path)
            file.seek(0)
            logger.addFilter(_drop_record)  # It would log a traceback before it raises.
            return _drop_derived_ranges(torch.export.load(file))
    except OSError as error:
        raise Error(f"cannot read this file: {describe_os_error(error)}", path) from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # A damaged archive may raise anything.
        message = f"PyTorch {torch.__version__} cannot load this as an exported program"
        raise Error(f"{message}: {summarize_error(error)}", path) from None
    finally:
        logger.removeFilter(_drop_record)


def _drop_derived_ranges(program: ExportedProgram) -> ExportedProgram:
    """Loading files the range of a `Dim` such as `n + 1` among the symbols', and decomposing then fails."""
    for number in list_numbers([*map(example_of, program.graph.find_nodes(op="placeholder"))]):
        ranges = number.node.shape_env.var_to_range
        for expression in [x for x in ranges if not x.is_Symbol]:
            del ranges[expression]
    return program


def _drop_record(_: logging.LogRecord) -> bool:
    return False


@cache
def _list_export_decompositions() -> dict[Any, Callable[..., Any]]:
    """An export keeps every composite operator whole, so this table has those too."""
    table = {**torch.export.default_decompositions().materialize(), **list_decompositions()}
    return {op: function for op, function in table.items() if key_of(op) not in IMPORTERS}
