"""An `AtenGraph` is the part of an FX graph that becomes one function, with that function's signature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import sympy
from torch import fx
from torch.utils._pytree import tree_leaves

from mixr.algebra import sizes
from mixr.algebra.equations import plan_steps
from mixr.algebra.hints import SizeRange
from mixr.algebra.sizes import NeedsStatic
from mixr.dialects.migraphx.values import Array
from mixr.frontend.torch.guards import Guard
from mixr.frontend.torch.symbols import (
    SymbolValues,
    TracedSymbol,
    expression_of,
    find_traced_symbols,
)
from mixr.frontend.torch.values import example_of
from mixr.support import limits
from mixr.support.errors import Error

SIZES_INPUT = "mixr_sizes"
"""This input has an axis for each symbol that the others' shapes do not tell. It is never read."""


@dataclass(frozen=True)
class AtenGraph:
    """Inputs and outputs are tensors, by their names. `nodes` compute the outputs, in order."""

    name: str
    inputs: Mapping[str, fx.Node]
    nodes: Sequence[fx.Node]
    outputs: Mapping[str, fx.Node]
    constants: Mapping[fx.Node, Array] = field(default_factory=dict)
    overwrites: Mapping[str, str] = field(default_factory=dict)
    """Each of these outputs is written over the input that it names."""
    keeps_gaps: bool = True
    """If this is false, an input or an output that is not dense becomes row-major."""
    guards: Sequence[Guard] = ()
    """The graph holds only where the lengths of its inputs meet these conditions."""

    @cached_property
    def traced_symbols(self) -> dict[sympy.Symbol, TracedSymbol]:
        operands = (x for node in self.nodes for x in node.all_input_nodes)
        used = dict.fromkeys([*self.inputs.values(), *operands, *self.nodes])
        examples = [*map(example_of, used)]
        if not self.keeps_gaps:  # No stride is read then.
            examples = [getattr(x, "shape", x) for x in tree_leaves(examples)]
        return find_traced_symbols(examples)

    @cached_property
    def symbol_names(self) -> dict[sympy.Symbol, str]:
        """A symbol is named after the first axis that has it, as `x_0` is axis 0 of `x`."""
        names: dict[sympy.Symbol, str] = {}
        for name, node in self.inputs.items() if self.traced_symbols else ():
            for axis, length in enumerate(example_of(node).shape):
                if not isinstance(length, int) and sizes.is_symbol_name(own := f"{name}_{axis}"):
                    names.setdefault(expression_of(length), own)
        return {x: names.get(x, f"size{i}") for i, x in enumerate(self.traced_symbols)}

    @cached_property
    def ranges(self) -> dict[str, SizeRange]:
        """A number that may be negative is the difference of two symbols, of which one is 0."""
        ranges: dict[str, SizeRange] = {}
        for symbol, traced in self.traced_symbols.items():
            ranges[name := self.symbol_names[symbol]] = traced.range
            if traced.may_be_negative:
                ranges[_name_negative_part(name)] = SizeRange(0, 1)
        return ranges

    @cached_property
    def usual_ranges(self) -> dict[str, SizeRange]:
        """The program for all sizes has these. An input with an empty axis gets a program of its own."""
        lengths = {
            self.symbol_names[x]
            for x, each in self.traced_symbols.items()
            if each.has_example and not each.may_be_negative
        }
        lengths -= set(self.hidden_symbols)
        return self.ranges | {
            x: replace(self.ranges[x], low=1) for x in lengths if not self.ranges[x].low
        }

    @cached_property
    def symbols(self) -> dict[str, int]:
        return {name: sizes.symbol(name, not each.low) for name, each in self.ranges.items()}

    def read_symbols(self, values: sizes.Values) -> SymbolValues:
        """Return the reader of PyTorch's sizes, given a size or a number for each of `symbols`."""
        names = self.symbol_names.items()
        return SymbolValues(
            {x: values[name] - values.get(_name_negative_part(name), 0) for x, name in names}
        )

    def name_values(self, values: Mapping[sympy.Symbol, int]) -> dict[str, int]:
        """Return the value of each of `symbols`, given those of PyTorch's own."""
        named = {name: values[symbol] for symbol, name in self.symbol_names.items()}
        named |= {_name_negative_part(name): -n for name, n in named.items()}
        return {name: max(named[name], 0) for name in self.symbols}

    @cached_property
    def hidden_symbols(self) -> list[str]:
        """The shapes of the inputs do not tell these, such as an integer argument or a stride."""
        reader = self.read_symbols(self.symbols)
        try:
            shapes = [reader.read_shape(example_of(node)) for node in self.inputs.values()]
        except NeedsStatic:
            return list(self.symbols)
        lengths = [sizes.drop_assumptions(n) for shape in shapes for n in shape]
        steps, _ = plan_steps(dict.fromkeys(filter(sizes.is_symbolic, lengths)))
        return [name for name in self.symbols if name not in {step[0] for step in steps}]

    def list_shapes(self, values: sizes.Values) -> dict[str, tuple[int, ...]]:
        """Return the shape of each of the function's inputs, given a value for each of `symbols`."""
        reader = self.read_symbols(values)
        shapes = {name: reader.read_shape(example_of(x)) for name, x in self.inputs.items()}
        if self.hidden_symbols:
            huge = self.find_huge_values(values)
            shapes[SIZES_INPUT] = tuple(1 if huge else values[x] for x in self.hidden_symbols)
        return shapes

    def find_huge_values(self, values: sizes.Values) -> dict[str, int]:
        """Return the hidden symbols' values if no tensor could have them as a shape. They must be fixed."""
        hidden = {name: values[name] for name in self.hidden_symbols}
        if sizes.is_symbolic(*hidden.values()):
            return {}
        count = math.prod(max(n, 1) for n in hidden.values())
        return hidden if count > limits.ELEMENTS.maximum else {}

    def check_ranges(self, ranges: Mapping[str, SizeRange]) -> None:
        """Refuse a range that is not within the one for which the graph was traced."""
        for name, wanted in ranges.items():
            low, high = self.ranges[name].low, self.ranges[name].high
            if wanted.low < low or (high is not None and (wanted.high or high) > high):
                limit = f"from {low} to {high}" if high else f"of at least {low}"
                raise Error(f"it was exported only for values of {name} {limit}")

    def solve_shapes(self, given: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """Return the values that the shapes of some inputs give their symbols, and refuse wrong ones."""
        declared, values = self.list_shapes(self.symbols), dict[str, int]()
        for name, shape in given.items():
            if name not in declared:
                raise Error(f"there is no input '{name}'; the inputs are {', '.join(declared)}")
            for size, length in zip(declared[name], shape):
                for own, symbol in sizes.find_symbols(size).items():
                    if (line := sizes.solve_for(size, symbol)) and not sizes.is_symbolic(line[1]):
                        values.setdefault(own, (length - line[1]) // line[0])
            wanted = tuple(sizes.substitute(n, values) for n in declared[name])
            if wanted != tuple(shape):
                raise Error(f"input '{name}' must have shape {wanted}, but has {tuple(shape)}")
        return values


def _name_negative_part(name: str) -> str:
    return f"minus_{name}"
