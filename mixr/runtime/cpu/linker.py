"""LLVM's JIT linker (ORC) loads host code into this process."""

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from mixr.support import forks
from mixr.support.errors import Error

_llvm_lock = llvm.ffi.lib._lock
"""llvmlite holds this lock in each call. A child forked during one could not use LLVM."""
forks.hold_during_fork(_llvm_lock)


def _needs_jitlink() -> bool:
    """Tell whether to link with JITLink, which keeps an object's sections together.

    llvmlite's default, RuntimeDyld, maps each section apart. On AArch64 and on macOS they can land
    further from each other than an instruction reaches. llvmlite has no JITLink on Windows.
    """
    triple = llvm.get_process_triple()
    return "windows" not in triple and (triple.startswith("aarch64") or "apple" in triple)


class Linker:
    """A linker owns all the code that it has linked, which LLVM frees only with the linker itself."""

    def __init__(self) -> None:
        with _llvm_lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            self._libraries: list[Any] = []
            self._jit = llvm.create_lljit_compiler(use_jit_link=_needs_jitlink())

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
