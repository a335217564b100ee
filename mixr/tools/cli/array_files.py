"""Read and write arrays in `.npy` and `.npz` files, and in ONNX's `test_data_set` folders."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, cast

import numpy as np

from mixr.dtypes import DType
from mixr.runtime.arrays import Array
from mixr.support import files, memory
from mixr.support.errors import Error, note

SourcedArrays = dict[str, tuple[Array, str]]
"""This maps a name to an array and the file that it came from."""


def read_arrays(paths: Sequence[str], dtypes: Mapping[str, DType], role: str) -> SourcedArrays:
    """Read inputs or outputs, as `role` says. Named arrays bind by name, and others by position."""
    names, found = list(dtypes), SourcedArrays()
    aliases = {f"{prefix}{i}": name for i, name in enumerate(names) for prefix in ("arr_", "arg")}
    for path in paths:
        is_folder = Path(path).is_dir()
        read = _read_folder(Path(path), role) if is_folder else _read_numpy(path, len(found))
        for key, array in read.items():
            if (name := key if key in dtypes else aliases.get(key)) is None:
                raise Error(
                    f"there is no {role} '{key}'; the {role}s are {', '.join(names) or 'none'}",
                    path,
                )
            # NumPy saves ml_dtypes's types as plain bytes.
            is_raw = array.dtype.kind == "V" and array.itemsize == dtypes[name].bytes
            if is_raw:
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


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """Write results to an `.npy`, an `.npz`, or else a folder of output_N.pb."""
    write = {".npy": _write_npy, ".npz": _write_npz}.get(Path(path).suffix.lower(), _write_folder)
    write(path, outputs)


def _write_npy(path: str, outputs: Mapping[str, Array]) -> None:
    if len(outputs) != 1:
        raise Error(
            f"an .npy file holds one array, but there are {len(outputs)} results; use .npz", path
        )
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


def _write_folder(path: str, outputs: Mapping[str, Array]) -> None:
    from onnx import numpy_helper

    try:
        Path(path).mkdir(exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make this folder: {error.strerror}", path) from None
    for i, (name, array) in enumerate(outputs.items()):
        with files.write_atomically(Path(path, f"output_{i}.pb")) as stream:
            stream.write(numpy_helper.from_array(array.copy(), name).SerializeToString())
    if (extra := Path(path, f"output_{len(outputs)}.pb")).exists():
        note(f"{extra} was there before, and is not one of these results")
