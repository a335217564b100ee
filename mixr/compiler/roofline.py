"""The roofline bounds a launch's time by the longer of its arithmetic and its memory traffic."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from mixr import targets
from mixr.backends.codegen import compile_kernels
from mixr.dialects import host
from mixr.dialects.syntax import buffer_type
from mixr.dtypes import f32, i64
from mixr.runtime.binding import Binder
from mixr.runtime.cpu.device import CpuDevice
from mixr.runtime.gpu import find_card
from mixr.runtime.plan import BufferSlice, Launch, Plan, TensorSpec
from mixr.schedules.builder import Builder, IterArg, RegisterAxis
from mixr.schedules.common.access import Memory
from mixr.schedules.common.scheduled import ScheduledKernel
from mixr.transforms.lower.schedule import build_loop_nest

COPIED_ELEMENTS = 1 << 25
MULTIPLY_ADDS = 1 << 20


@dataclass(frozen=True)
class Ceilings:
    """These are a target's peak rates."""

    bytes_per_second: float
    operations_per_second: dict[str, float]
    """The key is the type that is multiplied. Any other type has the rate of f32."""

    def rate_for(self, launch: Launch) -> float:
        return self.operations_per_second.get(launch.unit, self.operations_per_second["f32"])

    def estimate_time(self, launch: Launch) -> tuple[float, str]:
        """Return the least time in seconds, and whether memory or arithmetic sets it."""
        moving, computing = launch.bytes / self.bytes_per_second, launch.operations
        return max((moving, "memory"), (computing / self.rate_for(launch), "arithmetic"))


@cache
def find_ceilings(target: targets.Target) -> Ceilings:
    """Take a GPU's peaks from its card, or else from its chip's table. Measure those of a CPU."""
    if isinstance(target, targets.Gpu):
        hertz = 1e6 * target.megahertz
        cycles, moved = hertz * target.multiprocessors, hertz * target.bytes_per_cycle
        if card := find_card(target):
            cycles, moved = card.multiprocessor_cycles_per_second, card.bytes_per_second
        return Ceilings(moved, {unit: n * cycles for unit, n in target.rates})
    assert isinstance(target, targets.Cpu)
    rate = _measure_multiply_add_rate(target)
    return Ceilings(_measure_copy_rate(target), {"f32": rate, "f64": rate / 2})


def _measure_copy_rate(cpu: targets.Cpu) -> float:
    b, vector, tasks = Builder(i64), RegisterAxis("z", cpu.vector_bytes // 4), 256
    source, destination = (_add_argument(b, COPIED_ELEMENTS) for _ in range(2))
    memory, share = Memory(b, cpu.vector_bytes), COPIED_ELEMENTS // tasks
    with b.parallel(tasks) as task, b.loop(share // vector.extent) as i:
        offset = task * share + i * vector.extent + vector.expr
        memory.store(memory.load(source, offset), destination, offset)
    return (
        2
        * f32.bytes
        * COPIED_ELEMENTS
        / _time_kernel(ScheduledKernel(b, tasks), cpu, COPIED_ELEMENTS)
    )


def _measure_multiply_add_rate(cpu: targets.Cpu) -> float:
    b, vector, tasks = (
        Builder(i64),
        RegisterAxis("z", cpu.vector_bytes // 4),
        targets.choose_thread_count(),
    )
    data, memory = _add_argument(b, tasks * vector.extent), Memory(b, cpu.vector_bytes)
    with b.parallel(tasks) as task:
        x = memory.load(data, offset := task * vector.extent + vector.expr)
        sums = [IterArg(x + i) for i in range(cpu.vector_registers * 3 // 4)]
        with b.loop(MULTIPLY_ADDS, sums):
            for accumulator in sums:
                accumulator.value = x.fma(x, accumulator.value)
        memory.store(sum((accumulator.value for accumulator in sums), x) * 0, data, offset)
    count = 2 * tasks * len(sums) * vector.extent * MULTIPLY_ADDS
    return count / _time_kernel(ScheduledKernel(b, tasks), cpu, tasks * vector.extent)


def _add_argument(b: Builder, count: int) -> SSAValue:
    return b.argument(host.AllocOp(buffer_type(f32, count)).result)


def _time_kernel(scheduled: ScheduledKernel, cpu: targets.Cpu, count: int) -> float:
    data = [np.ones(count, np.float32) for _ in scheduled.builder.arguments]
    buffers = tuple(BufferSlice("result", i, 0, f32, count) for i in range(len(data)))
    results = (TensorSpec("", f32, (count,), (1,), count),) * len(data)
    plan = Plan((), results, (), 0, (Launch("probe", scheduled.blocks, 1, 0, buffers),))
    kernels = compile_kernels([build_loop_nest("probe", scheduled, cpu)], cpu)
    device = CpuDevice(Binder(plan), kernels)
    return min(device.time([], data, 1).total for _ in range(4))
