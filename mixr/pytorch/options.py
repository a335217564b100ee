"""Read the `options` that a user gives to `torch.compile`."""

import warnings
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
    precision: str = ""
    """If this is "int4", the frozen weights of layers are rounded to 4 bits."""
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
        options = Options(**{"freeze": bool(torch._inductor.config.freezing), **(given or {})})
        if options.precision not in ("", "int4"):
            raise Error(
                f"the option 'precision' must be 'int4', not {options.precision!r}; "
                "mixr.compile takes the others, for an exported program"
            )
        if options.precision and not options.freeze:
            raise Error("int4 rounds a copy of the weights, so it needs the option 'freeze'")
        return options

    def report_fallback(self, reason: str) -> None:
        """Warn that something runs in PyTorch, or under `strict` refuse it."""
        if self.strict:
            raise Error(reason)
        warnings.warn(f"mixr: {reason}. That runs in PyTorch.", stacklevel=1)
