"""The passes by name, and the pipelines that the driver runs.

Each pipeline is idempotent and first does what earlier ones left undone, since real command
lines come in many orders.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mixr.dialects import functions, host, kernel
from mixr.dialects.syntax import place_of
from mixr.errors import Error
from mixr.frontend.parser import context
from mixr.transforms.calls import InlineCalls, KeepReference
from mixr.transforms.expand_math import ExpandMath
from mixr.transforms.fuse import Fuse
from mixr.transforms.precision import LowerPrecision
from mixr.transforms.schedule import PlanMemory, Schedule
from mixr.transforms.simplify_views import InferShapes, SimplifyViews

PASSES: dict[str, type[ModulePass]] = {
    p.name: p
    for p in (
        KeepReference,
        InlineCalls,
        SimplifyViews,
        InferShapes,
        LowerPrecision,
        Fuse,
        Schedule,
        ExpandMath,
        PlanMemory,
    )
}


def canonical() -> list[ModulePass]:
    return [InlineCalls(), SimplifyViews(), InferShapes()]


def fused() -> list[ModulePass]:
    return [*canonical(), Fuse()]


def scheduled(target: str | None = None) -> list[ModulePass]:
    """Without a target, each function's own `arch` counts."""
    return [*fused(), Schedule(target), ExpandMath(), PlanMemory()]


def run(
    passes: Sequence[ModulePass],
    module: ModuleOp,
    after_each: Callable[[ModulePass], None] = lambda _: None,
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
    place = place_of(lowered)
    try:
        yield
    except (Error, OSError, MemoryError, RecursionError):
        raise
    except Exception as fault:
        if lowered is None:
            raise
        cause = f"{type(fault).__name__}: {str(fault)[:200]}"
        raise Error(f"this lowered IR is not as mixr makes it ({cause})", place) from fault
