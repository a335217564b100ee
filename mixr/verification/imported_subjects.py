"""Make a program under test of a model of any format, with its axes open wherever it allows that."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.sizes import NeedsStatic, Values
from mixr.dialects.control import has_control_flow
from mixr.runtime.arrays import Array
from mixr.runtime.symbolic import template_of
from mixr.support.errors import Error, OutOfMemory
from mixr.verification.compiled_subjects import bind_near, read_space
from mixr.verification.open_subject import OpenSubject
from mixr.verification.size_requests import (
    Axes,
    Shapes,
    SizeRequest,
    aim_at,
    narrow_space,
    require_within,
)
from mixr.verification.staged_subject import StagedSubject, Subject
from mixr.verification.subjects import (
    CompileSettings,
    explain_fallback,
    read_input_shapes,
)
from mixr.verification.under_test import AnyModel


class OpenImporter(ABC):
    """This imports a model for a request, and gives numbers to the axes that cannot stay open."""

    def __init__(
        self,
        model: AnyModel,
        request: SizeRequest,
        declared: Shapes,
        given: Shapes,
        symbols: Mapping[str, str],
    ):
        """The inputs are `declared` with symbols, and some are `given`. `symbols` has one for each axis."""
        self.model, self.declared, self.given_shapes = model, declared, given
        self.shapes = declared
        try:
            self.ranges, self.request = request.read_ranges(symbols), request.rename(symbols)
            for name, n in self._read_lengths(given).items():
                require_within(name, n, self.ranges.get(name))
                if self.request.lengths.get(name, n) != n:
                    raise Error(
                        f"'{name}' is given as {self.request.lengths[name]}, but an input has {n}"
                    )
        except Error as error:
            raise error.at(model.name) from None

    @property
    def symbols(self) -> dict[str, int]:
        """These axes are still open."""
        return sizes.find_symbols(*(n for shape in self.shapes.values() for n in shape))

    @abstractmethod
    def import_function(self) -> tuple[FuncOp, list[Array]]:
        """Return the function for `shapes`, and its weights."""

    @property
    @abstractmethod
    def _defaults(self) -> dict[str, int]:
        """The axes have these lengths at first, if the request names none."""

    @abstractmethod
    def _find_default_lengths(self, lengths: Mapping[str, int]) -> dict[str, int]:
        """Return a length for each open axis that fits the graph, beside some that are known."""

    def compile(self, settings: CompileSettings) -> Subject:
        """Compile the model, and fix more of its axes for as long as that fails with symbols."""
        notes: tuple[str, ...] = ()
        while True:
            axes, usual = dict[str, int](), None
            try:
                function, weights = self.import_function()
                axes = self._read_lengths(inputs := read_input_shapes(function))
                is_default = not self.request.names_axes
                if has_control_flow(function):
                    program, defaults = (
                        settings.compile_stages(function, weights),
                        self._defaults if is_default else {},
                    )
                    staged = StagedSubject.of(program, self._request_if_open, axes, defaults)
                    return replace(
                        staged, model=self.model, precision=settings.precision, notes=notes
                    )
                space = narrow_space(read_space(function), axes, inputs, self._request_if_open)
                usual = space.require_nearest(
                    aim_at(axes, self._defaults if is_default else {}, space.typical)
                )
                subject = replace(settings.compile(function, weights, self.model), notes=notes)
                if not space.ranges:
                    return subject
                return bind_near(
                    OpenSubject(
                        subject, template_of(subject.program), axes, space, self.request, is_default
                    ),
                    usual,
                )
            except Exception as error:
                is_traced = not isinstance(error, Error) and os.environ.get("MIXR_TRACEBACK")
                if not self.symbols or isinstance(error, OutOfMemory | MemoryError) or is_traced:
                    raise
                cause = error if isinstance(error, Error) else Error(f"mixr failed with {error!r}")
                self._fix(fixed := self._choose_numbers(cause, axes, usual))
                notes += (explain_fallback(cause, fixed),)

    @property
    def _request_if_open(self) -> SizeRequest:
        return self.request if self.symbols else SizeRequest()

    def _choose_numbers(self, cause: Error, axes: Axes, usual: Values | None) -> dict[str, int]:
        """Return a number for each axis that an error blames. One that blames none blames them all."""
        blamed = cause.symbols if isinstance(cause, NeedsStatic) else frozenset[str]()
        lengths = {name: axes.get(name, symbol) for name, symbol in self.symbols.items()}
        names = [name for name, size in lengths.items() if blamed & sizes.find_symbols(size).keys()]
        if usual is None:
            return {name: self._fallback_lengths[name] for name in names or lengths}
        return {name: sizes.estimate(lengths[name], usual.__getitem__) for name in names or lengths}

    @cached_property
    def _fallback_lengths(self) -> dict[str, int]:
        """With no symbolic graph to go by, an axis takes its given or typical length, or a default."""
        lengths = {name: each.typical for name, each in self.ranges.items()}
        lengths |= {**self._read_lengths(self.given_shapes), **self.request.lengths}
        if lengths.keys() >= self.symbols.keys():
            return lengths
        return self._find_default_lengths(lengths) | lengths

    def _fix(self, values: Values) -> None:
        self.shapes = substitute_shapes(self.shapes, values)

    def _read_lengths(self, shapes: Shapes) -> dict[str, int]:
        """Return what some inputs' shapes first have in the place of each declared symbol."""
        lengths: dict[str, int] = {}
        for name, declared in self.declared.items():
            for size, length in zip(declared, shapes.get(name, ())):
                for symbol in sizes.find_symbols(size):
                    lengths.setdefault(symbol, length)
        return lengths


def substitute_shapes(shapes: Shapes, values: Values) -> dict[str, tuple[int, ...]]:
    return {name: tuple(sizes.substitute(n, values) for n in x) for name, x in shapes.items()}
