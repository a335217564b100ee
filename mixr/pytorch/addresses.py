"""Read the addresses of many tensors at once, which tell whether a recorded graph still applies.

Python takes about 70 ns for each tensor, which for a whole model is longer than the launch. So a loop in
machine code calls the accessor that PyTorch exports for Inductor's C++ wrappers.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

Reader = Callable[[list[Tensor]], bytes]
LEAST_FOR_NATIVE = 16
"""For fewer tensors, it is not worth loading LLVM into the process."""

LOOP = """
define ptr @read_addresses(ptr %list) {{
entry:
  %count = call i64 inttoptr (i64 {PyList_Size} to ptr)(ptr %list)
  %size = shl i64 %count, 3
  %bytes = call ptr inttoptr (i64 {PyBytes_FromStringAndSize} to ptr)(ptr null, i64 %size)
  %failed = icmp eq ptr %bytes, null
  br i1 %failed, label %end, label %start
start:
  %words = call ptr inttoptr (i64 {PyBytes_AsString} to ptr)(ptr %bytes)
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %body]
  %done = icmp sge i64 %i, %count
  br i1 %done, label %end, label %body
body:
  %tensor = call ptr inttoptr (i64 {PyList_GetItem} to ptr)(ptr %list, i64 %i)
  %address = call i64 inttoptr (i64 {accessor} to ptr)(ptr %tensor)
  %word = getelementptr i64, ptr %words, i64 %i
  store i64 %address, ptr %word, align 1
  %next = add i64 %i, 1
  br label %test
end:
  ret ptr %bytes
}}
"""
PYTHON_FUNCTIONS = "PyList_Size", "PyList_GetItem", "PyBytes_FromStringAndSize", "PyBytes_AsString"


def read_in_python(tensors: list[Tensor]) -> bytes:
    return array("Q", map(Tensor.data_ptr, tensors)).tobytes()


def choose_reader(count: int) -> Reader:
    """Return the quickest reader for so many tensors. Each must have a storage."""
    return read_in_python if count < LEAST_FOR_NATIVE else _link_reader()[0]


@cache
def _link_reader() -> tuple[Reader, object]:
    """Return the native reader, and the owner of its code."""
    from mixr.runtime.cpu.linker import Linker

    guards = cast(Any, torch._C)._dynamo.guards
    functions = {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        for name in PYTHON_FUNCTIONS
    }
    text = LOOP.format(accessor=guards._torchinductor_pyobject_tensor_data_ptr, **functions)
    (address,) = (linker := Linker()).link(text, ["read_addresses"]).values()
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(address), linker
