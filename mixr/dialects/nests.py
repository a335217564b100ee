"""How a function of plain loop nests takes its tensors: in destination-passing style, on memrefs.

    func.func @f(%x: !migraphx.shaped<2x3xui8, 0x1>) -> !migraphx.shaped<2x3xf32, 1x2>

becomes

    func.func @f(%x: memref<1x3xi8> {mixr.tensor = "2x3xui8, 0x1"},
                 %output0: memref<2x3xf32, strided<[1, 2]>>) attributes {mixr.results = 1}

The last `mixr.results` arguments are the results. `mixr.tensor` stands only where the memref cannot
say all: a sign, a float under 16 bits, a broadcast axis, or elements that overlap.
"""

import re
from collections.abc import Sequence

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    MemRefType,
    NoneAttr,
    StridedLayoutAttr,
    StringAttr,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation

from mixr.algebra.index import packed_strides
from mixr.dialects.migraphx import Shaped
from mixr.dialects.syntax import get_attr, location_of, to_attr, type_of
from mixr.dtypes import DTYPES, DType, i8
from mixr.support.errors import Error

RESULTS = "mixr.results"
TENSOR = "mixr.tensor"


def is_nest(op: Operation) -> bool:
    """Return whether an op is a function that `lower-to-loops` made, or one written like it."""
    return isinstance(op, FuncOp) and RESULTS in op.attributes


def is_minifloat(dtype: DType) -> bool:
    """Return whether MLIR 19 cannot compile, or even name, this float. It is held as its bits."""
    return dtype.is_float and dtype.bits < 16


def scalar_type(dtype: DType) -> Attribute:
    """Return the upstream type that holds an element."""
    return type_of(i8 if is_minifloat(dtype) else dtype.stored)


def memref_type(tensor: Shaped) -> MemRefType:
    """Return the memref that holds a tensor, with one subscript for each axis if that can be had.

    MLIR 19 has no stride of 0, so a broadcast axis gets length 1.
    """
    element = scalar_type(tensor.dtype)
    if not tensor.count:
        return MemRefType(element, tensor.shape)
    if tensor.overlaps:
        return MemRefType(element, [tensor.size])
    shape = [n if stride else 1 for n, stride in zip(tensor.shape, tensor.strides)]
    packed = packed_strides(shape)
    strides = [given if n > 1 else usual for n, given, usual in zip(shape, tensor.strides, packed)]
    if tuple(strides) == packed:
        return MemRefType(element, shape)
    return MemRefType(element, shape, StridedLayoutAttr(strides, 0))


def describe_tensors(
    function: FuncOp, arguments: Sequence[Shaped], results: Sequence[Shaped]
) -> None:
    """Record, on a function of memrefs, the tensors that it stands for."""
    marks = [
        {} if _infer_tensor(memref_type(tensor)) == tensor else {TENSOR: StringAttr(_spell(tensor))}
        for tensor in (*arguments, *results)
    ]
    function.attributes[RESULTS] = to_attr(len(results))
    function.arg_attrs = ArrayAttr(map(DictionaryAttr, marks)) if any(marks) else None
    function.res_attrs = None


def read_tensors(function: FuncOp) -> tuple[list[Shaped], list[Shaped]]:
    """Return the tensors that a nest takes, and those that it fills."""
    name, location = function.sym_name.data, location_of(function)
    types, count = function.function_type.inputs.data, get_attr(function, RESULTS)
    if (
        type(count) is not int
        or not 0 <= count <= len(types)
        or function.function_type.outputs.data
    ):
        message = (
            f"@{name} must return nothing, and its {RESULTS} must count the arguments that it fills"
        )
        raise Error(message, location)
    marks = function.arg_attrs.data if function.arg_attrs else ()
    tensors: list[Shaped] = []
    for i, given in enumerate(types):
        mark = marks[i].data.get(TENSOR) if i < len(marks) else None
        tensor = _infer_tensor(given) if mark is None else _read_spelling(mark)
        if tensor is None or (mark is not None and memref_type(tensor) != given):
            wanted = (
                "a memref of static shape and strides" if mark is None else f"what holds {mark}"
            )
            raise Error(f"argument {i} of @{name} must be {wanted}, but is a {given}", location)
        tensors.append(tensor)
    inputs = len(tensors) - count
    return tensors[:inputs], tensors[inputs:]


def _infer_tensor(type: Attribute) -> Shaped | None:
    """Return the tensor that a memref holds if no attribute says otherwise."""
    if not isinstance(type, MemRefType) or not type.has_static_shape():
        return None
    dtype = DTYPES.get(str(type.element_type))
    if dtype is None or dtype.stored is not dtype or dtype.bits == 1:
        return None
    if isinstance(type.layout, NoneAttr):
        return Shaped.of(type.get_shape(), dtype)
    if not isinstance(type.layout, StridedLayoutAttr) or type.layout.get_offset() != 0:
        return None
    strides = [stride for stride in type.layout.get_strides() if stride is not None and stride > 0]
    return (
        Shaped.of(type.get_shape(), dtype, strides) if len(strides) == type.get_num_dims() else None
    )


def _spell(tensor: Shaped) -> str:
    return str(tensor).partition("<")[2].removesuffix(">")


def _read_spelling(mark: Attribute) -> Shaped | None:
    text = mark.data if isinstance(mark, StringAttr) else ""
    found = re.fullmatch(r"((?:\d{1,18}x)*)([a-z]\w+)(?:, ?(\d{1,18}(?:x\d{1,18})*))?", text)
    if not found or found[2] not in DTYPES:
        return None
    shape, strides = ([int(n) for n in re.findall(r"\d+", found[i] or "")] for i in (1, 3))
    return Shaped.of(shape, DTYPES[found[2]], strides) if len(shape) == len(strides) else None
