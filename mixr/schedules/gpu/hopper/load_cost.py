"""Both of Hopper's cost models estimate alike the time to load a tile without TMA."""

from dataclasses import dataclass

from mixr.schedules.gpu.common.operands import TiledOperand
from mixr.targets.costs import CostModel


@dataclass(frozen=True)
class RegisterLoadCosts(CostModel):
    """These coefficients describe a producer that loads a tile through its registers."""

    register_load_latency: float
    """Such loads cannot run ahead, so each tile waits this many cycles for memory."""
    register_bytes_per_cycle: float
    gather_bytes_per_cycle: float

    def estimate_register_load(self, operand: TiledOperand) -> float:
        """Return the cycles in which a multiprocessor loads one tile."""
        rate = self.gather_bytes_per_cycle if operand.is_gathered else self.register_bytes_per_cycle
        return self.register_load_latency + operand.tile_bytes / rate
