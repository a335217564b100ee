"""The passes by name, and the pipelines that the driver runs.

Each pipeline is idempotent and first does what earlier ones left undone, since real command
lines come in many orders.
"""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mixr.dialects import functions, host, kernel
from mixr.dialects.syntax import location_of
from mixr.frontend.mlir.parser import context
from mixr.support.errors import Error

PASSES = {
    "keep-reference": "graph.calls:KeepReference",
    "inline-calls": "graph.calls:InlineCalls",
    "simplify-views": "graph.simplify_views:SimplifyViews",
    "infer-shapes": "graph.simplify_views:InferShapes",
    "lower-precision": "graph.precision:LowerPrecision",
    "fuse": "fuse:Fuse",
    "schedule": "lower.schedule:Schedule",
    "expand-math": "lower.expand_math:ExpandMath",
    "plan-memory": "lower.schedule:PlanMemory",
}
"""Where each is. Loading them all would add a quarter to the start of a command that runs none."""


def named(name: str) -> type[ModulePass]:
    return pkgutil.resolve_name(f"mixr.transforms.{PASSES[name]}")


def canonical() -> list[ModulePass]:
    return [named(name)() for name in ("inline-calls", "simplify-views", "infer-shapes")]


def fused() -> list[ModulePass]:
    return [*canonical(), named("fuse")()]


def scheduled(target: str | None = None) -> list[ModulePass]:
    """Without a target, each function's own `arch` counts."""
    from mixr.transforms.lower.schedule import Schedule

    return [*fused(), Schedule(target), named("expand-math")(), named("plan-memory")()]


def run(
    passes: Sequence[ModulePass],
    module: ModuleOp,
    after_each: Callable[[ModulePass], object] = lambda _: None,
) -> None:
    with distrusting(module):
        for each in passes:
            each.apply(context(), module)
            after_each(each)


@contextmanager
def distrusting(module: ModuleOp) -> Iterator[None]:
    """Verifiers check all of a graph, but not all that a lowering assumes of IR that was edited."""
    inner = (op for function in functions.functions(module) for op in function.body.ops)
    lowered = next((op for op in inner if isinstance(op, kernel.KernelOp | host.LaunchOp)), None)
    place = location_of(lowered)
    try:
        yield
    except (Error, OSError, MemoryError, RecursionError):
        raise
    except Exception as fault:
        if lowered is None:
            raise
        cause = f"{type(fault).__name__}: {str(fault)[:200]}"
        raise Error(f"this lowered IR is not as mixr makes it ({cause})", place) from fault
