"""mixr compiles tensor programs into fused kernels. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from mixr.support.errors import Error

if TYPE_CHECKING:
    from mixr.compiler.api import compile
    from mixr.compiler.loading import load
    from mixr.runtime.program import Program
    from mixr.transforms.pipelines import load_plugin
    from mixr.verification.api import verify

__version__ = "0.1.0"
__all__ = ["Error", "Program", "compile", "load", "load_plugin", "verify"]

_LAZY_MODULES = {
    "Program": "mixr.runtime.program",
    "compile": "mixr.compiler.api",
    "load": "mixr.compiler.loading",
    "load_plugin": "mixr.transforms.pipelines",
    "verify": "mixr.verification.api",
}
"""These are imported on first use, so that the commands and compile workers load only what they need."""


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'mixr' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
