"""mixr compiles tensor programs into fused kernels. See docs/python.md."""

from typing import TYPE_CHECKING, Any

from mixr.errors import Error

if TYPE_CHECKING:
    from mixr.checking.api import verify
    from mixr.runtime.compiler import compile, load
    from mixr.runtime.program import Program

__version__ = "0.1.0"
__all__ = ["Error", "Program", "compile", "load", "verify"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the commands and compile workers load only what they need.
    if name in ("compile", "load"):
        from mixr.runtime import compiler

        return getattr(compiler, name)
    if name == "verify":
        from mixr.checking.api import verify

        return verify
    if name == "Program":
        from mixr.runtime.program import Program

        return Program
    raise AttributeError(f"module 'mixr' has no attribute {name!r}")
