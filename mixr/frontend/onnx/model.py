"""Read an ONNX model: its graph, its inputs, and its weights as arrays."""

import copy
import graphlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from mixr.dtypes import DType, i1
from mixr.frontend.builder.tensors import BY_NUMPY
from mixr.frontend.onnx import external_data
from mixr.frontend.onnx.protobuf_reader import read_model
from mixr.support import memory
from mixr.support.errors import Error

OLDEST_OPSET = 7
Shapes = Mapping[str, Sequence[int]]


def dtype_for(element_type: int) -> DType:
    """Return mixr's type for one of ONNX's `TensorProto.DataType` numbers."""
    is_defined = (
        element_type in TensorProto.DataType.values() and element_type != TensorProto.UNDEFINED
    )
    if is_defined and (dtype := BY_NUMPY.get(onnx.helper.tensor_dtype_to_np_dtype(element_type))):
        return dtype
    name = TensorProto.DataType.Name(element_type) if is_defined else element_type
    raise Error(f"the element type {name} is not supported")


def element_type_of(dtype: DType) -> int:
    """Return ONNX's `TensorProto.DataType` number for one of mixr's types."""
    return onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)


@dataclass(frozen=True)
class ModelInput:
    """An input has a shape of numbers, symbol names and Nones, or None if its rank is unknown."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def accepts(self, shape: Any) -> bool:
        """Return whether `shape` is a valid shape, with the declared rank and fixed lengths."""
        if not isinstance(shape, Sequence):
            return False
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
            return False
        if self.shape is None:
            return True
        fixed = [(d, n) for d, n in zip(self.shape, shape) if isinstance(d, int)]
        return len(self.shape) == len(shape) and all(d == n for d, n in fixed)

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype.numpy} with any shape"
        lengths = ", ".join("?" if n is None else str(n) for n in self.shape)
        return f"{self.dtype.numpy} with shape ({lengths})"


class Model:
    """A model holds its initializers as arrays, outside the graph, so no weight is held twice."""

    def __init__(self, source: str | os.PathLike[str] | ModelProto | bytes):
        if isinstance(source, bytes):
            source = _parse_model(source)
        if isinstance(source, ModelProto):
            self.name = "<model>"
            proto, self._raw_data_ranges = source, {}
        else:
            self.name = str(source)
            proto, self._raw_data_ranges = read_model(Path(source))
        self._source = source
        try:
            self._load_graph(proto)
        except Error as error:
            raise error.at(self.name) from None
        except UnicodeDecodeError:
            raise Error("this model is damaged: a name in it is not UTF-8", self.name) from None

    @property
    def serialized(self) -> str | bytes:
        """This is what another runtime can open: the model's path, or else its bytes."""
        if isinstance(self._source, ModelProto):
            return self._source.SerializeToString()
        return self.name

    def _load_graph(self, proto: ModelProto) -> None:
        given, self.opsets = proto.graph, opsets_of(proto)
        if not given.output or not proto.opset_import:
            raise Error("this is not a whole ONNX model: it has no outputs or no opset")
        newest = onnx.defs.onnx_opset_version()
        if self.opsets.get("", newest) > newest:
            raise Error(
                f"opset {self.opsets['']} is newer than {newest}, the last that the onnx package knows"
            )
        for value in *given.input, *given.output:
            if isinstance(name := cast(object, value.name), bytes):  # It is then not UTF-8.
                name.decode()
        if given.sparse_initializer:
            raise Error("sparse initializers are not supported")
        sizes = (_bytes_of(t) for t in given.initializer)
        memory.require(sum(sizes), "loading its weights")
        self.weights = {
            t.name: self.read_tensor(t, self._raw_data_ranges.get(t.name))
            for t in given.initializer
        }
        self.graph = GraphProto(name=given.name, node=_sort_nodes(given.node), output=given.output)
        functions = ModelProto(functions=proto.functions).functions
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}
        self.function_opsets = {key: opsets_of(f) for key, f in self.functions.items()}
        self.declared_inputs = list(GraphProto(input=given.input).input)
        # Before IR version 4, every initializer had to be an input too.
        named = (x.name for x in self.declared_inputs if proto.ir_version >= 4)
        self.defaults = frozenset(named).intersection(self.weights)
        """These inputs have an initializer, which a caller may override."""

    def with_inputs(self, names: frozenset[str]) -> "Model":
        """Return the model with some of its `defaults` as plain inputs."""
        if not names:
            return self
        other = copy.copy(self)
        other.weights = {name: x for name, x in self.weights.items() if name not in names}
        vars(other).pop("inputs", None)
        return other

    @cached_property
    def inputs(self) -> list[ModelInput]:
        """A caller must give these inputs. Those that have an initializer are weights instead."""
        inputs = []
        for value in self.declared_inputs:
            if value.name in self.weights:
                continue
            tensor = value.type.tensor_type
            try:
                if not value.type.HasField("tensor_type"):
                    raise Error("only tensors are supported")
                dtype = dtype_for(tensor.elem_type)
            except Error as error:
                raise Error(f"input '{value.name}': {error}", self.name) from None
            shape = (
                tuple(map(_read_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
            )
            inputs.append(ModelInput(value.name, dtype, shape))
        return inputs

    def bind_symbols(self, shapes: Shapes) -> dict[str | None, int]:
        """Check the given shapes against the inputs, and return the length of each symbol in them."""
        inputs, lengths = {each.name: each for each in self.inputs}, {}
        for name, shape in shapes.items():
            if name not in inputs:
                names = ", ".join(inputs) or "none"
                raise Error(f"there is no input '{name}'; the inputs are {names}", self.name)
            if not inputs[name].accepts(shape):
                message = f"input '{name}' must be {inputs[name]}, but is given the shape {shape}"
                raise Error(message, self.name)
            for declared, n in zip(inputs[name].shape or (), shape):
                if isinstance(declared, str):
                    lengths[declared] = int(n)
        return lengths

    def resolve(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """Return the given shapes, and those of the other inputs whose every length they fix."""
        symbols = self.bind_symbols(shapes)
        resolved = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
        for each in self.inputs:
            lengths = [n if isinstance(n, int) else symbols.get(n, -1) for n in each.shape or ()]
            if each.shape is not None and -1 not in lengths:
                resolved.setdefault(each.name, tuple(lengths))
        return resolved

    def read_tensor(self, tensor: TensorProto, raw_data_range: range | None = None) -> NDArray[Any]:
        """Return a tensor's elements. `raw_data_range` locates them if they were left in the file."""
        try:
            dtype = dtype_for(tensor.data_type)
            if tensor.data_location == TensorProto.EXTERNAL:
                data = self._read_external(tensor)
            elif raw_data_range:
                data = np.fromfile(
                    self.name, np.uint8, len(raw_data_range), offset=raw_data_range.start
                )
            else:
                return numpy_helper.to_array(tensor)
            if dtype.bits >= 8 or dtype is i1:
                return data.view(dtype.numpy).reshape(tensor.dims)
            packed = TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return numpy_helper.to_array(packed)
        except (ValueError, Error) as error:
            raise Error(f"tensor '{tensor.name}': {error}") from None

    def _read_external(self, tensor: TensorProto) -> NDArray[np.uint8]:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = external_data.get_data_location(tensor)
        if isinstance(self._source, ModelProto):
            raise Error(f"its data is in '{location}', so give the model by its path")
        path = external_data.resolve_data_path(location, Path(self.name))
        offset, size = int(fields.get("offset", 0)), path.stat().st_size
        needed = _bytes_of(tensor)
        length = int(fields.get("length", needed))
        if offset < 0 or length != needed or offset + length > size:
            raise Error(
                f"it needs {needed} bytes from byte {offset} of '{location}', which has {size}"
            )
        try:
            return np.fromfile(path, np.uint8, length, offset=offset)
        except OSError as error:
            raise Error(f"cannot read its external data '{location}': {error.strerror}") from None


def _parse_model(data: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise Error("these bytes are not a whole ONNX model", "<model>") from None


def _bytes_of(tensor: TensorProto) -> int:
    try:
        dtype = dtype_for(tensor.data_type)
    except Error as error:
        raise Error(f"tensor '{tensor.name}': {error}") from None
    return -(-math.prod(tensor.dims) * (8 if dtype is i1 else dtype.bits) // 8)


def _read_dimension(dimension: Any) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return dimension.dim_param or None


def opsets_of(proto: Any) -> dict[str, int]:
    """Return the opset version of each domain. The standard domain has the empty name."""
    opsets = {}
    for entry in proto.opset_import:
        domain = entry.domain
        if isinstance(domain, bytes):  # Protobuf returns a name that is not UTF-8 as bytes.
            domain = domain.decode()
        opsets["" if domain == "ai.onnx" else domain] = entry.version
    return opsets


def walk_nodes(nodes: Any) -> Iterator[Any]:
    """Yield each node, followed by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from walk_nodes(attribute.g.node)


def _list_reads(node: NodeProto) -> Iterator[str]:
    """Yield the names that a node and its subgraphs use."""
    for inner in walk_nodes([node]):
        yield from inner.input
        yield from (value.name for attribute in inner.attribute for value in attribute.g.output)


def _sort_nodes(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Put each node after those that it reads. ONNX asks for that, but onnxruntime does not."""
    makers = {name: i for i, node in reversed([*enumerate(nodes)]) for name in node.output if name}
    sources = {
        i: {makers[name] for name in _list_reads(node) if name in makers}
        for i, node in enumerate(nodes)
    }
    if all(source < i for i in sources for source in sources[i]):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError:
        return nodes  # The importer names the first value that is missing.
