"""Run a GPU kernel's final simt IR with real lane layouts, swizzles and barriers.

Each warp group is a coroutine with its lanes as NumPy arrays, so producers and consumers really
wait on each other. Copies and wgmma complete late, at their wait. The blocks of a cluster run
together. An access out of bounds, a read of unwritten shared memory, a race or a deadlock is an
error that names its op.
"""

from mixr.backends.simulator.interpreter import simulate
from mixr.backends.simulator.shared_memory import Fault
from mixr.backends.simulator.tma import BoundTensorMap

__all__ = ["Fault", "BoundTensorMap", "simulate"]
