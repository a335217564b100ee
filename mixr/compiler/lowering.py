"""From one function to a program, by way of the cache."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.backends.codegen import compile_kernels, defer_kernels
from mixr.compiler import cache
from mixr.dialects import functions, products
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.runtime.plan import read_plan
from mixr.runtime.program import Program, device_of
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import add_reference, isolated
from mixr.transforms.graph.precision import lower_precision, mark_unfit


def compile_function(
    function: FuncOp,
    target: targets.Target,
    simulate: bool,
    weights: Sequence[Array] = (),
    precision: str | None = None,
    perf_config: str | None = None,
) -> Program:
    """Finish whatever lowering is left. The module that holds the function stays as it is."""
    source = functions.compiled_form(function)
    functions.argument_types(source)
    module, function = isolated(source)
    reference = _differing_reference(source, function) if functions.is_graph(function) else None
    if perf_config:
        function.attributes[functions.PERF_CONFIG] = StringAttr(perf_config)
    if precision is not None:
        if reference:
            mark_unfit(function, weights, precision)
            products.copy_marks(function, reference)
            lower_precision(reference, weights, precision)
        weights = lower_precision(function, weights, precision)
    simulate = simulate and target.name != "cpu"
    text = _graph_text(function, reference) if functions.is_graph(function) else ""
    # The simulator runs the loop nests, which the cache does not keep.
    entry = cache.entry_for(text, len(weights), target) if text and not simulate else None
    if entry and (found := cache.fetch(entry, weights)):
        return ready(found)

    with pipelines.distrusting(module):
        pipelines.run(pipelines.scheduled(target.name), module)
        plan, nests = read_plan(function, weights)
        kernels = (defer_kernels if simulate else compile_kernels)(nests, target)
        made = Executable(target, plan, kernels, text, len(weights))
    if entry:
        cache.keep(entry, made)
    return Program(made, nests) if simulate else ready(made)


def _differing_reference(source: FuncOp, inlined: FuncOp) -> FuncOp | None:
    """Return a copy of the source's reference, if passes have made the source differ from it."""
    name = functions.reference_name(source)
    if name not in functions.symbols_by_name(functions.top_module(source)):
        return None
    reference = isolated(functions.reference_form(source))[1]
    reference.sym_name, reference.attributes = inlined.sym_name, dict(inlined.attributes)
    return reference if str(reference) != str(inlined) else None


def _graph_text(function: FuncOp, reference: FuncOp | None) -> str:
    """Print a function that is alone in its module, and any reference beside it."""
    if reference:
        ModuleOp([function := function.clone()])
        add_reference(function, reference.clone(), functions.Names(function))
    return mlir.text_of(functions.top_module(function))


def ready(executable: Executable) -> Program:
    """For the host, weights are packed now, and not in the first call."""
    program = Program(executable)
    if executable.target.name == "cpu" and executable.plan.init_launches:
        device_of(program)
    return program
