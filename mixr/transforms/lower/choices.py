"""Which of its schedules a kernel op gets: a pinned one, a tuned one, or the best by estimate."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from mixr import targets
from mixr.algebra.kernel_spec import KernelSpec
from mixr.dialects import host, kernel
from mixr.dialects.functions import PERF_CONFIG
from mixr.dialects.syntax import get_attr, location_of
from mixr.schedules.common.space import Candidate, Config, configs
from mixr.support.errors import Error, note


@dataclass(frozen=True)
class Identity:
    """`code` is the same for equal kernels, which may differ in their `buffers`.

    `key` names their tuning. It leaves out the guards of a product's terms, which change no schedule.
    """

    key: str
    code: str
    buffers: list[SSAValue]

    @staticmethod
    def of(op: kernel.KernelOp) -> "Identity":
        numbers: dict[SSAValue, int] = {}
        buffers: list[SSAValue] = []
        digest = hashlib.sha256()
        for inner in op.walk():
            for value in inner.parent.args if inner.parent and inner is not op else ():
                numbers.setdefault(value, len(numbers))
            for value in inner.operands:
                if value not in numbers:
                    numbers[value] = len(numbers)
                    buffers.append(value)
            properties = (
                x for x in inner.properties.items() if inner is not op or x[0] != "guards"
            )
            settings = sorted(f"{name}={value}" for name, value in properties)
            operands, types = [numbers[v] for v in inner.operands], map(str, inner.result_types)
            digest.update(repr((inner.name, settings, operands, *types)).encode())
            numbers |= {result: len(numbers) + i for i, result in enumerate(inner.results)}
        digest.update(repr([str(buffer.type) for buffer in buffers]).encode())
        digest.update(bytes(map(host.is_constant, buffers)).rstrip(b"\0"))
        for table in op.operands:  # A resize's schedule builds its taps and weights into the code.
            if isinstance(table.owner, host.ConstantOp):
                digest.update(table.owner.data.tobytes())
        key = digest.hexdigest()[:32]
        return Identity(key, f"{key} {op['guards']}", buffers)


def kind_of(op: kernel.KernelOp) -> str:
    return op.name.removeprefix("kernel.")


def candidates(spec: KernelSpec, target: targets.Target) -> Iterator[Candidate]:
    from mixr.schedules import cpu, gpu  # Most stages of a pipe never schedule.

    if isinstance(target, targets.Gpu):
        return gpu.candidates(spec, target)
    assert isinstance(target, targets.Cpu)
    return cpu.candidates(spec, target)


def _configs_on(op: Operation, target: targets.Target) -> list[Config]:
    try:
        found = configs(str(get_attr(op, PERF_CONFIG, "")))
        return [each for each in found if targets.named(each.target).name == target.name]
    except Error as fault:
        raise fault.at(location_of(op)) from None


def pins(function: FuncOp, target: targets.Target) -> dict[kernel.KernelOp, Config]:
    """A function's `perf_config` holds for each kernel of the kind it names, and wins over theirs."""
    ops = [op for op in function.body.ops if isinstance(op, kernel.KernelOp)]
    found: dict[kernel.KernelOp, Config] = {}
    if not ops and any(isinstance(op, host.LaunchOp) for op in function.body.ops):
        return found  # It is scheduled already, so its pins have been applied.
    for holder, among in *((op, [op]) for op in ops), (function, ops):
        for config in _configs_on(holder, target):
            if not (matching := [op for op in among if kind_of(op) == config.kind]):
                kinds = " and ".join(sorted(set(map(kind_of, among)))) or "no kernel"
                message = f"perf_config is for {config.kind}, but this compiles to {kinds}"
                raise Error(message, location_of(holder))
            found |= dict.fromkeys(matching, config)
    return found


def choose(
    op: kernel.KernelOp,
    spec: KernelSpec,
    target: targets.Target,
    pin: Config | None,
    key: str,
    winners: Mapping[str, str],
) -> Candidate:
    if pin:
        try:
            return pin.pick(candidates(spec, target))
        except Error as fault:
            raise fault.at(location_of(op)) from None
    try:
        for tuned in configs(winners.get(key, ""), strict=True):
            return tuned.pick(candidates(spec, target))
    except Error:
        note(f"a tuned schedule no longer exists ({winners[key]}); run mixr tune again")
    return next(candidates(spec, target))
