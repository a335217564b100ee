"""Both of Hopper's cost models estimate alike the time to load a tile without TMA."""

from dataclasses import dataclass

from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.schedules.gpu.tma.loaders import count_round_trips
from mixr.targets.costs import CostModel


@dataclass(frozen=True)
class RegisterLoadCosts(CostModel):
    """These coefficients describe a producer that loads a tile through its registers."""

    register_load_latency: float
    """Such loads cannot run ahead, so a thread waits this many cycles for each batch of them."""
    register_access: float
    """Each thread's load, of a vector or of one element, takes this many cycles."""
    register_operation: float
    """Each operation on an element of the tile takes this many cycles."""
    gather_latency: float
    gather_bytes_per_cycle: float

    def estimate_register_load(self, operand: TiledOperand) -> float:
        """Return the cycles in which a multiprocessor loads one tile."""
        elements, work = operand.block_mn * operand.block_k, operand.work
        arithmetic = elements * work.operations * self.register_operation
        if operand.is_gathered:
            return (
                self.gather_latency + operand.tile_bytes / self.gather_bytes_per_cycle + arithmetic
            )
        waits = count_round_trips(operand) * self.register_load_latency
        return waits + elements * work.accesses * self.register_access + arithmetic
