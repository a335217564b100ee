"""Read and write arrays in `.npy`, `.npz` and raw `.bin` files, and in ONNX's `test_data_set` folders."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, cast

import numpy as np

from mixr.dtypes import DType
from mixr.runtime.arrays import Array, describe, to_flat
from mixr.runtime.plan import TensorSpec
from mixr.support import files, memory
from mixr.support.errors import Error, note

SourcedArrays = dict[str, tuple[Array, str]]
"""This maps a name to an array and the file that it came from."""


class FlatBuffer(np.ndarray[Any, Any]):
    """This array has a tensor's elements in the order of memory, so it tells nothing of its shape."""


def list_shapes(arrays: SourcedArrays) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, (x, _) in arrays.items() if not isinstance(x, FlatBuffer)}


def read_arrays(paths: Sequence[str], dtypes: Mapping[str, DType], role: str) -> SourcedArrays:
    """Read inputs or outputs, as `role` says. Named arrays bind by name, and others by position."""
    names, found = list(dtypes), SourcedArrays()
    aliases = {f"{prefix}{i}": name for i, name in enumerate(names) for prefix in ("arr_", "arg")}
    for path in paths:
        if Path(path).is_dir():
            read = _read_folder(Path(path), role)
        elif _is_raw(path):
            read = _read_raw(path, list(dtypes.values()), len(found))
        else:
            read = _read_numpy(path, len(found))
        for key, array in read.items():
            if (name := key if key in dtypes else aliases.get(key)) is None:
                raise Error(
                    f"there is no {role} '{key}'; the {role}s are {', '.join(names) or 'none'}",
                    path,
                )
            # NumPy saves ml_dtypes's types as plain bytes.
            if array.dtype.kind == "V" and array.itemsize == dtypes[name].bytes:
                array = array.view(dtypes[name].numpy)
            elif role == "input":
                array = _convert_input(array, dtypes[name], f"{path}: input '{name}'")
            found[name] = array, path
    return found


def _convert_input(array: Array, dtype: DType, label: str) -> Array:
    """Convert an input if no value changes, or from float64 to a float that it does not overflow."""
    if array.dtype == dtype.numpy or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
        back = converted.astype(array.dtype)
        is_same = (
            np.array_equal(back, array, equal_nan=True) and ((converted < 0) == (array < 0)).all()
        )
        is_rounded = array.dtype == np.float64 and dtype.is_float
        if not is_same and not (is_rounded and (np.isfinite(back) == np.isfinite(array)).all()):
            return array
    note(f"{label} is {'converted' if is_same else 'rounded'} from {array.dtype} to {dtype.numpy}")
    return converted


def _read_numpy(path: str, position: int) -> dict[str, Array]:
    try:
        memory.require(os.path.getsize(path), "loading it", path)
        if isinstance(loaded := np.load(path, allow_pickle=False), np.ndarray):
            return {f"arr_{position}": loaded}
        with loaded:
            memory.require(
                sum(each.file_size for each in loaded.zip.infolist()), "loading it", path
            )
            return {name: loaded[name].view() for name in loaded}
    except Error:
        raise
    except Exception as error:  # Damage fails in zipfile, zlib or a header's parser.
        if isinstance(error, OSError) and error.filename:
            raise Error(f"cannot read this file: {error.strerror}", path) from None
        raise Error("this is not a whole .npy or .npz file of plain arrays", path) from None


def _is_raw(path: str) -> bool:
    return Path(path).suffix.lower() == ".bin"


def _number_raw_file(path: str, number: int) -> str:
    """Return the file of one array among several: `x.1.bin` for `x.bin`."""
    return f"{path[:-4]}.{number}{path[-4:]}"


def _read_raw(path: str, dtypes: Sequence[DType], position: int) -> dict[str, Array]:
    """Read a buffer of the type that its position has, or else the numbered files of that name."""
    sources = {position: path}
    if not os.path.exists(path):
        numbered = {i: _number_raw_file(path, i) for i in range(len(dtypes))}
        sources = {i: x for i, x in numbered.items() if os.path.exists(x)} or sources
    arrays = dict[str, Array]()
    for i, source in sources.items():
        try:
            memory.require(os.path.getsize(source), "loading it", source)
            data = np.fromfile(source, np.uint8)
        except OSError as error:
            raise Error(f"cannot read this file: {error.strerror}", source) from None
        if i < len(dtypes) and data.size % dtypes[i].bytes:
            raise Error(f"its {data.size} bytes are no whole number of {dtypes[i]}", source)
        arrays[f"arr_{i}"] = (data.view(dtypes[i].numpy) if dtypes[i:] else data).view(FlatBuffer)
    return arrays


def _read_folder(folder: Path, role: str) -> dict[str, Array]:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto, numpy_helper

    arrays = {}
    for path in sorted(folder.iterdir()):
        if number := re.fullmatch(rf"{role}_(\d+)\.pb", path.name):
            try:
                tensor = TensorProto.FromString(path.read_bytes())
                arrays[tensor.name or f"arr_{number[1]}"] = numpy_helper.to_array(
                    tensor, str(folder)
                )
            except (DecodeError, ValueError, TypeError, KeyError):
                raise Error("this is not a whole ONNX tensor", str(path)) from None
    if not arrays:
        raise Error(f"this folder has no {role}_N.pb", str(folder))
    return arrays


def write_arrays(
    path: str,
    arrays: Mapping[str, Array],
    role: str,
    tensors: Sequence[TensorSpec] = (),
) -> list[str]:
    """Write an `.npy`, an `.npz`, `.bin` files, or else a folder of `role`_N.pb.

    A `.bin` file is laid out as its tensor, or else row-major. It has no header, so the lines that
    this returns say what each holds.
    """
    if _is_raw(path):
        return _write_raw(path, arrays, tensors)
    if write := {".npy": _write_npy, ".npz": _write_npz}.get(Path(path).suffix.lower()):
        write(path, arrays)
    else:
        _write_folder(path, arrays, role)
    return []


def _write_raw(path: str, arrays: Mapping[str, Array], tensors: Sequence[TensorSpec]) -> list[str]:
    lines, layouts = [], {tensor.name: tensor for tensor in tensors}
    for i, (name, array) in enumerate(arrays.items()):
        file = _number_raw_file(path, i) if len(arrays) > 1 else path
        text = describe(array.shape, array.dtype)
        if (tensor := layouts.get(name)) and not tensor.is_row_major:
            array = to_flat(array.view(tensor.dtype.numpy), tensor)
            text += f" and strides {tensor.strides}"
        with files.write_atomically(file) as stream:
            stream.write(array.tobytes())
        lines.append(f"{file} has {name}: {text}, in {array.nbytes} bytes")
    if len(arrays) > 1 and os.path.exists(path):
        note(f"{path} was there before, and would be read in place of the numbered files")
    return lines


def _write_npy(path: str, outputs: Mapping[str, Array]) -> None:
    if len(outputs) != 1:
        raise Error(f"an .npy file holds one array, but there are {len(outputs)}; use .npz", path)
    (array,) = outputs.values()
    with files.write_atomically(path) as stream:
        # Given a real file, NumPy writes through C's stdio, and misses a last flush that fails.
        np.save(cast(IO[bytes], SimpleNamespace(write=stream.write)), array)


def _write_npz(path: str, outputs: Mapping[str, Array]) -> None:
    """Write the archive by hand, since np.savez refuses some names, such as 'file'."""
    with files.write_atomically(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)


def _write_folder(path: str, outputs: Mapping[str, Array], role: str) -> None:
    from onnx import numpy_helper

    try:
        Path(path).mkdir(exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make this folder: {error.strerror}", path) from None
    for i, (name, array) in enumerate(outputs.items()):
        with files.write_atomically(Path(path, f"{role}_{i}.pb")) as stream:
            stream.write(numpy_helper.from_array(array.copy(), name).SerializeToString())
    if (extra := Path(path, f"{role}_{len(outputs)}.pb")).exists():
        note(f"{extra} was there before, and is not one of these {role}s")
