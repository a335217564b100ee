"""NumPy, imported on first use.

Each op states its meaning in NumPy beside its syntax. Importing NumPy with the dialect would add a
third to the start of a command that only reads and prints.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["np"]


class _LazyNumpy:
    def __getattr__(self, name: str) -> Any:
        import numpy

        setattr(self, name, found := getattr(numpy, name))
        return found


if TYPE_CHECKING:
    import numpy as np
else:
    np = _LazyNumpy()
