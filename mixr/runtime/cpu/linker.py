"""Load host code into this process."""

import itertools
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

_numbers = itertools.count()
_starting = threading.Lock()


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def link(code: bytes | str, names: Sequence[str]) -> Any:
    """From an object file, or LLVM IR. The result owns the code, and gives each name's address."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    builder = builder.add_ir(code) if isinstance(code, str) else builder.add_object_img(code)
    for name in names:
        builder.export_symbol(name)
    with _starting:
        linker = _linker()
    return builder.link(linker, f"mixr{next(_numbers)}")
