"""Run any processor's schedules on the host, with every access checked against its buffer."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy as np

from mixr.algebra import sizes
from mixr.backends.llvm import cpu
from mixr.dialects.syntax import dtype_of, length_of
from mixr.runtime import arrays

_strayed = ctypes.c_uint8()
_limits = {}
"""Kernels read the bytes of each buffer of symbolic length from here."""
_values = {}


def expect_sizes(values):
    """Give the values of the symbols in the calls that follow."""
    _values.clear()
    _values.update(values)
    for size in _limits:
        _update_limit(size)


def _update_limit(size):
    _limits[size].value = sizes.estimate(size, lambda name: _values.get(name, 0))


class _CheckingPrinter(cpu.CpuPrinter):
    def _emit_limit(self, size, lanes):
        if not sizes.is_symbolic(size):
            return f"splat (i64 {size})"
        cell = _limits.setdefault(size, ctypes.c_int64())
        _update_limit(size)  # Other threads emit other kernels, so only this cell is touched.
        limit = self.emit(f"load <1 x i64>, ptr inttoptr (i64 {ctypes.addressof(cell)} to ptr)")
        return self.emit(
            f"shufflevector <1 x i64> {limit}, <1 x i64> poison, <{lanes} x i32> zeroinitializer"
        )

    def _list_accesses(self, op, data):
        accesses = super()._list_accesses(op, data)
        size, count = dtype_of(data.type).bytes, length_of(op.buffer.type)
        base = self.emit(f"ptrtoint ptr {self.parts[op.buffer][0]} to i64")
        for elements, kind, address, mask in accesses:
            n, pointer = len(elements), address.rpartition(" ")[2]
            if kind != "gather":
                steps = cpu._format_integers("i64", range(0, n * size, size))
                pointer = self.emit(f"getelementptr i8, ptr {pointer}, {steps}")
            back = self.emit(f"sub i64 0, {base}")
            moved = self.emit(f"getelementptr i8, <{n} x ptr> {pointer}, i64 {back}")
            offsets = self.emit(f"ptrtoint <{n} x ptr> {moved} to <{n} x i64>")
            outside = self.emit(
                f"icmp uge <{n} x i64> {offsets}, {self._emit_limit(count * size, n)}"
            )
            wrong = self.emit(
                f"call i1 @llvm.vector.reduce.or(<{n} x i1> {self.emit(f'and {mask}, {outside}')})"
            )
            flag = f"ptr inttoptr (i64 {ctypes.addressof(_strayed)} to ptr)"
            self.lines.append(
                f"call void @llvm.masked.store(<1 x i8> splat (i8 1), {flag}, "
                f"<1 x i1> {self.emit(f'bitcast i1 {wrong} to <1 x i1>')})"
            )
        return accesses


def _poisoned(size):
    memory = arrays.allocate_aligned(size)
    memory[:] = np.uint8(255)
    return memory


@contextmanager
def checked_accesses():
    """Scratch memory starts as NaN too, so that a result which depends on it shows."""
    _strayed.value = 0
    with (
        mock.patch.object(cpu, "CpuPrinter", _CheckingPrinter),
        mock.patch("mixr.runtime.cpu.device.allocate_aligned", _poisoned),
        mock.patch.dict("os.environ", MIXR_CACHE=""),
    ):
        yield
    assert not _strayed.value, "a kernel went outside a buffer"
