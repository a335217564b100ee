"""Run a model on calibration inputs, to find the scales of its activations and what each layer costs.

Both come from probes: copies of its graph, compiled for this machine's CPU, which return more than
the model does or can switch single layers to narrow operands.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.builtin import FunctionType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from mixr import targets
from mixr.algebra import sizes
from mixr.compiler.lowering import compile_function
from mixr.compiler.sources import GraphSource
from mixr.compiler.specialization import SpecializingProgram
from mixr.dialects import dims, functions, signature
from mixr.dialects.migraphx import ContractionOp, Shaped, shaped
from mixr.dialects.syntax import get_attr
from mixr.dtypes import DTYPES, DType, f32
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.runtime.input_shapes import InputShapes
from mixr.runtime.plan_reader import read_signature
from mixr.runtime.program import Program, executable_of, specialize
from mixr.runtime.resources import Resources
from mixr.runtime.staged.program import find_stages, list_stages, trace_stages
from mixr.support.errors import Error
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.quantize.layers import Key
from mixr.transforms.quantize.ranges import Histogram
from mixr.transforms.quantize.recipe import QuantizationRecipe
from mixr.transforms.quantize.rewriter import QdqRewriter, Scale
from mixr.transforms.quantize.sites import Site, SiteKey

PROBE_ELEMENTS = 1 << 29
"""One probe returns about this many elements at most. A larger model takes several."""
RANKING_WORK = 1 << 35
"""The layers are ranked on the first inputs, until a pass over those has so many multiplications."""


@dataclass
class Sample:
    """This is a graph without control flow, and the inputs that it was run on."""

    executable: Executable
    calls: list[Sequence[Array]] = field(default_factory=list)

    def copy_graph(self) -> tuple[FuncOp, list[Array]]:
        function = functions.find_compiled_function(self.executable.graph)
        return isolate_function(function)[1], self.executable.weights


def collect_samples(program: Program, calls: Sequence[Sequence[Array]]) -> list[Sample]:
    """Return the graph that serves the calls, or each stage's if the model has control flow."""
    samples: dict[tuple[str, int], Sample] = {}

    def add(compiled: Program, inputs: Sequence[Array], stage: int) -> None:
        executable = executable_of(specialize(compiled, inputs))
        if not executable.graph_text:
            raise Error("this function is lowered already, so its precision is fixed")
        samples.setdefault((executable.graph_text, stage), Sample(executable)).calls.append(inputs)

    for inputs in calls:
        if staged := find_stages(specialize(program, inputs)):
            for number, runs in trace_stages(program, inputs).items():
                add(list_stages(staged)[number].program, runs.inputs, number)
        else:
            add(program, inputs, 0)
    return list(samples.values())


def measure_scales(
    recipe: QuantizationRecipe, samples: Sequence[Sample]
) -> tuple[dict[SiteKey, Scale], dict[SiteKey, Scale]]:
    """Return a symmetric scale for each activation, and a finer one for those that can use a zero point."""
    histograms, symmetric = defaultdict[SiteKey, Histogram](Histogram), set[SiteKey]()
    for sample in samples:
        for site, array in _run_sites(recipe, sample):
            if site.is_padded or any(role == "weights" for _, role in site.keys):
                symmetric.update(site.keys)
            for key in site.keys:
                histograms[key].add(array)
    dtype, scales, shifted = recipe.narrow_type, dict[SiteKey, Scale](), dict[SiteKey, Scale]()
    for key, histogram in histograms.items():
        if step := histogram.choose_step(dtype):
            scales[key] = Scale(dtype, step)
            may_shift = not (dtype.is_float or histogram.has_negatives or key in symmetric)
            if may_shift and (step := histogram.choose_step(DTYPES["ui8"])):
                shifted[key] = Scale(dtype, step, dtype.limits[0])
    return scales, shifted


def _run_sites(recipe: QuantizationRecipe, sample: Sample) -> Iterator[tuple[Site, Array]]:
    """Yield the value of each site in each call."""
    done = 0
    while True:
        function, weights = sample.copy_graph()
        rewriter, layers, _ = recipe.find_layers(function, weights)
        sites = list(rewriter.chains.find_sites(layers).values())[done:]
        if not sites:
            return
        counts = np.cumsum([_count_most(shaped(x.value), function, sample) for x in sites])
        sites = sites[: max(1, int(np.searchsorted(counts, PROBE_ELEMENTS)))]
        probe = _compile_probe(rewriter, [site.value for site in sites])
        for inputs in sample.calls:
            yield from zip(sites, probe(*inputs))
        done += len(sites)


def _count_most(type: Shaped, function: FuncOp, sample: Sample) -> int:
    return max(_estimate(type.count, function, inputs) for inputs in sample.calls)


def _estimate(size: int, function: FuncOp, inputs: Sequence[Array]) -> int:
    """Return a size's value in one call."""
    if not sizes.is_symbolic(size):
        return size
    declared = [type.shape for type in functions.argument_types(function)[: len(inputs)]]
    values = InputShapes(signature.input_names(function), declared).solve([x.shape for x in inputs])
    return sizes.estimate(size, lambda name: values.get(name, 1))


def measure_costs(recipe: QuantizationRecipe, samples: Sequence[Sample]) -> dict[Key, float]:
    """Return the error that each layer causes in its graph's results, if it alone is narrow."""
    costs: dict[Key, float] = {}
    for sample in samples:
        function, weights = sample.copy_graph()
        rewriter, layers, _ = recipe.find_layers(function, weights)
        widths = {x: recipe.choose(x).width for x in layers}
        if not (layers := [x for x in layers if widths[x] in recipe.narrow_widths]):
            continue
        work = sum(x.op.type.count * x.op.num_terms for x in layers)
        totals = np.cumsum([_estimate(work, function, inputs) for inputs in sample.calls])
        calls = sample.calls[: 1 + int(np.searchsorted(totals, RANKING_WORK))]

        sites = rewriter.chains.find_sites(layers if recipe.narrows_inputs else []).values()
        rewriter.scales = {x.value: recipe.scales[x.keys[0]] for x in sites if _is_operand(x.keys)}
        switches = function.body.block.insert_arg(Shaped.of([len(layers)], "ui8"), len(calls[0]))
        for i, layer in enumerate(layers):
            _add_switch(
                rewriter,
                layer.op,
                recipe.build_operands(rewriter, layer, widths[layer]),
                switches,
                i,
            )
        results = list(function.body.block.ops)[-1].operands
        probe = _compile_probe(rewriter, list(results))
        settings = np.eye(len(layers) + 1, len(layers), -1, np.uint8)
        exact = [probe(*inputs, settings[0]) for inputs in calls]
        for layer, setting in zip(layers, settings[1:]):
            error = measure_error((probe(*inputs, setting) for inputs in calls), exact)
            costs[layer.key] = max(error, costs.get(layer.key, 0))
    return costs


def _is_operand(keys: Sequence[SiteKey]) -> bool:
    return keys[0][1] in ("input", "weights")


def _add_switch(
    rewriter: QdqRewriter,
    op: ContractionOp,
    narrow: Sequence[SSAValue],
    switches: SSAValue,
    number: int,
) -> None:
    """Let a product take its narrow operands only while one element of `switches` is set."""
    switch = rewriter.build("slice", op, switches, axes=[0], starts=[number], ends=[number + 1])

    def select(rounded: SSAValue, wide: SSAValue) -> SSAValue:
        if rounded is wide:
            return wide
        type = shaped(wide)
        condition = rewriter.broadcast(switch, type.shape, op)
        rounded = rewriter.convert(rounded, type.dtype, op)
        return rewriter.build("where", op, condition, rounded, wide, dtype=type.dtype)

    op.operands = list(map(select, narrow, op.operands))


def _compile_probe(rewriter: QdqRewriter, values: Sequence[SSAValue]) -> Program:
    """Let a function return some values instead of its results, and compile it for the host."""
    function, block = rewriter.function, rewriter.function.body.block
    assert (last := block.last_op)
    results = [rewriter.pack(rewriter.convert(x, _widen(x), last), last) for x in values]
    Rewriter.replace_op(last, ReturnOp(*results))
    count = len(block.args) - len(rewriter.held)
    own = len(signature.input_names(function))
    booleans = [i for i in get_attr(function, signature.BOOLEANS, ()) if i < own]
    names = [f"input{i}" for i in range(count)], [f"output{i}" for i in range(len(results))]
    signature.describe(function, *names, booleans)
    function.res_attrs = function.arg_attrs = None
    function.function_type = FunctionType.from_lists(block.arg_types, [x.type for x in results])
    weights, resources = signature.drop_unused_weights(function, rewriter.held), Resources()
    if not (ranges := dims.read_ranges(function)):
        return compile_function(function, targets.host(), False, weights, resources=resources)
    tensors = read_signature(function, count)
    settings = ranges, targets.host(), False, resources, weights
    return SpecializingProgram(
        GraphSource(lambda: function, tensors[:count], tensors[count:], *settings)
    )


def _widen(value: SSAValue) -> DType:
    return f32 if (dtype := shaped(value).dtype).is_narrow_float else dtype


def measure_error(calls: Iterable[Sequence[Array]], exact: Sequence[Sequence[Array]]) -> float:
    """Return the greatest relative RMS error of any float result, over all calls.

    Without such results, it is the greatest share of a result's elements that change.
    """
    sums = defaultdict[int, Array](lambda: np.zeros(2))
    for results, wanted in zip(calls, exact):
        floats = [i for i, x in enumerate(wanted) if x.dtype.kind in "fV"]
        for i in floats or range(len(wanted)):
            if results[i].shape != wanted[i].shape:
                return math.inf
            differs = results[i] != wanted[i]
            if not floats:
                sums[i] += differs.sum() ** 2 / max(1, differs.size), differs.size
                continue
            ours, theirs = (x[i].astype(np.float64) for x in (results, wanted))
            counts = np.isfinite(theirs)
            gaps, theirs = ours[counts] - theirs[counts], theirs[counts]
            sums[i] += gaps @ gaps, theirs @ theirs
    errors = [math.sqrt(gap / (size or 1)) for gap, size in sums.values()]
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0.0)
