"""Load host code into this process."""

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from mixr.support import forks
from mixr.support.errors import Error

_in_llvm = llvm.ffi.lib._lock
"""llvmlite holds it for each call. A child could not use an LLVM that was forked within one."""
forks.hold_during_fork(_in_llvm)


class Linker:
    """It owns all that it has linked. LLVM frees the last of a library only with its linker."""

    def __init__(self) -> None:
        with _in_llvm:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            self._libraries: list[Any] = []
            self._jit = llvm.create_lljit_compiler()

    def link(self, code: bytes | str, names: Sequence[str]) -> dict[str, int]:
        """The address of each name, from an object file or LLVM IR."""
        builder = llvm.JITLibraryBuilder().add_current_process()
        builder = builder.add_ir(code) if isinstance(code, str) else builder.add_object_img(code)
        for name in names:
            builder.export_symbol(name)
        try:
            self._libraries.append(
                library := builder.link(self._jit, f"mixr{len(self._libraries)}")
            )
        except RuntimeError as fault:
            raise Error(f"cannot load {names[0]}: {' '.join(str(fault).split())[:300]}") from None
        return {name: library[name] for name in names}
