"""Choose a kernel op's schedule: the pinned one, the tuned one, or the best by estimate."""

from collections.abc import Iterator, Mapping

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from mixr import targets
from mixr.algebra.kernel_spec import KernelSpec
from mixr.dialects import host, kernel
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.syntax import get_attr, location_of
from mixr.schedules.common.space import Candidate, PerfConfig, parse_perf_configs
from mixr.support.errors import Error, note
from mixr.transforms.lower.identity import KernelIdentity


def list_candidates(spec: KernelSpec, target: targets.Target) -> Iterator[Candidate]:
    """Yield every schedule that a target has for a kernel, the best by estimate first."""
    from mixr.schedules import cpu, gpu  # Most stages of a pipe never schedule.

    if isinstance(target, targets.Gpu):
        return gpu.candidates(spec, target)
    assert isinstance(target, targets.Cpu)
    return cpu.candidates(spec, target)


def _list_nameable(spec: KernelSpec, target: targets.Target) -> Iterator[Candidate]:
    """Yield the schedules that a pin or a winner may name.

    Some exist only for one count of multiprocessors. Those for the chip's usual count run on any card.
    """
    yield from list_candidates(spec, target)
    if (usual := targets.GPUS.get(target.name, target)) != target:
        yield from list_candidates(spec, usual)


def _read_configs(op: Operation, target: targets.Target) -> list[PerfConfig]:
    """Return those entries of an op's `perf_config` that are for this target."""
    try:
        found = parse_perf_configs(str(get_attr(op, PERF_CONFIG, "")))
        return [each for each in found if targets.get_target(each.target).name == target.name]
    except Error as error:
        raise error.at(location_of(op)) from None


def find_pins(function: FuncOp, target: targets.Target) -> dict[kernel.KernelOp, PerfConfig]:
    """Return the schedule that a `perf_config` pins for each kernel that has one.

    A function's own `perf_config` holds for each kernel of the kind that it names, and wins over
    the kernels'.
    """
    ops = [op for op in function.body.ops if isinstance(op, kernel.KernelOp)]
    found: dict[kernel.KernelOp, PerfConfig] = {}
    if not ops and any(isinstance(op, host.LaunchOp) for op in function.body.ops):
        return found  # It is scheduled already, so its pins have been applied.
    for holder, among in *((op, [op]) for op in ops), (function, ops):
        for config in _read_configs(holder, target):
            if not (matching := [op for op in among if op.kind == config.kind]):
                kinds = " and ".join(sorted({op.kind for op in among})) or "no kernel"
                message = f"perf_config is for {config.kind}, but this compiles to {kinds}"
                raise Error(message, location_of(holder))
            found |= dict.fromkeys(matching, config)
    return found


def find_winner(identity: KernelIdentity, winners: Mapping[str, str]) -> str:
    """Return the `perf_config` that tuning found for a kernel, or an empty string."""
    return next((winners[key] for key in identity.keys if key in winners), "")


def choose(
    spec: KernelSpec, target: targets.Target, pin: PerfConfig | None, winner: str
) -> Candidate:
    """Return the schedule for a kernel. A pin that names no schedule is an error."""
    if pin:
        return pin.pick(_list_nameable(spec, target))
    try:
        for tuned in parse_perf_configs(winner, strict=True):
            return tuned.pick(_list_nameable(spec, target))
    except Error:
        note(f"a tuned schedule no longer exists ({winner}); run mixr tune again")
    return next(list_candidates(spec, target))
