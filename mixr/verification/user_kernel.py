"""Call the function that `mixr.verify(kernel=...)` judges, with arrays of the kind that it takes."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from mixr.frontend import formats
from mixr.runtime import arrays
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.support.errors import Error

POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
GUARD = np.full(4096, 0xFF, np.uint8)
"""These bytes follow each buffer. A kernel that reads them gets NaN or -1, and must not write them."""
MAX_POISONED_BUFFERS, MAX_POISONED_BYTES = 16, 1 << 26


class UserKernel:
    """A kernel takes the inputs in order. It returns its results, or fills further arguments."""

    def __init__(self, function: Callable[..., Any], device: Any = None):
        """It gets PyTorch's tensors on a `device`, and else NumPy's arrays."""
        if not callable(function):
            raise Error(f"kernel must be a function of the inputs, not a {type(function).__name__}")
        self._function, self._parameters = function, _list_parameters(function)
        device = self._guess_device() if device is None else device
        self._device = None if device is None else _open_device(device)
        self.stray_writes = list[str]()
        """Each sentence tells of memory that a call changed, and should have left alone."""
        self.notes = list[str]()

    def _guess_device(self) -> Any:
        """Return the device of a function that plainly takes tensors."""
        function: Any = self._function
        if formats.is_torch_module(function):
            return next((x.device for x in (*function.parameters(), *function.buffers())), "cpu")
        is_of_torch = (getattr(function, "__module__", None) or "").split(".")[0] == "torch"
        is_annotated = any("Tensor" in str(x.annotation) for x in self._parameters or ())
        return "cpu" if is_of_torch or is_annotated else None

    def _takes_results(self, inputs: int, results: int) -> bool:
        if self._parameters is None:
            return False
        required = sum(x.default is x.empty for x in self._parameters)
        if required <= inputs <= len(self._parameters):
            return False
        if required <= inputs + results <= len(self._parameters):
            return True
        raise Error(
            f"the kernel takes {required} arguments, but must take the {inputs} inputs, "
            f"or {inputs + results} with a buffer for each result"
        )

    def call(
        self,
        arguments: Sequence[tuple[Array, TensorSpec]],
        results: Sequence[TensorSpec],
        make_blanks: Callable[[], Sequence[Array]] | None = None,
    ) -> dict[str, Array]:
        """Return the results by name, for some flat arguments. `make_blanks` gives buffers for them."""
        takes_results, buffers = self._takes_results(len(arguments), len(results)), []
        if takes_results and not make_blanks:
            raise Error("this function has control flow, so the kernel must return its results")
        if takes_results and make_blanks:
            buffers = [
                (blank if x.overwrites is None else arguments[x.overwrites][0], x)
                for blank, x in zip(make_blanks(), results)
            ]
        copies = [self._copy(flat, tensor) for flat, tensor in (*arguments, *buffers)]
        if not takes_results:
            self._poison_free_memory(results)
        returned = self._invoke([shaped for _, shaped in copies])

        if takes_results:
            returned = [shaped for _, shaped in copies[len(arguments) :]]
        named = _name_results(returned, results, [shaped for _, shaped in copies])
        named = {name: _fetch(x, f"the kernel's {name}") for name, x in named.items()}
        writable = {x.overwrites for x in results} | {*range(len(arguments), len(copies))}
        for i, ((flat, tensor), (memory, _)) in enumerate(zip((*arguments, *buffers), copies)):
            after = _fetch(memory, tensor.name)
            if after[flat.nbytes :].tobytes() != GUARD.tobytes():
                self.stray_writes.append(f"your kernel wrote past the end of {tensor.name}")
            if i not in writable and after[: flat.nbytes].tobytes() != flat.tobytes():
                self._record_changed_input(after[: flat.nbytes], tensor, named)
        return named

    def _record_changed_input(
        self, memory: Array, tensor: TensorSpec, results: Mapping[str, Array]
    ) -> None:
        """A kernel that works in place returns the input that it changed. Any other has ruined it."""
        contents = memory.tobytes(), arrays.view(memory.view(tensor.dtype.numpy), tensor).tobytes()
        if name := next((name for name, x in results.items() if x.tobytes() in contents), None):
            self.notes.append(f"your kernel computes {name} in the place of {tensor.name}")
        else:
            self.stray_writes.append(f"your kernel changed its input {tensor.name}")

    def _poison_free_memory(self, results: Sequence[TensorSpec]) -> None:
        """Fill and free the memory that an allocator would next give for the results.

        It may hold right results from before, which would pass for the elements that a kernel skips.
        """
        held = list[Any]()
        for size in {x.size * x.dtype.bytes for x in results if isinstance(x.size, int) and x.size}:
            for _ in range(min(MAX_POISONED_BUFFERS, MAX_POISONED_BYTES // size + 1)):
                held.append(np.full(size, GUARD[0]))
                if self._device is not None:
                    import torch

                    held.append(torch.full((size,), -1, dtype=torch.int8, device=self._device))

    def _copy(self, flat: Array, tensor: TensorSpec) -> tuple[Any, Any]:
        """Copy a buffer for the kernel. Return its bytes and their guard, and its shaped view."""
        memory = np.concatenate([np.ascontiguousarray(flat).view(np.uint8), GUARD])
        if self._device is None:
            return memory, arrays.view(memory[: flat.nbytes].view(tensor.dtype.numpy), tensor)
        import torch

        if not isinstance(dtype := getattr(torch, tensor.dtype.numpy.name, None), torch.dtype):
            raise Error(
                f"{tensor.name} is {tensor.dtype}, which PyTorch lacks; take NumPy's arrays"
            )
        copy = torch.from_numpy(memory).to(self._device, copy=True)
        return copy, copy.view(dtype).as_strided(tensor.shape, tensor.strides)

    def take_remarks(self) -> tuple[list[str], list[str]]:
        """Return the distinct stray writes and notes of the calls so far, and forget them."""
        remarks = [*dict.fromkeys(self.stray_writes)], [*dict.fromkeys(self.notes)]
        self.stray_writes, self.notes = [], []
        return remarks

    def _invoke(self, arguments: Sequence[Any]) -> Any:
        """Call the function. What it raises is the user's own, so it keeps its traceback."""
        if self._device is None:
            try:
                return self._function(*arguments)
            except (TypeError, AttributeError, ValueError) as error:
                if "torch" in sys.modules:
                    error.add_note(
                        "It got NumPy arrays. For tensors, give mixr.verify kernel_device=."
                    )
                raise
        import torch

        with torch.no_grad():
            returned = self._function(*arguments)
        if self._device.type == "cuda":  # It may have launched in a stream of its own.
            torch.cuda.synchronize(self._device)
        return returned


def _list_parameters(function: Any) -> list[inspect.Parameter] | None:
    """Return a function's positional parameters, unless it does not tell how many it has."""
    try:
        signature = inspect.signature(
            function.forward if formats.is_torch_module(function) else function
        )
    except (TypeError, ValueError):
        return None
    parameters = signature.parameters.values()
    if any(x.kind is x.VAR_POSITIONAL for x in parameters):
        return None
    return [x for x in parameters if x.kind in POSITIONAL]


def _open_device(name: Any) -> Any:
    if not find_spec("torch"):
        raise Error("kernel_device names a device of PyTorch, so it needs that: pip install torch")
    import torch

    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # PyTorch raises several kinds, AssertionError among them.
        raise Error(f"PyTorch cannot use the kernel_device {name!r}: {str(error)[:200]}") from None


def _name_results(
    returned: Any, results: Sequence[TensorSpec], arguments: Sequence[Any]
) -> dict[str, Any]:
    """Name what a kernel returned. A result that overwrites an input may be left in that input."""
    names = [tensor.name for tensor in results]
    in_place = {x.name: arguments[x.overwrites] for x in results if x.overwrites is not None}
    others = [name for name in names if name not in in_place]
    if returned is None and others:
        raise Error("the kernel returned nothing; return the results, or take a buffer for each")
    if isinstance(returned, Mapping):
        if not set(others) <= set(returned) <= set(names):
            given = ", ".join(map(str, returned)) or "nothing"
            raise Error(f"the kernel returned {given}, but the results are {', '.join(names)}")
        return in_place | dict(returned)
    listed = returned if isinstance(returned, list | tuple) else [returned] * (returned is not None)
    if len(listed) == len(others):
        return in_place | dict(zip(others, listed))
    if len(listed) != len(names):
        wanted = f"one array for each of {', '.join(names)}"
        raise Error(f"the kernel must return {wanted}, but returned {len(listed)}")
    return dict(zip(names, listed))


def _fetch(value: Any, label: str) -> Array:
    """Return an array of PyTorch, CuPy or another library on the host."""
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().resolve_neg().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    return arrays.as_host_array(value, label)
