"""What the commands that run kernels share."""

import sys
from functools import cache

from xdsl.dialects.func import FuncOp

from mixr import targets
from mixr.dialects.syntax import place_of
from mixr.runtime.compiler import compile_function, resolve_target
from mixr.runtime.program import Program, card_for


def program_for(function: FuncOp, target_name: str, simulate: bool = False) -> Program:
    """A named chip that is absent runs in the simulator, with a notice."""
    target = resolve_target(target_name, place_of(function))
    absent = isinstance(target, targets.Gpu) and not simulate and card_for(target) is None
    program = compile_function(function, target, simulate or absent)
    if absent:
        _notice(target.name)
    return program


@cache
def _notice(target: str) -> None:
    print(
        f"mixr: note: there is no {target} GPU here, so its kernels run in the simulator",
        file=sys.stderr,
    )
