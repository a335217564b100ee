"""This module implements ONNX's backend interface. The devices are `CPU` and `CUDA`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper
from onnx.backend.base import BackendRep, namedtupledict
from onnx.defs import onnx_opset_version

import mixr
from mixr.compiler.api import resolve_target
from mixr.frontend.onnx import Model
from mixr.frontend.onnx.importer import refuse_unsupported

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _PreparedModel(BackendRep):
    def __init__(self, program: mixr.Program):
        self.program = program

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list, a dict by name, or one array. The outputs index by position or by name."""
        program = self.program
        if isinstance(inputs, Mapping):
            found = program.run(inputs)
            outputs = [found[name] for name in program.output_names]
        else:
            outputs = program(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return namedtupledict("Outputs", program.output_names)(*outputs)


def _target_for(device: str) -> str:
    return device.lower().removesuffix(":0")


def supports_device(device: str) -> bool:
    """Return whether models can run here on "CPU" or on "CUDA"."""
    try:
        resolve_target(_target_for(device))
    except mixr.Error:
        return False
    return _target_for(device) in ("cpu", "cuda")


def is_compatible(model: ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Return whether the device is here, and mixr has the model's operators and its inputs' types."""
    try:
        refuse_unsupported(read := Model(model))
        return read.inputs is not None and supports_device(device)
    except mixr.Error:
        return False


def prepare(model: ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Compile a model. The options `shapes`, `dims`, `precision` and `keep` are those of `mixr.compile`."""
    compile_options = {
        name: options[name] for name in ("shapes", "dims", "precision", "keep") if name in options
    }
    return _PreparedModel(mixr.compile(model, _target_for(device), **compile_options))


def run_model(
    model: ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    """Compile a model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run a single node as a model of its own, at `opset_version` or else the newest opset.

    `outputs_info` is not needed, since mixr infers the types and the shapes of the outputs.
    """
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", options.get("opset_version", onnx_opset_version()))
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs), opset_imports=[opset]
    )
    return run_model(model, arrays, device, **options)
