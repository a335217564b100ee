"""mixr compiles tensor programs into fused kernels. See docs/python.md."""

from typing import TYPE_CHECKING, Any

from mixr.support.errors import Error

if TYPE_CHECKING:
    from mixr.compiler.api import compile, load
    from mixr.runtime.program import Program
    from mixr.verification.api import verify

__version__ = "0.1.0"
__all__ = ["Error", "Program", "compile", "load", "verify"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the commands and compile workers load only what they need.
    if name in ("compile", "load"):
        from mixr.compiler import api as compiler

        return getattr(compiler, name)
    if name == "verify":
        from mixr.verification.api import verify

        return verify
    if name == "Program":
        from mixr.runtime.program import Program

        return Program
    raise AttributeError(f"module 'mixr' has no attribute {name!r}")
