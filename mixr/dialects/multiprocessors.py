"""A function may say how many multiprocessors its GPU has, where the chip's table has another count."""

from xdsl.dialects.func import FuncOp

from mixr.dialects.syntax import get_attr, location_of, to_attr
from mixr.support.errors import Error
from mixr.targets.chips import MAX_MULTIPROCESSORS, MIN_MULTIPROCESSORS, Gpu, Target

MULTIPROCESSORS = "mixr.multiprocessors"


def apply_multiprocessors(function: FuncOp, target: Target) -> Target:
    """Return the target with the count that the function names, if it names one."""
    count = get_attr(function, MULTIPROCESSORS)
    if count is None or not isinstance(target, Gpu):
        return target
    if type(count) is not int or not MIN_MULTIPROCESSORS <= count <= MAX_MULTIPROCESSORS:
        wanted = f"an integer from {MIN_MULTIPROCESSORS} to {MAX_MULTIPROCESSORS}"
        raise Error(f"{MULTIPROCESSORS} must be {wanted}, not {count!r}", location_of(function))
    return target.with_multiprocessors(count)


def record_multiprocessors(function: FuncOp, target: Target) -> None:
    """Note a target's own count on a function, for `schedule` to find. A count that is there stays."""
    if isinstance(target, Gpu) and target.has_own_count:
        function.attributes.setdefault(MULTIPROCESSORS, to_attr(target.multiprocessors))
