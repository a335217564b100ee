"""Read the `options` that a user gives to `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch._inductor.config

from mixr.support.errors import Error


@dataclass(frozen=True)
class Options:
    strict: bool = False
    """An operator that would run in PyTorch is an error."""
    freeze: bool = False
    """Parameters and buffers are constants, which may be packed, merged and folded."""
    target: str = "auto"
    """Kernels are for this chip. One that does not have the tensors is simulated on those of the CPU."""

    @staticmethod
    def read(given: Mapping[str, Any] | None) -> "Options":
        types = {field.name: type(field.default) for field in fields(Options)}
        for name, value in (given or {}).items():
            if name not in types:
                raise Error(f"there is no option {name!r}; mixr's options are {', '.join(types)}")
            if not isinstance(value, types[name]):
                raise Error(f"the option {name!r} must be a {types[name].__name__}, not {value!r}")
        return Options(**{"freeze": bool(torch._inductor.config.freezing), **(given or {})})
