"""Read an ONNX model: its graph, its inputs, and its weights as arrays."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from mixr.dtypes import DTYPES, DType, i1
from mixr.frontend.onnx import external_data
from mixr.frontend.onnx.protobuf_reader import read_model
from mixr.support import memory
from mixr.support.errors import Error

OLDEST_OPSET = 7
Shapes = Mapping[str, Sequence[int]]
_BY_NUMPY = {dtype.numpy: dtype for name, dtype in DTYPES.items() if not name.startswith("si")}


def dtype_for(element_type: int) -> DType:
    known = element_type in TensorProto.DataType.values() and element_type != TensorProto.UNDEFINED
    if known and (dtype := _BY_NUMPY.get(onnx.helper.tensor_dtype_to_np_dtype(element_type))):
        return dtype
    name = TensorProto.DataType.Name(element_type) if known else element_type
    raise Error(f"the element type {name} is not supported")


def dtype_of_array(array: NDArray[Any]) -> DType:
    return _BY_NUMPY[array.dtype]


def element_type_of(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy)


@dataclass(frozen=True)
class ModelInput:
    """A length is a number, the name of a symbol, or None. So may the whole shape be None."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        lengths = ", ".join("?" if n is None else str(n) for n in self.shape or ())
        return f"{self.dtype.numpy} with " + (
            "any shape" if self.shape is None else f"shape ({lengths})"
        )


class Model:
    """A model with its initializers taken out as arrays, so that no weight is held twice."""

    def __init__(self, source: str | os.PathLike[str] | ModelProto):
        proto, self._places = (
            (source, {}) if isinstance(source, ModelProto) else read_model(Path(source))
        )
        self.name = "<model>" if isinstance(source, ModelProto) else str(source)
        self._source = source
        try:
            self._take(proto)
        except Error as fault:
            raise fault.at(self.name) from None
        except UnicodeDecodeError:
            raise Error("this model is damaged: a name in it is not UTF-8", self.name) from None

    @property
    def serialized(self) -> str | bytes:
        """Its path, or else its bytes: what another runtime can open."""
        return (
            self._source.SerializeToString() if isinstance(self._source, ModelProto) else self.name
        )

    def _take(self, proto: ModelProto) -> None:
        given, self.opsets = proto.graph, opsets_of(proto)
        if not given.output or not proto.opset_import:
            raise Error("this is not a whole ONNX model: it has no outputs or no opset")
        newest = onnx.defs.onnx_opset_version()
        if self.opsets.get("", newest) > newest:
            raise Error(
                f"opset {self.opsets['']} is newer than {newest}, the last that the onnx package knows"
            )
        if given.sparse_initializer:
            raise Error("sparse initializers are not supported")
        sizes = (_bytes_of(t) for t in given.initializer)
        memory.require(sum(sizes), "loading its weights")
        self.weights = {t.name: self.array(t, self._places.get(t.name)) for t in given.initializer}
        self.graph = GraphProto(name=given.name, node=given.node, output=given.output)
        functions = ModelProto(functions=proto.functions).functions
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}
        self.declared_inputs = list(GraphProto(input=given.input).input)

    @cached_property
    def inputs(self) -> list[ModelInput]:
        found = []
        for value in (v for v in self.declared_inputs if v.name not in self.weights):
            tensor = value.type.tensor_type
            try:
                if not value.type.HasField("tensor_type"):
                    raise Error("only tensors are supported")
                dtype = dtype_for(tensor.elem_type)
            except Error as fault:
                raise Error(f"input '{value.name}': {fault}", self.name) from None
            lengths = (
                d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
                for d in tensor.shape.dim
            )
            found.append(
                ModelInput(value.name, dtype, tuple(lengths) if tensor.HasField("shape") else None)
            )
        return found

    def symbols(self, shapes: Shapes) -> dict[str | None, int]:
        """The length of each named axis that the given shapes fix. They must fit the inputs."""
        inputs, found = {each.name: each for each in self.inputs}, {}
        for name, shape in shapes.items():
            if name not in inputs:
                raise Error(
                    f"there is no input '{name}'; the inputs are {', '.join(inputs) or 'none'}",
                    self.name,
                )
            declared = inputs[name].shape
            whole = isinstance(shape, Sequence) and all(
                isinstance(n, int | np.integer) and n >= 0 for n in shape
            )
            fits = whole and (declared is None or len(declared) == len(shape))
            if not fits or any(
                isinstance(d, int) and d != n for d, n in zip(declared or (), shape)
            ):
                raise Error(
                    f"input '{name}' must be {inputs[name]}, but is given the shape {shape}",
                    self.name,
                )
            found |= {d: int(n) for d, n in zip(declared or (), shape) if isinstance(d, str)}
        return found

    def resolve(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """The given shapes, and those of the other inputs that then have every length."""
        symbols, found = (
            self.symbols(shapes),
            {name: tuple(map(int, s)) for name, s in shapes.items()},
        )
        for each in self.inputs:
            lengths = [n if isinstance(n, int) else symbols.get(n, -1) for n in each.shape or ()]
            if each.shape is not None and -1 not in lengths:
                found.setdefault(each.name, tuple(lengths))
        return found

    def array(self, tensor: TensorProto, place: range | None = None) -> NDArray[Any]:
        """`place` is where in the model's file its raw data is, if that was left there."""
        try:
            dtype = dtype_for(tensor.data_type)
            if tensor.data_location == TensorProto.EXTERNAL:
                data = self._external(tensor)
            elif place:
                data = np.fromfile(self.name, np.uint8, len(place), offset=place.start)
            else:
                return numpy_helper.to_array(tensor)
            if dtype.bits >= 8 or dtype is i1:
                return data.view(dtype.numpy).reshape(tensor.dims)
            packed = TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return numpy_helper.to_array(packed)
        except (ValueError, Error) as fault:
            raise Error(f"tensor '{tensor.name}': {fault}") from None

    def _external(self, tensor: TensorProto) -> NDArray[np.uint8]:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = external_data.location_of(tensor)
        if isinstance(self._source, ModelProto):
            raise Error(f"its data is in '{location}', so give the model by its path")
        path = external_data.path_of(location, Path(self.name))
        offset, size = int(fields.get("offset", 0)), path.stat().st_size
        needed = _bytes_of(tensor)
        length = int(fields.get("length", needed))
        if offset < 0 or length != needed or offset + length > size:
            raise Error(
                f"it needs {needed} bytes from byte {offset} of '{location}', which has {size}"
            )
        try:
            return np.fromfile(path, np.uint8, length, offset=offset)
        except OSError as fault:
            raise Error(f"cannot read its external data '{location}': {fault.strerror}") from None


def _bytes_of(tensor: TensorProto) -> int:
    try:
        dtype = dtype_for(tensor.data_type)
    except Error as fault:
        raise Error(f"tensor '{tensor.name}': {fault}") from None
    return -(-math.prod(tensor.dims) * (8 if dtype is i1 else dtype.bits) // 8)


def opsets_of(proto: Any) -> dict[str, int]:
    return {
        entry.domain.replace("ai.onnx", "", entry.domain == "ai.onnx"): entry.version
        for entry in proto.opset_import
    }


def walk_nodes(nodes: Any) -> Iterator[Any]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from walk_nodes(attribute.g.node)
