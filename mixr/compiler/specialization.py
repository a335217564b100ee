"""A program with open axes compiles once for all sizes, and again only for what that cannot serve.

There are three such cases. A node needs a number for some symbols, which are then fixed at each
call's values. The values of an input decide a shape. Or the program for all sizes does not hold at one
call's sizes, and that call gets a program with some or all of its sizes fixed.
"""

import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mixr.algebra import sizes
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import NeedsStatic, Unfit
from mixr.compiler.sources import Source
from mixr.runtime.executable import Executable
from mixr.runtime.input_shapes import InputShapes, Shape
from mixr.runtime.program import StaticProgram
from mixr.runtime.symbolic import Compiled, OpenProgram, bind_sizes, ranges_of
from mixr.runtime.tensor_info import TensorInfo
from mixr.support import forks, garbage
from mixr.support.errors import Error, note
from mixr.support.lru import LruCache

MAX_PROGRAMS = 32

Causes = Mapping[str, str]
"""Each symbol that has to be fixed maps to the reason, which names a node."""


class _NeedsCall(Error):
    """What is asked for depends on the inputs of a call."""


class SpecializingProgram(OpenProgram):
    """This program finds or compiles the one that serves each call."""

    def __init__(self, source: Source, general: Compiled | None = None, compiles_now: bool = False):
        super().__init__()
        self._source, self._general = source, general
        """The general program has no symbol fixed. Unlike the others, it is never dropped."""
        self._programs = LruCache[Compiled](MAX_PROGRAMS)
        self._causes = LruCache[Causes](MAX_PROGRAMS)
        """These are known by the key of the open shapes."""
        self._latest_values: sizes.Values = {}
        self._noted, self._lock = set[str](), forks.ForkSafeLock()
        if compiles_now:
            with suppress(_NeedsCall):
                self._find_general()

    @property
    def target(self) -> str:
        return self._source.target.name

    @property
    def input_names(self) -> list[str]:
        return list(self._source.input_names)

    @property
    def output_names(self) -> list[str]:
        return list(self._source.output_names)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._find_to_save().save(path)

    def _find_saved(self) -> Executable:
        return self._find_to_save()._find_saved()

    def _find_to_save(self) -> Compiled:
        try:
            return self._find_general()
        except _NeedsCall as error:
            raise Error(f"this program cannot be saved: {error}") from None

    def _describe(self) -> tuple[list[TensorInfo], list[TensorInfo]]:
        try:
            return self._find_general()._describe()
        except _NeedsCall:
            return self._source.describe()

    @property
    def _static(self) -> StaticProgram:
        return self._latest or self._find_to_inspect()._static

    @property
    def _template(self) -> StaticProgram:
        program = self._find_to_inspect()
        return program._template if isinstance(program, OpenProgram) else program

    def _find_to_inspect(self) -> Compiled:
        try:
            return self._find(self._get_declared(), self._guess_values(), None)[0]
        except _NeedsCall as error:
            message = f"this model compiles when it first sees its inputs, so run it: {error}"
            raise Error(message) from None

    def _find_ranges(self) -> dict[str, SizeRange]:
        try:
            program, _ = self._find(declared := self._get_declared(), self._guess_values(), None)
        except _NeedsCall:
            return {}
        values, fixed = self._guess_values(), self._causes.get(declared.key) or {}
        return {name: SizeRange(*[values[name]] * 3) for name in fixed} | ranges_of(program)

    def _bind(self, values: sizes.Values) -> StaticProgram:
        self._get_declared().check_ranges(values, self._source.limits)
        program, _ = self._find(self._get_declared(), {**self._guess_values(), **values}, None)
        return bind_sizes(program, values)

    def _guess_values(self) -> dict[str, int]:
        typical = {name: each.typical for name, each in self._source.ranges.items()}
        return typical | dict(self._latest_values)

    def _get_declared(self) -> InputShapes:
        if self._source.inputs is None:
            raise _NeedsCall("the rank of an input is unknown; give shapes=")
        return self._source.inputs

    def _find_general(self) -> Compiled:
        return self._general or self._find(self._get_declared(), None, None)[0]

    def _select(self, shapes: tuple[Shape, ...], inputs: Sequence[Any] | None) -> StaticProgram:
        declared, values = self._source.match(shapes)
        declared.check_ranges(values, self._source.limits)
        try:
            declared.check_ranges(values, declared.least_ranges)
            program = self._bind_call(*self._find(declared, values, inputs), shapes)
        except Unfit as unfit:
            program = self._fall_back(declared, values, shapes, inputs, unfit.message)
        if declared is not self._source.inputs and self._source.inputs:
            self._note_once("axes of one name have different lengths, so they count as two")
        else:
            self._latest_values = values
        return program

    def _fall_back(
        self,
        declared: InputShapes,
        values: sizes.Values,
        shapes: tuple[Shape, ...],
        inputs: Sequence[Any] | None,
        cause: str,
    ) -> StaticProgram:
        """Serve a call that the general program does not hold for.

        Most often an axis of 1 broadcasts or is squeezed. So only such axes are fixed, if that is enough.
        """
        tiny = [name for name in declared.symbols if values[name] <= 1]
        if 0 < len(tiny) < len(declared.symbols):
            with suppress(Error):
                program = self._bind_call(*self._find(declared, values, inputs, tiny), shapes)
                self._note_once(
                    f"{cause}; such calls get a program with their axes of 0 or 1 fixed", "tiny"
                )
                return program
        try:
            program = self._bind_call(
                *self._find(declared, values, inputs, declared.symbols), shapes
            )
        except Unfit as error:
            raise Error(error.message, error.location) from None
        self._note_once(f"{cause}; each such call compiles for its own shapes", "unfit")
        return program

    def _bind_call(
        self, compiled: Compiled, data: Hashable, shapes: tuple[Shape, ...]
    ) -> StaticProgram:
        """Bind a program to a call's shapes, and remember that for calls with the same `data`."""
        key = (shapes, data) if data else shapes
        if (program := self._calls.get(key)) is None:
            self._calls.put(key, program := compiled._fit(shapes))
        return program

    def _find(
        self,
        declared: InputShapes,
        values: sizes.Values | None,
        inputs: Sequence[Any] | None,
        for_this_call: Collection[str] = (),
    ) -> tuple[Compiled, Hashable]:
        """Return the program for a call, and the data of its inputs that the program depends on.

        The symbols `for_this_call` are fixed too.
        Without the symbols' values or the inputs, this raises `_NeedsCall` if it needs them.
        """
        causes: Causes = dict.fromkeys(for_this_call, "")
        while True:
            causes = {**(self._causes.get(declared.key) or {}), **causes}
            fixed, arrays = self._read_call(causes, values, inputs)
            data = tuple((name, x.shape, x.tobytes()) for name, x in arrays.items())
            key = declared.key, tuple(fixed.items()), data
            is_general = declared is self._source.inputs and not fixed and not data
            if program := self._general if is_general else self._programs.get(key):
                return program, data
            with self._lock:
                if self._is_outdated(declared, causes, arrays, key, is_general):
                    continue
                try:
                    with garbage.collect_rarely(and_afterwards=True):
                        program = self._source.compile(declared, fixed, arrays)
                except NeedsStatic as need:
                    causes = _add_cause(causes, need, declared)
                    if not fixed and not data:  # Otherwise the fault may lie with this call alone.
                        self._causes.put(declared.key, causes)
                    continue
                if program is None:
                    continue
                if is_general:
                    self._general = program
                elif self._programs.put(key, program):
                    self._calls.clear()  # Some of these keep the dropped program alive.
                if not for_this_call:
                    self._causes.put(declared.key, causes)
                    self._note_causes(causes)
                return program, data

    def _is_outdated(
        self,
        declared: InputShapes,
        causes: Causes,
        arrays: Mapping[str, Any],
        key: Hashable,
        is_general: bool,
    ) -> bool:
        """Tell whether another thread has compiled, or learned more, while this one waited."""
        return (
            bool(self._general if is_general else self._programs.get(key))
            or not (self._causes.get(declared.key) or {}).keys() <= causes.keys()
            or arrays.keys() != self._source.shape_inputs
        )

    def _read_call(
        self, causes: Causes, values: sizes.Values | None, inputs: Sequence[Any] | None
    ) -> tuple[dict[str, int], dict[str, Any]]:
        """Return the values of the symbols that are fixed, and of the inputs that decide a shape."""
        if inputs is None and (names := self._source.shape_inputs):
            raise _NeedsCall(f"the values of {', '.join(sorted(names))} decide its shapes")
        if values is None and causes:
            listed = ", ".join(sorted(causes))
            raise _NeedsCall(f"{next(iter(causes.values()))}; give shapes= that fix {listed}")
        fixed = {name: values[name] for name in sorted(causes)} if values else {}
        return fixed, self._source.read_shape_inputs(inputs or ())

    def _note_causes(self, causes: Causes) -> None:
        for cause in dict.fromkeys(causes.values()):
            names = " and ".join(name for name in causes if causes[name] == cause)
            self._note_once(f"{cause}; each new value of {names} compiles again", cause)

    def _note_once(self, message: str, kind: str | None = None) -> None:
        if (kind := kind or message) not in self._noted:
            self._noted.add(kind)
            note(message)


def source_of(program: SpecializingProgram) -> Source:
    return program._source


def _add_cause(causes: Causes, need: NeedsStatic, declared: InputShapes) -> Causes:
    """Add the symbols that something needs as numbers. If it names none that is open, that is all."""
    left = [name for name in declared.symbols if name not in causes]
    if not left:
        raise Error(need.message, need.location) from None
    cause = f"{need.location}: {need.message}" if need.location else need.message
    return {**causes, **dict.fromkeys([x for x in left if x in need.symbols] or left, cause)}
