"""Read DLPack's capsules. NumPy's own reader takes no GPU tensor, no bf16 and no 8-bit float."""

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

HOST = 1
VERSION, VERSIONED = (1, 1), b"dltensor_versioned"
READ_ONLY, IS_COPIED = 1, 2
NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip

    @staticmethod
    def of(capsule: object) -> "DLTensor":
        """Return a capsule's tensor, which is valid for as long as the capsule lives."""
        if header := _find_header(capsule):
            return DLTensor.from_address(ctypes.addressof(header) + ctypes.sizeof(header))
        return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))

    @property
    def dtype_name(self) -> str:
        return NAMES.get(self.code, f"DLPack type {self.code}").format(self.bits)

    @property
    def address(self) -> int:
        return (self.data or 0) + self.byte_offset


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


_is_capsule = ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class _VersionedHeader(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32), ("minor", c_uint32),
        ("manager", c_void_p), ("deleter", c_void_p), ("flags", c_uint64),
    )  # fmt: skip


def _find_header(capsule: object) -> _VersionedHeader | None:
    if not _is_capsule(capsule, VERSIONED):
        return None
    header = _VersionedHeader.from_address(_capsule_pointer(capsule, VERSIONED))
    if header.major != VERSION[0]:
        raise BufferError(
            f"it has DLPack {header.major}.{header.minor}, and mixr reads {VERSION[0]}"
        )
    return header


def export(given: Any, **options: Any) -> object:
    """Return a tensor's capsule, on its own memory. A library from before DLPack 1 takes no version."""
    if getattr(given, "is_neg", bool)():  # PyTorch exports such a view without its sign.
        raise BufferError("it is a negated view; call resolve_neg() on it")
    try:
        capsule = given.__dlpack__(max_version=VERSION, **options)
    except TypeError:
        capsule = given.__dlpack__(**options)
    if (header := _find_header(capsule)) and header.flags & IS_COPIED:
        raise BufferError("its library gives only a copy of it")
    return capsule


def is_read_only(capsule: object) -> bool:
    return bool((header := _find_header(capsule)) and header.flags & READ_ONLY)


def is_on_host(given: Any) -> bool:
    return hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] == HOST


def view_host_tensor(given: Any) -> NDArray[Any]:
    """Return an array on a host tensor's memory, which keeps that tensor alive."""
    tensor = DLTensor.of(capsule := export(given))
    dtype, steps = (
        np.dtype(tensor.dtype_name),
        tensor.strides[: tensor.ndim] if tensor.strides else (),
    )
    interface = {
        "version": 3,
        "shape": tuple(tensor.shape[: tensor.ndim]),
        "strides": tuple(step * dtype.itemsize for step in steps) or None,
        "typestr": f"|V{dtype.itemsize}",
        "data": (tensor.address, is_read_only(capsule)),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(dtype)
