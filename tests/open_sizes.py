"""Compile a graph once with symbolic sizes, and check it against the reference at several values."""

import mixr
from mixr.algebra.sizes import symbol
from mixr.compiler.api import choose_target
from mixr.compiler.lowering import compile_function
from mixr.dialects import dims, functions
from mixr.frontend import mlir
from mixr.frontend.graph_builder import GraphBuilder
from mixr.runtime.symbolic import bind_sizes

B, S, T, H, W = map(symbol, "BSTHW")
PAST = symbol("past", may_be_zero=True)


def write_graph(build, ranges=None, **attributes):
    """Return the text of the graph that `build` makes in a GraphBuilder. It returns the results."""
    results = build(g := GraphBuilder())
    module = g.module("open", results if isinstance(results, list) else [results], **attributes)
    if ranges:
        used = dims.find_symbols(function := functions.select(module))
        dims.write_ranges(function, {name: ranges[name] for name in used if name in ranges})
    return mlir.text_of(module)


def compile_open(build, target="cpu", simulate=True, ranges=None, **attributes):
    """Return the program for all sizes. What would make `mixr.compile` fall back raises here."""
    function = functions.select(mlir.parse(write_graph(build, ranges, **attributes)))
    return compile_function(function, choose_target(function, target), simulate)


def check_sizes(program, *values):
    """Check a program at each dict of values. No kernel is compiled for any of them."""
    for each in values:
        report = mixr.verify(bind_sizes(program, each))
        assert report.passed, f"at {each}: {report}"
