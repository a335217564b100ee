"""Find the memory of another library's GPU tensor, through DLPack or the CUDA array interface."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_void_p
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mixr.algebra.index import packed_strides
from mixr.runtime import dlpack
from mixr.runtime.arrays import describe, same_strides
from mixr.runtime.dlpack import HOST, DLTensor
from mixr.runtime.gpu import PLATFORMS
from mixr.runtime.gpu.driver import Card
from mixr.runtime.plan import TensorSpec
from mixr.support.errors import Error
from mixr.targets import Gpu, Target

ALIGNMENT = 16


@dataclass(frozen=True)
class _DeviceTensor:
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    device: int | None = None
    read_only: bool = False


def _inspect_tensor(given: Any, card: Card, stream: int) -> _DeviceTensor | None:
    """Describe a tensor's memory, and order a stream after the work that its library has queued.

    The result is None if the tensor is not on this platform's GPUs.
    """
    driver = card.driver
    if hasattr(given, "__dlpack__") and hasattr(given, "__dlpack_device__"):
        kind, device = given.__dlpack_device__()
        if kind not in driver.DLPACK_DEVICES:
            return None
        if device != card.ordinal:
            return _DeviceTensor(0, "", (), None, device)
        t = DLTensor.of(capsule := dlpack.export(given, stream=stream or driver.DEFAULT_STREAM))
        shape, strides = tuple(t.shape[: t.ndim]), tuple(t.strides[: t.ndim]) if t.strides else None
        return _DeviceTensor(
            t.address, t.dtype_name, shape, strides, None, dlpack.is_read_only(capsule)
        )
    if (interface := getattr(given, "__cuda_array_interface__", None)) is None:
        return None
    dtype, steps = np.dtype(interface["typestr"]), interface.get("strides")
    strides = tuple(step / dtype.itemsize for step in steps) if steps else None
    address, read_only = interface["data"]
    if (own := interface.get("stream")) not in (None, stream or driver.DEFAULT_STREAM):
        driver.wait_for_stream(c_void_p(stream), c_void_p(own))
    shape = tuple(interface["shape"])
    return _DeviceTensor(address, dtype.name, shape, strides, driver.find_owner(address), read_only)


def find_ordinal(tensors: Sequence[Any], target: Target) -> int | None:
    """Return the card that has the first of some tensors, if it tells."""
    driver = PLATFORMS[target.platform].load() if isinstance(target, Gpu) else None
    with suppress(AttributeError, LookupError, RuntimeError, TypeError):
        if driver and hasattr(given := tensors[0], "__dlpack_device__"):
            kind, ordinal = given.__dlpack_device__()
            return int(ordinal) if kind in driver.DLPACK_DEVICES else None
        return driver and driver.find_owner(tensors[0].__cuda_array_interface__["data"][0])
    return None


def read_device_shape(given: Any) -> tuple[int, ...] | None:
    """Return the shape of a tensor that tells it only by DLPack or the array interface, or else None."""
    refusals = AttributeError, BufferError, LookupError, RuntimeError, TypeError
    with suppress(*refusals):  # PyTorch has no interface for a tensor of 8-bit floats.
        return tuple(map(operator.index, given.__cuda_array_interface__["shape"]))
    with suppress(*refusals):
        if given.__dlpack_device__()[0] != HOST:
            capsule = dlpack.export(given, stream=-1)  # This asks for no synchronisation.
            tensor = DLTensor.of(capsule)
            return tuple(tensor.shape[: tensor.ndim])
    return None


def address_of(given: Any, tensor: TensorSpec, card: Card, stream: int, written: bool) -> int:
    """Return a device tensor's address, and refuse one that the kernels were not compiled for.

    The card must be current, since PyTorch exports only the tensors of that one.
    """
    role = f"{'result' if written else 'argument'} {tensor.name}"
    try:
        found = _inspect_tensor(given, card, stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise Error(f"{role} cannot be shared: {error}") from None
    if found is None:
        raise Error(f"{role} must be a tensor in GPU memory, but is a host {type(given).__name__}")
    if found.device not in (None, card.ordinal):
        raise Error(
            f"{role} is on GPU {found.device}, but the program is loaded on GPU {card.ordinal}"
        )
    names = {tensor.dtype.numpy.name}
    if tensor.dtype.numpy.kind == "V":
        # The array interface has no names for ml_dtypes's types, and gives only their size.
        names.add(f"void{8 * tensor.dtype.bytes}")
    if found.shape != tensor.shape or found.dtype not in names:
        wanted = describe(tensor.shape, tensor.dtype.numpy)
        raise Error(f"{role} must be {wanted}, but is {describe(found.shape, found.dtype)}")
    strides = found.strides or packed_strides(found.shape)
    if tensor.size and not same_strides(strides, tensor):
        raise Error(
            f"{role} must have strides {tensor.strides}, but has {tuple(map(int, strides))}"
        )
    if found.address % ALIGNMENT:
        raise Error(
            f"{role} must be aligned to {ALIGNMENT} bytes, but starts at {found.address:#x}"
        )
    if written and found.read_only:
        raise Error(f"{role} is read-only")
    return found.address


def refuse_overlap(
    inputs: list[tuple[int, TensorSpec]], outputs: list[tuple[int, TensorSpec]]
) -> None:
    """Refuse a result that shares memory with another tensor, given the address of each.

    Tensors with gaps may be interleaved, so for them only an equal start counts. A result may be the
    very tensor that it overwrites.
    """
    same = {x.overwrites: start for start, x in outputs if x.overwrites is not None}
    if same:
        inputs = [each for i, each in enumerate(inputs) if same.get(i) != each[0]]
    spans = sorted([(start, start + x.bytes) for start, x in inputs + outputs if x.size])
    if all(end <= start for (_, end), (start, _) in pairwise(spans)):
        return
    for i, (start, result) in enumerate(outputs):
        end = start + result.bytes
        for other_start, other in inputs + outputs[:i]:
            if max(start, other_start) >= min(end, other_start + other.bytes):
                continue
            if start == other_start or all(x.size == x.count for x in (result, other)):
                raise Error(f"result {result.name} shares its memory with {other.name}")


def read_stream(stream: Any) -> int:
    """Return the handle of PyTorch's or CuPy's stream, or the one that is given."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream or 0))
    if not isinstance(handle, int):
        raise Error(f"stream must be a stream or its handle, but is {stream!r}")
    return handle
