"""Bind a plan with symbolic sizes to the values of one call. The result is a plan like any other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from mixr.algebra import sizes
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorMapArgument, TensorSpec

ALIGNMENT = 256


def solve_symbols(
    arguments: Sequence[TensorSpec], shapes: Sequence[Sequence[int]]
) -> dict[str, int]:
    """Return the value of each symbol, given the shapes of a call's inputs."""
    values: dict[str, int] = {}
    for tensor, shape in zip(arguments, shapes):
        for size, n in zip(tensor.shape, shape):
            for name, symbol in sizes.find_symbols(size).items():
                factor, rest = sizes.divide_terms(size, symbol)
                if not sizes.is_symbolic(factor, rest) and factor:
                    values.setdefault(name, (n - rest) // factor)
    return values


def bind(plan: Plan, values: sizes.Values) -> Plan:
    @cache
    def evaluate(size: int) -> int:
        return sizes.substitute(size, values)

    def evaluate_all(each: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(evaluate, each))

    def check(requirements: Sequence[int]) -> None:
        for size in requirements:
            if evaluate(size) < 0:
                raise sizes.Unfit(f"the program needs {size} to be at least 0")

    placed: dict[int, int] = {}
    end = 0

    def bind_buffer(buffer: BufferSlice) -> BufferSlice:
        nonlocal end
        buffer = replace(buffer, count=evaluate(buffer.count))
        if buffer.space != "workspace":
            return buffer
        if buffer.number not in placed:
            placed[buffer.number] = end
            end += -(-buffer.end // ALIGNMENT) * ALIGNMENT
        return replace(buffer, number=0, offset=placed[buffer.number])

    def bind_argument(given: BufferSlice | TensorMapArgument) -> BufferSlice | TensorMapArgument:
        if isinstance(given, BufferSlice):
            return bind_buffer(given)
        shape, strides, box = map(evaluate_all, (given.shape, given.strides, given.box))
        return replace(
            given, shape=shape, strides=strides, box=box, buffer=bind_buffer(given.buffer)
        )

    def bind_launches(launches: Sequence[Launch]) -> tuple[Launch, ...]:
        bound: list[Launch] = []
        for x in launches:
            if min(evaluate_all(x.when), default=0) >= 0 and evaluate(x.blocks) > 0:
                check(x.requires)
                bound.append(
                    replace(
                        x,
                        blocks=evaluate(x.blocks),
                        scratch_bytes=evaluate(x.scratch_bytes),
                        arguments=tuple(map(bind_argument, x.arguments)),
                        sizes=evaluate_all(x.sizes),
                        operations=evaluate(x.operations),
                        bytes=evaluate(x.bytes),
                        when=(),
                        requires=(),
                    )
                )
        return tuple(bound)

    def bind_tensor(x: TensorSpec) -> TensorSpec:
        return TensorSpec(
            x.name, x.dtype, evaluate_all(x.shape), evaluate_all(x.strides), evaluate(x.size)
        )

    check(plan.requires)
    launches, allocations = bind_launches(plan.launches), tuple(map(bind_buffer, plan.allocations))
    return Plan(
        tuple(map(bind_tensor, plan.arguments)),
        tuple(map(bind_tensor, plan.results)),
        plan.constants,
        end,
        launches,
        bind_launches(plan.init_launches),
        allocations,
    )
