"""LLVM's JIT linker (ORC) loads host code into this process."""

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from mixr.support import forks
from mixr.support.errors import Error

_llvm_lock = llvm.ffi.lib._lock
"""llvmlite holds this lock in each call. A child forked during one could not use LLVM."""
forks.hold_during_fork(_llvm_lock)


class Linker:
    """A linker owns all the code that it has linked, which LLVM frees only with the linker itself."""

    def __init__(self) -> None:
        with _llvm_lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            self._libraries: list[Any] = []
            self._jit = llvm.create_lljit_compiler()

    def link(self, code: bytes | str, names: Sequence[str]) -> dict[str, int]:
        """Load an object file or LLVM IR, and return the address of each named symbol."""
        builder = llvm.JITLibraryBuilder().add_current_process()
        builder = builder.add_ir(code) if isinstance(code, str) else builder.add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        try:
            library = builder.link(self._jit, f"mixr{len(self._libraries)}")
        except RuntimeError as error:
            raise Error(f"cannot load {names[0]}: {' '.join(str(error).split())[:300]}") from None
        self._libraries.append(library)
        return {name: library[name] for name in names}
