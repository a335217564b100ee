"""Compile the steps of a model that keeps its states: a static one for single tokens, and one for prompts."""

from collections.abc import Mapping

from xdsl.dialects.func import FuncOp

from mixr.algebra import sizes
from mixr.algebra.sizes import NeedsStatic, Unfit
from mixr.compiler.sources import GraphSource, Source
from mixr.compiler.specialization import SpecializingProgram, source_of
from mixr.dialects import dims, functions
from mixr.runtime.arrays import Array
from mixr.runtime.input_shapes import InputShapes
from mixr.runtime.plan_reader import read_signature
from mixr.runtime.program import (
    Program,
    StaticProgram,
    executable_of,
    resources_of,
    simulated_kernels_of,
)
from mixr.runtime.session import Steps
from mixr.runtime.symbolic import Compiled, bind_sizes
from mixr.support import forks, garbage
from mixr.support.errors import Error, note, report_resource_errors
from mixr.support.lru import LruCache
from mixr.transforms.graph.calls import isolate_function
from mixr.transforms.state import find_pairs, keep_state, plan_state

MAX_PROGRAMS, MAX_BINDINGS = 16, 128


class CompiledSteps(Steps):
    """Each step has numbers for the symbols of the states, such as the batch, and for those that are 1."""

    @report_resource_errors()
    def __init__(self, program: Program, capacity: int | None, pairs: Mapping[str, str] | None):
        self._source = source = _find_source(program)
        self.pairs = find_pairs(source.input_names, source.output_names, pairs)
        if source.inputs is None:
            raise Error("the rank of an input is unknown; give shapes=")
        self._totals = source.fix_total_lengths(capacity)
        self._function, self._weights = self._read_graph(source.inputs, {})
        self._plan = plan = plan_state(self._function, self.pairs, capacity)

        tensors = read_signature(self._function, count := len(source.input_names))
        self.arguments, self.results = tensors[:count], tensors[count:]
        self.capacity, self.growth, self.growing = plan.capacity, plan.growth, plan.growing
        self.ends, self.constants = plan.ends, dict.fromkeys(plan.filled, plan.capacity)
        self.ranges = dims.read_ranges(self._function)
        self.requires = [
            size
            for size in dims.read_requirements(self._function)
            if not sizes.find_symbols(size).keys().isdisjoint(plan.growing)
        ]
        self.target, self.resources = source.target, source.resources
        self.is_on_host = source.is_on_host
        self._open = [x for x in self.ranges if x not in plan.growing and x not in plan.filled]
        self._of_states = sizes.find_symbols(*(n for i in self.pairs for n in tensors[i].shape))
        self._programs = LruCache[Compiled](MAX_PROGRAMS)
        self._bound, self._lock = LruCache[StaticProgram](MAX_BINDINGS), forks.ForkSafeLock()
        keep_state(self._function, plan, {})  # A model that cannot be rewritten is refused now.
        self._check_capacity(capacity)

    def _check_capacity(self, capacity: int | None) -> None:
        lengths = {n for i in self.pairs for n in self.arguments[i].shape}
        if capacity and not (self.growth or self.constants or capacity in lengths):
            state = self.arguments[next(iter(self.pairs))]
            raise Error(
                f"the model fixes the shapes of its states, such as {state.shape} for"
                f" '{state.name}', so their capacity cannot be {capacity}"
            )

    def _read_graph(self, inputs: InputShapes, fixed: sizes.Values) -> tuple[FuncOp, list[Array]]:
        try:
            found = self._source.read_graph(inputs, fixed, self._totals)
        except NeedsStatic as need:
            listed = ", ".join(sorted(need.symbols))
            raise Error(f"{need.message}; a session needs {listed} open", need.location) from None
        if found is None:
            listed = ", ".join(sorted(self._source.shape_inputs - self._totals.keys()))
            raise Error(
                f"the values of {listed} decide shapes, so this model cannot keep its state"
            )
        function = isolate_function(functions.find_compiled_function(found[0]))[1]
        if not functions.is_graph(function):
            raise Error("this program was compiled from lowered IR, so it has no graph to rewrite")
        dims.derive_requirements(function)
        return function, found[1]

    def find(self, values: sizes.Values) -> StaticProgram:
        own = {name: values[name] for name in self._open}
        if (step := self._bound.get(key := tuple(own.values()))) is None:
            with self._lock:
                self._bound.put(key, step := self._bind(own))
        return step

    def _bind(self, values: Mapping[str, int]) -> StaticProgram:
        fixed = {name: n for name, n in values.items() if n == 1 or name in self._of_states}
        try:
            return bind_sizes(self._compile(fixed), values)
        except (Unfit, NeedsStatic) as error:
            if len(fixed) == len(values):
                raise Error(error.message, error.location) from None
            note(f"{error.message}; this call of the session compiles for its own shapes")
        return self._bind_static(values)

    def _bind_static(self, values: Mapping[str, int]) -> StaticProgram:
        try:
            return bind_sizes(self._compile(values), {})
        except (Unfit, NeedsStatic) as error:
            raise Error(error.message, error.location) from None

    @report_resource_errors()
    def _compile(self, fixed: Mapping[str, int]) -> Compiled:
        if (program := self._programs.get(key := tuple(fixed.items()))) is None:
            with garbage.collect_rarely(and_afterwards=True):
                program = self._source.compile_graph(*self._rewrite(fixed))
            self._programs.put(key, program)
        return program

    def _rewrite(self, fixed: sizes.Values) -> tuple[FuncOp, list[Array]]:
        """The graph for all sizes may assume more than one token. The model is then imported again."""
        try:
            return keep_state(self._function, self._plan, fixed), self._weights
        except Unfit:
            names, shapes = zip(*((x.name, x.shape) for x in self.arguments))
            function, weights = self._read_graph(InputShapes(names, shapes), fixed)
            return keep_state(function, self._plan, fixed), weights


def _find_source(program: Program) -> Source:
    if isinstance(program, SpecializingProgram):
        return source_of(program)
    if not isinstance(program, StaticProgram):
        raise Error("a model with a branch, a loop or a size from data cannot keep its state")
    made, simulate = executable_of(program), simulated_kernels_of(program) is not None
    settings = {}, made.target, simulate, resources_of(program), made.weights
    return GraphSource(lambda: made.graph, made.plan.arguments, made.plan.results, *settings)
