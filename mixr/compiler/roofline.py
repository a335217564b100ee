"""The least time that a launch could take: the longer of its arithmetic and its memory traffic."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from mixr import targets
from mixr.backends.codegen import compile_kernels
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import f32, i64
from mixr.runtime.cpu.device import CpuDevice
from mixr.runtime.gpu import find_card
from mixr.runtime.plan import BufferSlice, Launch, Plan
from mixr.schedules.builder import Builder, IterArg, RegisterAxis
from mixr.schedules.common.access import Memory
from mixr.schedules.common.evaluate import Scheduled
from mixr.transforms.lower.schedule import loop_nest

COPIED_ELEMENTS = 1 << 25
MULTIPLY_ADDS = 1 << 20


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    operations_per_second: dict[str, float]
    """By the type that is multiplied. Any other type has the rate of f32."""

    def rate_for(self, launch: Launch) -> float:
        return self.operations_per_second.get(launch.unit, self.operations_per_second["f32"])

    def floor(self, launch: Launch) -> tuple[float, str]:
        """Seconds, and what sets them."""
        moving, computing = launch.bytes / self.bytes_per_second, launch.operations
        return max((moving, "memory"), (computing / self.rate_for(launch), "arithmetic"))


@cache
def ceilings(target: targets.Target) -> Ceilings:
    """A card's come from its clocks and its bus, or else from its chip's table. A CPU's are measured."""
    if isinstance(target, targets.Gpu):
        hertz = 1e6 * target.megahertz
        cycles, moved = hertz * target.multiprocessors, hertz * target.bytes_per_cycle
        if card := find_card(target):
            cycles, moved = card.multiprocessor_cycles_per_second, card.bytes_per_second
        return Ceilings(moved, {unit: n * cycles for unit, n in target.rates})
    assert isinstance(target, targets.Cpu)
    rate = _multiply_add_rate(target)
    return Ceilings(_copy_rate(target), {"f32": rate, "f64": rate / 2})


def _copy_rate(cpu: targets.Cpu) -> float:
    b, run, tasks = Builder(i64), RegisterAxis("z", cpu.vector_bytes // 4), 256
    source, destination = (_new_argument(b, COPIED_ELEMENTS) for _ in range(2))
    memory, share = Memory(b, cpu.vector_bytes), COPIED_ELEMENTS // tasks
    with b.parallel(tasks) as task, b.loop(share // run.extent) as i:
        offset = task * share + i * run.extent + run.expr
        memory.store(memory.load(source, offset), destination, offset)
    return 2 * f32.bytes * COPIED_ELEMENTS / _seconds(Scheduled(b, tasks), cpu, COPIED_ELEMENTS)


def _multiply_add_rate(cpu: targets.Cpu) -> float:
    b, run, tasks = Builder(i64), RegisterAxis("z", cpu.vector_bytes // 4), targets.thread_count()
    data, memory = _new_argument(b, tasks * run.extent), Memory(b, cpu.vector_bytes)
    with b.parallel(tasks) as task:
        x = memory.load(data, offset := task * run.extent + run.expr)
        sums = [IterArg(x + i) for i in range(cpu.vector_registers * 3 // 4)]
        with b.loop(MULTIPLY_ADDS, sums):
            for cell in sums:
                cell.value = x.fma(x, cell.value)
        memory.store(sum((cell.value for cell in sums), x) * 0, data, offset)
    count = 2 * tasks * len(sums) * run.extent * MULTIPLY_ADDS
    return count / _seconds(Scheduled(b, tasks), cpu, tasks * run.extent)


def _new_argument(b: Builder, count: int) -> SSAValue:
    return b.argument(host.AllocOp(buffer_type(f32, count)).result)


def _seconds(scheduled: Scheduled, cpu: targets.Cpu, count: int) -> float:
    data = [np.ones(count, np.float32) for _ in scheduled.builder.arguments]
    buffers = tuple(BufferSlice("result", i, 0, f32, count) for i in range(len(data)))
    plan = Plan((), (), (), 0, (Launch("probe", scheduled.blocks, 1, 0, buffers),))
    device = CpuDevice(plan, compile_kernels([loop_nest("probe", scheduled, cpu)], cpu))
    return min(device.time([], data, 1).total for _ in range(4))
