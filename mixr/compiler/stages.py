"""Compile a function with control flow: outline its stages, compile each, and read its driver."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from mixr import targets
from mixr.compiler.lowering import apply_user_passes, compile_function
from mixr.compiler.sources import GraphSource
from mixr.compiler.specialization import SpecializingProgram
from mixr.dialects import control, dims, functions
from mixr.dialects.migraphx import shaped
from mixr.dialects.syntax import location_of
from mixr.runtime.arrays import Array
from mixr.runtime.plan import TensorSpec
from mixr.runtime.plan_reader import describe_tensor, read_signature
from mixr.runtime.program import Program
from mixr.runtime.resources import Resources
from mixr.runtime.staged.checks import Signature, check_driver
from mixr.runtime.staged.driver import (
    Body,
    Branch,
    Call,
    Driver,
    Loop,
    ReadSizes,
    Requirement,
    Step,
)
from mixr.runtime.staged.program import Stage, StagedProgram
from mixr.runtime.symbolic import Compiled, make_program, template_of
from mixr.support import garbage
from mixr.support.errors import Error
from mixr.transforms import pipelines
from mixr.transforms.graph.empty_sums import pad_empty_reductions
from mixr.transforms.graph.precision import Precision
from mixr.transforms.graph.small_products import spell_small_products
from mixr.transforms.graph.stages import OutlineStages


def compile_graph(
    function: FuncOp,
    target: targets.Target,
    simulate: bool,
    weights: Sequence[Array] = (),
    precision: Precision | None = None,
    passes: Sequence[ModulePass] = (),
    resources: Resources | None = None,
) -> Compiled:
    """Apply a user's passes to a function and compile it, in stages if it has control flow."""
    if control.has_control_flow(graph := functions.find_compiled_function(function)):
        return compile_stages(graph, target, simulate, weights, precision, passes, resources)
    passed = apply_user_passes(function, passes, target)
    return compile_function(passed, target, simulate, weights, precision, None, resources)


@garbage.collect_rarely(and_afterwards=True)
def compile_stages(
    function: FuncOp,
    target: targets.Target,
    simulate: bool,
    weights: Sequence[Array] = (),
    precision: Precision | None = None,
    passes: Sequence[ModulePass] = (),
    resources: Resources | None = None,
) -> StagedProgram:
    """Compile each stage as a function of its own, with the precision and the passes."""
    resources, module = resources or Resources(), functions.top_module(function).clone()
    pipelines.run([OutlineStages()], module)
    reader = _DriverReader(functions.find(module, functions.name_of(function)), weights)
    driver, simulate = reader.read(), simulate and target.name != "cpu"
    signatures = [_read_signature(*call) for call in reader.calls]
    try:
        check_driver(driver, signatures)
    except Error as error:
        raise error.at(location_of(function)) from None

    for stage in reader.repeated if isinstance(target, targets.Gpu) and not precision else ():
        spell_small_products(stage)
    for stage in filter(functions.is_graph, dict.fromkeys(stage for stage, _ in reader.calls)):
        pad_empty_reductions(stage, driver.ranges)

    compiled: dict[FuncOp, Program] = {}
    stages: list[Stage] = []
    for (stage, own), (arguments, results) in zip(reader.calls, signatures):
        # A precision changes the weights, so that only the same weights could share a compile.
        code = None if precision else _lend_code(compiled.get(stage), own, resources)
        if functions.is_graph(stage) and (ranges := dims.read_ranges(stage)):
            settings = ranges, target, simulate, resources, own, precision, passes
            source = GraphSource(_hold(stage), arguments, results, *settings)
            program = SpecializingProgram(source, code, compiles_now=True)
        else:
            program = code or compile_graph(
                stage, target, simulate, own, precision, passes, resources
            )
        compiled.setdefault(stage, program)
        stages.append(Stage(functions.name_of(stage), program, arguments))
    return StagedProgram(driver, stages, target, simulate, resources)


def _hold(function: FuncOp) -> Callable[[], FuncOp]:
    return lambda: function


def _read_signature(stage: FuncOp, weights: Sequence[Array]) -> Signature:
    tensors = read_signature(stage, count := len(stage.args) - len(weights))
    return tensors[:count], tensors[count:]


def _lend_code(
    first: Program | None, weights: Sequence[Array], resources: Resources
) -> Compiled | None:
    """Return a program with the kernels of an equal stage, and with other weights."""
    general = first._general if isinstance(first, SpecializingProgram) else first
    if general is None:
        return None
    executable = template_of(general)
    constants = (*weights, *executable.plan.constants[len(weights) :])
    lent = replace(executable, plan=replace(executable.plan, constants=constants))
    return make_program(lent, general._current._nests, resources)


class _DriverReader:
    """This numbers a driver's tensors, and lists the function and the weights of each call."""

    def __init__(self, function: FuncOp, weights: Sequence[Array]):
        self.function, self.count = function, len(function.args) - len(weights)
        self.weights = dict[SSAValue, Array](zip(function.args[self.count :], weights))
        self.numbers: dict[SSAValue, int] = {}
        self.tensors: list[TensorSpec] = []
        self.calls: list[tuple[FuncOp, list[Array]]] = []
        self.repeated: set[FuncOp] = set()
        """A loop calls these stages."""
        self.functions = {
            functions.name_of(x): x for x in functions.functions(functions.top_module(function))
        }

    def read(self) -> Driver:
        function, declared = self.function, read_signature(self.function, self.count)
        body = self._read_body(function.body.block)
        return Driver(
            functions.name_of(function),
            tuple(self.tensors),
            body,
            tuple(declared[: self.count]),
            tuple(declared[self.count :]),
            dims.read_ranges(function),
            dims.read_requirements(function),
        )

    def _number(self, values: Sequence[SSAValue]) -> tuple[int, ...]:
        kept = [value for value in values if value not in self.weights]
        for value in kept:
            if value not in self.numbers:
                self.numbers[value] = len(self.tensors)
                self.tensors.append(describe_tensor("", shaped(value)))
        return tuple(map(self.numbers.__getitem__, kept))

    def _read_body(self, block: Block) -> Body:
        arguments, (*ops, last) = self._number(block.args), block.ops
        own = (op for op in ops if isinstance(op, control.RequireOp))
        requires = (Requirement(size, location_of(op) or "") for op in own for size in op.sizes)
        steps = (op for op in ops if not isinstance(op, control.RequireOp | control.SizeArgumentOp))
        read = tuple(map(self._read_step, steps))
        return Body(arguments, read, self._number(last.operands), tuple(requires))

    def _read_step(self, op: Operation) -> Step:
        operands, results = self._number(op.operands), self._number(op.results)
        bodies, location = [self._read_body(x.block) for x in op.regions], location_of(op) or ""
        match op:
            case CallOp():
                self.calls.append(self._read_call(op))
                if isinstance(op.parent_op(), control.LoopOp):
                    self.repeated.add(self.calls[-1][0])
                return Call(len(self.calls) - 1, operands, results)
            case control.ReadSizesOp():
                return ReadSizes(operands, op.sizes, location)
            case control.IfOp():
                return Branch(operands, results, bodies[0], bodies[1], location)
            case control.LoopOp():
                limit = () if op.trip_count is None else (op.trip_count,)
                settings = op.states, limit, op.conditional, op.reverse, location
                return Loop(operands, results, bodies[0], *settings)
            case _:
                raise Error(f"{op.name} cannot stand beside control ops", location_of(op))

    def _read_call(self, call: CallOp) -> tuple[FuncOp, list[Array]]:
        stage = self.functions.get(call.callee.string_value()) or functions.callee(call)
        if control.has_control_flow(stage):
            message = "a function with control ops cannot call another that has them"
            raise Error(message, location_of(call))
        return stage, [self.weights[value] for value in call.operands if value in self.weights]
