"""Lower one function to a program, or find that program in the cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from mixr import plugins, targets
from mixr.algebra import sizes
from mixr.backends.codegen import KernelQueue, defer_kernels
from mixr.compiler import cache
from mixr.dialects import functions, products
from mixr.dialects.control import has_control_flow
from mixr.dialects.multiprocessors import record_multiprocessors
from mixr.dialects.nests import is_nest
from mixr.dialects.references import seal_references
from mixr.dialects.syntax import location_of
from mixr.frontend import mlir
from mixr.runtime.arrays import Array
from mixr.runtime.executable import Executable
from mixr.runtime.gpu.modules import load_early
from mixr.runtime.plan_reader import read_plan
from mixr.runtime.resources import Resources
from mixr.runtime.symbolic import Compiled, make_program
from mixr.support import garbage
from mixr.support.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.graph.calls import add_reference, isolate_function
from mixr.transforms.graph.precision import Precision, lower_precision, mark_unfit
from mixr.transforms.graph.specialize import specialize_module
from mixr.transforms.harness import set_arch


def apply_user_passes(
    function: FuncOp,
    passes: Sequence[ModulePass],
    target: targets.Target,
    perf_config: str | None = None,
) -> FuncOp:
    """Return a copy of a function as the passes leave it, beside its sealed reference."""
    if not passes:
        return function
    source = functions.find_compiled_function(function)
    module, copy, has_reference = _copy_with_reference(source)
    set_arch(copy, target.name)  # The passes may include `schedule`, which reads all of these.
    record_multiprocessors(copy, target)
    if perf_config:
        copy.attributes[functions.PERF_CONFIG] = StringAttr(perf_config)
    pipelines.run(passes, module)
    name = functions.name_of(source)
    result = functions.select(module, name if name in functions.symbols_by_name(module) else None)
    if functions.tensor_signature(result) != functions.tensor_signature(source):
        raise Error(f"the passes changed the signature of @{name}", location_of(source))
    if has_reference and functions.find_reference(result) is result:
        raise Error(f"the passes parted @{name} from its reference", location_of(source))
    return functions.find_compiled_function(result)


def _copy_with_reference(source: FuncOp) -> tuple[ModuleOp, FuncOp, bool]:
    """Copy a function into a new module. Also return whether its sealed reference is beside it."""
    module, copy = isolate_function(source)
    reference = isolate_function(functions.find_reference(source))[1]
    if has_reference := functions.is_graph(reference):
        add_reference(copy, reference.clone(), functions.SymbolNamer(module))
        seal_references(module)
    return module, copy, has_reference


def fix_symbols(function: FuncOp, values: sizes.Values) -> FuncOp:
    """Return a copy of a graph, beside its reference, with numbers in place of some symbols."""
    if not values:
        return function
    source = functions.find_compiled_function(function)
    is_own_reference = functions.find_reference(source) is source
    module = (isolate_function if is_own_reference else _copy_with_reference)(source)[0]
    specialize_module(module, values)
    return functions.select(module, functions.name_of(source))


def compile_function(
    function: FuncOp,
    target: targets.Target,
    simulate: bool,
    weights: Sequence[Array] = (),
    precision: Precision | None = None,
    perf_config: str | None = None,
    resources: Resources | None = None,
) -> Compiled:
    """Finish whatever lowering is left. The module that holds the function stays as it is.

    Programs that are given the same `resources` share their equal weights, and their workspace.
    """
    source = functions.find_compiled_function(function)
    functions.argument_types(source)
    if is_nest(source):
        from mixr.compiler.nests import compile_nest  # Few programs need it.

        if precision or perf_config:
            message = "plain loops run as they are written, with no precision and no perf_config"
            raise Error(message, location_of(source))
        return compile_nest(source, target, weights)
    module, function = isolate_function(source)
    if has_control_flow(function):
        message = (
            "only `mixr` and its Python API run control ops, and only in the outermost function"
        )
        raise Error(message, location_of(source))
    is_graph = functions.is_graph(function)
    reference = _find_differing_reference(source, function) if is_graph else None
    if perf_config:
        function.attributes[functions.PERF_CONFIG] = StringAttr(perf_config)
    if precision is not None:
        if reference:
            mark_unfit(function, weights, precision)
            products.copy_marks(function, reference)
            lower_precision(reference, weights, precision)
        weights = lower_precision(function, weights, precision)
    simulate = simulate and target.name != "cpu"
    text = _print_graph(function, reference) if is_graph else ""
    # The simulator runs the loop nests, which the cache does not keep.
    entry = None
    if text and not simulate:
        entry = cache.find_entry(text + _expand_plugin_ops(module), len(weights), target)
    if entry and (found := cache.fetch(entry, weights)):
        return make_program(found, None, resources)

    record_multiprocessors(function, target)
    with (
        garbage.collect_rarely(),
        load_early(target, None if simulate else resources) as load,
        KernelQueue(target, load) as queue,
    ):
        with nullcontext() if simulate else _compile_while_scheduling(queue):
            pipelines.run(pipelines.build_lowering_passes(target.name), module)
        plan, nests = read_plan(function, weights)
        kernels = defer_kernels(nests, target) if simulate else queue.finish(nests)
    made = Executable(target, plan, kernels, text, len(weights))
    if entry:
        cache.store(entry, made)
    return make_program(made, nests if simulate else None, resources)


@contextmanager
def _compile_while_scheduling(queue: KernelQueue) -> Iterator[None]:
    """Of the later passes, only `expand-math` changes a loop nest. So LLVM can start on each at once."""
    from mixr.transforms.lower.expand_math import expand_math
    from mixr.transforms.lower.schedule import NEST_WATCHER

    def start(nest: FuncOp) -> None:
        expand_math(nest)
        queue.start(nest)

    token = NEST_WATCHER.set(start)
    try:
        yield
    finally:
        NEST_WATCHER.reset(token)


def _expand_plugin_ops(module: ModuleOp) -> str:
    """Return the graph with its plug-ins' ops lowered, or nothing if it has none.

    This joins the cache key, since a lowering may depend on more than its plug-in's source.
    """
    if not any(plugins.is_foreign(type(x)) for x in module.walk()):
        return ""
    pipelines.run(pipelines.build_graph_passes(), lowered := module.clone())
    return mlir.text_of(lowered)


def _find_differing_reference(source: FuncOp, inlined: FuncOp) -> FuncOp | None:
    """Return a copy of the source's reference, if passes have made the source differ from it."""
    name = functions.reference_name(source)
    if name not in functions.symbols_by_name(functions.top_module(source)):
        return None
    reference = isolate_function(functions.find_reference(source))[1]
    reference.sym_name, reference.attributes = inlined.sym_name, dict(inlined.attributes)
    return reference if mlir.text_of(reference) != mlir.text_of(inlined) else None


def _print_graph(function: FuncOp, reference: FuncOp | None) -> str:
    """Print a function that is alone in its module, and any reference beside it."""
    if reference:
        ModuleOp([function := function.clone()])
        add_reference(function, reference.clone(), functions.SymbolNamer(function))
    return mlir.text_of(functions.top_module(function))
