"""Arrays in `.npy` and `.npz` files."""

import io
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from mixr.errors import Error
from mixr.runtime.arrays import Array, to_flat
from mixr.runtime.plan import Tensor
from mixr.tools.command import write_output


def read_inputs(paths: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Array]:
    """An `.npz` gives arguments by name. Each `.npy`, and np.savez's arr_N, gives one by position."""
    by_name = {tensor.name: tensor for tensor in tensors}
    aliases = {f"{prefix}{i}": t.name for i, t in enumerate(tensors) for prefix in ("arr_", "arg")}
    found: dict[str, Array] = {}
    for path in paths:
        try:
            loaded = np.load(path, allow_pickle=False)
            arrays = (
                {f"arg{len(found)}": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            )
        except OSError as fault:
            raise Error(f"cannot read this file: {fault.strerror or fault}", path) from None
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise Error("this is not a whole .npy or .npz file of plain arrays", path) from None
        for key, array in arrays.items():
            if (tensor := by_name.get(key) or by_name.get(aliases.get(key, ""))) is None:
                raise Error(
                    f"there is no argument '{key}'; the function has {', '.join(by_name) or 'none'}",
                    path,
                )
            # NumPy saves ml_dtypes's types as plain bytes.
            if array.dtype.kind == "V" and array.itemsize == tensor.dtype.bytes:
                array = array.view(tensor.dtype.numpy)
            try:
                to_flat(array, tensor)
            except Error as fault:
                raise Error(fault.message, path) from None
            found[tensor.name] = array
    return found


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    stream = io.BytesIO()
    if not path.lower().endswith(".npy"):
        np.savez(stream, **outputs)  # pyright: ignore[reportArgumentType]
    elif len(outputs) == 1:
        np.save(stream, next(iter(outputs.values())))
    else:
        raise Error(
            f"an .npy file holds one array, but there are {len(outputs)} results; use .npz", path
        )
    write_output(path, stream.getvalue())
