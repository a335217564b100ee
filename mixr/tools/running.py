"""The commands that run kernels use the simulator for a chip that is absent, and say so."""

from functools import cache

from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.compiler.api import choose_target
from mixr.compiler.lowering import compile_function
from mixr.runtime.gpu import needs_simulation
from mixr.runtime.program import Program
from mixr.support.errors import note


def compile_for_running(function: FuncOp, target_name: str, simulate: bool = False) -> Program:
    target = choose_target(function, target_name)
    return compile_function(function, target, needs_simulator(target, simulate))


def needs_simulator(target: targets.Target, asked: bool) -> bool:
    """Return whether to simulate. A named chip that is absent is simulated, with a notice."""
    if asked or not needs_simulation(target):
        return asked
    if isinstance(target, targets.Cpu):
        missing = targets.find_missing_features(target)[0]
        _notice(
            f"this processor lacks {missing}, so its own instructions stand in for {target.name}"
        )
    else:
        _notice(f"there is no {target.name} GPU here, so its kernels run in the simulator")
    return True


_notice = cache(note)
