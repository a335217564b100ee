"""Read a program of `torch.export`, or its `.pt2` file, as an `AtenGraph` whose weights are constants.

A buffer that the program updates becomes an input, and its new value an output that overwrites it.
"""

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
from torch.export.graph_signature import InputKind, OutputKind

from mixr.frontend.torch.decompositions import list_decompositions
from mixr.frontend.torch.graph import AtenGraph
from mixr.frontend.torch.nodes import IMPORTERS, key_of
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
            with warnings.catch_warnings(action="ignore"):
                self.functional = self.traced.run_decompositions(
                    dict(_list_export_decompositions())
                )
            self.graph = self._read_graph(self.functional)
        except Error as error:
            raise error.at(self.name) from None
        except RuntimeError as error:
            raise Error(
                f"PyTorch cannot make it functional: {summarize_error(error)}", self.name
            ) from None

    def _read_graph(self, program: ExportedProgram) -> AtenGraph:
        signature, held = program.graph_signature, {**program.state_dict, **program.constants}
        updated = [spec.target for spec in signature.output_specs if spec.kind in UPDATES]
        inputs, constants, state = dict[str, fx.Node](), dict[fx.Node, Any](), dict[str, fx.Node]()
        for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
            if spec.kind is InputKind.USER_INPUT:
                inputs |= {node.name: node} if _is_tensor(node, f"input '{node.name}'") else {}
            elif not isinstance(tensor := held.get(name := str(spec.target)), torch.Tensor):
                raise Error(f"'{node.name}' is not a tensor, and mixr takes no other state")
            elif name in updated:
                state[name], self.state[name] = node, tensor
            elif node.users:
                constants[node] = copy_to_host(tensor)
        outputs, updates, overwrites = dict[str, fx.Node](), dict[str, fx.Node](), dict[str, str]()
        for spec, node in zip(signature.output_specs, list_outputs(program.graph)):
            if spec.kind in UPDATES:
                updates[name := f"new_{spec.target}"], overwrites[name] = node, str(spec.target)
            elif _is_tensor(node, name := f"output{len(outputs)}"):
                outputs[name] = node
        nodes = [node for node in program.graph.nodes if not key_of(node.target).startswith(CHECKS)]
        return AtenGraph(
            self.name,
            inputs | state,
            nodes,
            outputs | updates,
            constants,
            overwrites,
            keeps_gaps=False,
        )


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
            return torch.export.load(file)
    except OSError as error:
        raise Error(f"cannot read this file: {describe_os_error(error)}", path) from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # A damaged archive may raise anything.
        message = f"PyTorch {torch.__version__} cannot load this as an exported program"
        raise Error(f"{message}: {summarize_error(error)}", path) from None
    finally:
        logger.removeFilter(_drop_record)


def _drop_record(_: logging.LogRecord) -> bool:
    return False


@cache
def _list_export_decompositions() -> dict[Any, Callable[..., Any]]:
    """An export keeps every composite operator whole, so this table has those too."""
    table = {**torch.export.default_decompositions().materialize(), **list_decompositions()}
    return {op: function for op, function in table.items() if key_of(op) not in IMPORTERS}
